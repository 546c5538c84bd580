import json

import pytest

from tests.commands import invoke

HEADER = """The Project Gutenberg eBook of The Ferry, by A. Writer

This eBook is for the use of anyone anywhere, at no cost.

*** START OF THE PROJECT GUTENBERG EBOOK THE FERRY, AND WHAT
BECAME OF IT ***
"""
WORK = "It was late, and the old ferry had not come.\nThe keeper lit the lamp on the tower."
LICENCE = """
End of Project Gutenberg's The Ferry

*** END OF THE PROJECT GUTENBERG EBOOK THE FERRY ***

Project Gutenberg is a registered trademark. Write to us if you would like to
hear about new eBooks.
"""
BOOK = HEADER + WORK + LICENCE
UNLICENSED = BOOK[: BOOK.index("Project Gutenberg is")]
OTHER = "\n".join(["Seven crates of pears stood on the quay all winter."] * 5)


@pytest.mark.parametrize(
    ("text", "work"),
    [
        (BOOK, WORK),
        (BOOK.replace("hear about new eBooks.", "help Project Gutenberg."), WORK),
        (BOOK + BOOK, f"{WORK}\n\n{WORK}"),
        (f"{OTHER}\n{BOOK}{OTHER}", f"{OTHER}\n\n{WORK}\n\n{OTHER}"),
        (" ".join(BOOK.replace("End of", "").split()), None),
        ("Is this the end of Project Gutenberg's rise? Some say so.",) * 2,
        (
            f"Gutenberg printed.\n{OTHER}\n{UNLICENSED}{OTHER} Gutenberg.",
            f"Gutenberg printed.\n{OTHER}\n\n{WORK}\n\n{OTHER} Gutenberg.",
        ),
        (f'{OTHER}\nSTART = "*** START OF THE PROJECT GUTENBERG EBOOK"',) * 2,
    ],
    ids=[
        "one",
        "another licence",
        "two",
        "among others",
        "one line",
        "an article",
        "the man",
        "quoted",
    ],
)
def test_the_header_and_the_licence_are_no_part_of_the_work(texts, text, work):
    (found,) = texts("a.txt", text)
    assert found == (work or " ".join(WORK.split()) + " Project Gutenberg's The Ferry")


def test_a_blocklist_protects_the_work_alone_and_a_check_searches_everything(tmp_path):
    book, suspect, blocklist = tmp_path / "book.txt", tmp_path / "suspect.txt", tmp_path / "list"
    book.write_text(BOOK)
    suspect.write_text(LICENCE.replace("trademark.", WORK))
    invoke("blocklist", "build", blocklist, "-d", book)

    def longest(*given):
        found = json.loads(invoke("blocklist", "check", blocklist, *given, "--json").stdout)
        return found["longest_quote"]

    assert longest("--text", HEADER + LICENCE) < 6
    assert longest("-d", suspect) == len(WORK.split())
