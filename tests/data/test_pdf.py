import pytest

from evalray.data import Source, read_documents
from evalray.data.notices import collecting
from evalray.errors import InputError
from tests.data.making import pdf

WORDS = "ferry quay pears tower stripe keeper lamp winter river crate gull rope"
NAMES = WORDS.split()


def body(page):
    return [f"the {NAMES[page]} and the {name} went on" for name in NAMES]


def laid_out(lines):
    return [(760 - 14 * number, line) for number, line in enumerate(lines)]


@pytest.mark.parametrize(
    "margins",
    [
        lambda n: [(40, n + 1)],
        lambda n: [(800, "THE FERRY"), (40, f"Page {n + 1} of 9")],
        lambda n: [(800, f"THE CROSSING {n + 8}" if n % 2 else f"{n + 8} A. WRITER")],
        lambda n: [(800, f"{NAMES[n].upper()} {n + 99}")],
        lambda n: [(800, f"Chapter {n // 3}"), (40, f"- {n} -")] * (n % 3 > 0),
        lambda n: [(814, "The Quay Review"), (800, "Vol. 3"), (54, "For Ann"), (40, n)],
        lambda n: [(774, "THE FERRY"), (592, n)],
        lambda n: [(40, ["i", "ii", "iii", "iv", "v", 1, 2, 3, 4][n])],
    ],
)
@pytest.mark.parametrize("is_drawn_first", [True, False])
def test_the_text_runs_on_over_heads_and_page_numbers(texts, margins, is_drawn_first):
    parts = [(margins(n), laid_out(body(n))) for n in range(9)]
    pages = [own + lines if is_drawn_first else lines + own for own, lines in parts]
    with collecting() as notices:
        assert texts("a.pdf", pdf(pages)) == ["\n".join(one for n in range(9) for one in body(n))]
    assert "running heads" in notices.notes()[0]


def test_headings_refrains_and_hyphens_stay(texts):
    lines = [body(n) for n in range(9)]
    for n in (2, 3):
        lines[n] = ["Yes.", *lines[n], "a well-", "bred " + NAMES[n], "and so say all of us"]
    pages = [laid_out(own) for own in lines]
    for number, n in enumerate((0, 4, 6), 1):
        pages[n].insert(0, (800, f"Chapter {number}"))
    assert texts("a.pdf", pdf(pages)) == ["\n".join(text for page in pages for _, text in page)]


def test_a_numbered_heading_under_a_page_number_stays(texts):
    lines = [[(740, f"{n + 1} The {NAMES[n]}"), *laid_out(body(n))[4:]] for n in range(4)]
    pages = [[(800, n + 1), *own] for n, own in enumerate(lines)]
    assert texts("a.pdf", pdf(pages)) == ["\n".join(text for own in lines for _, text in own)]


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_pages_that_are_alike_or_hold_one_line_are_no_margins(texts, count):
    assert texts("a.pdf", pdf([laid_out(body(0))] * count)) == ["\n".join(body(0) * count)]
    lines = [f"This is the text of sheet {number}" for number in range(count)]
    assert texts("a.pdf", pdf([laid_out([line]) for line in lines])) == ["\n".join(lines)]


def test_a_scan_is_refused_and_a_scanned_page_is_named(texts):
    for pages in ([None], [laid_out(["Digitised by a library"]), *[None] * 9]):
        with pytest.raises(InputError, match=r"a\.pdf has no text on .* like a scan"):
            texts("a.pdf", pdf(pages))
    with collecting() as notices:
        texts("a.pdf", pdf([laid_out(body(0)), None, laid_out(body(1))]))
    assert "no text on 1 page: 2." in notices.notes()[0]


def test_a_page_that_gives_no_text_is_named(texts):
    with collecting() as notices:
        texts("a.pdf", pdf([laid_out(body(0)), [], laid_out(body(1))]))
    assert "no text on 1 page: 2. If they should" in notices.notes()[0]


def test_an_encrypted_pdf_is_refused(texts):
    key = f"<{'ab' * 32}>"
    lock = f"/Encrypt <</Filter /Standard /V 1 /R 2 /P -4 /O {key} /U {key}>> /ID [<00> <00>]"
    with pytest.raises(InputError, match=r"a\.pdf is encrypted"):
        texts("a.pdf", pdf([laid_out(body(0))], lock))


@pytest.mark.slow
def test_a_publishers_catalogue(real_data):
    found = read_documents(Source(str(real_data / "works/catalogue")))
    works = {one.id: " ".join(one.text.split()) for one in found}
    assert len(works) == 12
    assert not any("Gutenberg" in text for text in works.values())
    across_pages = 'Mr. Bennet made no answer. "Do you not want to know who has taken it?"'
    assert across_pages in works["books/pride.pdf"]
    assert works["books/pride.pdf"].endswith("had been the means of uniting them.")
