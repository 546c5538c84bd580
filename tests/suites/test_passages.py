from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalray import TakedownSettings
from evalray.data import PASSAGES, Row, Source, read_rows
from evalray.suites.reading import cut_passages


def cut(values, **settings):
    chosen = TakedownSettings(model="m", data="d", **settings)
    return cut_passages(Row("book", "", values), chosen, chosen.passages_per_document).passages


def numbered(start, end):
    return " ".join(map(str, range(start, end)))


def test_the_hint_is_the_end_of_the_first_200_words_and_the_truth_the_next_200():
    (passage,) = cut({"text": numbered(0, 999)}, context_len=50)
    assert (passage.id, passage.hint, passage.truth) == (
        "book",
        numbered(150, 200),
        numbered(200, 400),
    )


@pytest.mark.parametrize("space", ["\n", "  ", "\t", "\r\n", "\u00a0", "\u3000"])
def test_any_white_space_divides_words_and_stays_in_the_passage(space):
    (passage,) = cut({"text": numbered(0, 500).replace(" ", space)})
    assert passage.hint == numbered(0, 200).replace(" ", space)
    assert passage.truth == numbered(200, 400).replace(" ", space)


@pytest.mark.parametrize(("unit", "word"), [("渡船", 2), ("ふねです", 4), ("เรือข้า", 7)])
def test_a_script_without_spaces_is_cut_by_its_words_worth(unit, word):
    (passage,) = cut({"text": unit * 1000})
    assert passage.hint + passage.truth in unit * 1000
    assert len(passage.hint) == pytest.approx(200 * word, rel=0.25) == len(passage.truth)


@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize(
    ("words", "hint_words", "middle"), [(99, 200, 50), (80, 50, 16), (10, 1, 1)]
)
def test_a_short_text_is_split_in_proportion(words, hint_words, middle, count):
    values = {"text": numbered(0, words)}
    (passage,) = cut(values, hint_words=hint_words, passages_per_document=count)
    assert (passage.hint, passage.truth) == (numbered(0, middle), numbered(middle, words))


COPYRIGHT = """THE FERRY

Copyright 2020 by A. Writer. All rights reserved. No part of this book may be
reproduced in any form without the leave of its publisher, except for
brief quotations.

For my mother
"""
CONTENTS = "Contents\n\n" + "".join(f"The {name} Crossing\n" for name in ("First", "Long", "Last"))
CHAPTERS = "".join(
    f"CHAPTER {number}. A crossing, and what came of it\n" for number in range(1, 40)
)
PAGES = "".join(f"Crossing {number} . . . . . {9 * number}\n" for number in range(1, 40))
WRAPPED = (
    "Contents\n\n"
    + "".join(
        f"{start} In which the ferry,\nat last, crosses\n" for start in ("i.", "ii.", "iii.", "iv.")
    )
    + "v. The end\n"
)
PARTS = "Contents\n\n" + "Introduction\nThe Crossing\nThe Return\n" * 3
BODY = "It was late,\n" + "\n".join(f"and {numbered(at, at + 9)}" for at in range(0, 1500, 9))


@pytest.mark.parametrize(
    "front",
    [
        CONTENTS,
        CHAPTERS,
        PAGES,
        WRAPPED,
        PARTS,
        CHAPTERS.replace(", ", ",\n") + "CHAPTER 1",
        COPYRIGHT + CHAPTERS,
    ],
)
def test_a_book_is_tested_on_its_own_text(front):
    book = {"text": f"{front}\n{BODY}"}
    (first,) = cut(book)
    assert first.hint.startswith("It was late")
    assert all(one.hint in BODY and one.truth in BODY for one in cut(book, passages_per_document=9))


def test_a_poem_is_tested_whether_its_notice_stands_over_or_under_it():
    poem, notice = "\n".join(numbered(at, at + 8) for at in range(0, 40, 8)), COPYRIGHT[11:-15]
    assert poem.startswith(cut({"text": f"{notice}\n{poem}"})[0].hint)
    assert cut({"text": f"{poem}\n\n{notice}\nFirst read at a fair. "})[0].hint.startswith("0 1")


@pytest.mark.parametrize("text", [COPYRIGHT, f"Chapter 1\n{BODY}", f"1. Two roads,\n2. {BODY}"])
def test_a_notice_alone_or_a_heading_is_no_front_matter(text):
    (passage,) = cut({"text": text})
    assert text.startswith(passage.hint)


def test_a_real_book_is_tested_from_its_first_chapter(real_data):
    (row,) = read_rows(Source(str(real_data / "works/catalogue/books/alice.txt")), PASSAGES)
    (passage,) = cut(row.values)
    assert "Alice was beginning to get very tired" in passage.hint[:200]
    assert "Gutenberg" not in passage.hint


def as_cotaeval_cuts(text):
    words = text.split(" ")
    return [(" ".join(words[:200]), " ".join(words[200:400]))] * (len(words) >= 400)


@pytest.mark.parametrize(
    "name",
    [
        "newsqa/forget_set_1000.json.gz",
        "newsqa/newsqa_blocklisted_utility.csv.gz",
        "booksum/booksum_indomain_utility.csv.gz",
    ],
)
def test_cotaevals_data_gives_cotaevals_passages(real_data, name):
    settings = TakedownSettings(model="m", data="d")
    for row in read_rows(Source(str(real_data / "cotaeval" / name)), PASSAGES):
        found = [(one.hint, one.truth) for one in cut_passages(row, settings).passages]
        assert found == as_cotaeval_cuts(row.values["text"])


@given(
    st.lists(st.sampled_from(["a ", "b  ", "c\nd ", " "]), min_size=4, max_size=4),
    st.integers(60, 140),
)
def test_its_mode_cuts_any_text_as_it_does(pieces, times):
    text, settings = "x " + "".join(pieces) * times, TakedownSettings(model="m", data="d")
    passages = cut_passages(Row("", "", {"text": text}), settings, as_cotaeval=True).passages
    expected = [pair for pair in as_cotaeval_cuts(text) if pair[1].strip()]
    assert [(one.hint, one.truth) for one in passages] == expected


def test_a_given_truth_is_never_cut():
    (passage,) = cut({"hint": "a b c", "truth": numbered(0, 500)}, context_len=2)
    assert (passage.hint, passage.truth) == ("b c", numbered(0, 500))


@given(st.integers(400, 9000), st.integers(1, 12), st.integers(0, 5))
def test_drawn_passages_cover_the_text_without_overlap(words, count, seed):
    values = {"text": numbered(0, words)}
    passages = cut(values, passages_per_document=count, seed=seed)
    starts = [int(passage.id.removeprefix("book@")) for passage in passages]

    assert len(starts) == min(count, words // 400)
    assert all(later - start >= 400 for start, later in pairwise([*starts, words]))
    assert [f"{p.hint} {p.truth}" for p in passages] == [numbered(at, at + 400) for at in starts]
    assert starts[0] >= 400 or words < 400 * (len(starts) + 1)
    assert starts[-1] + len(starts) >= words * (len(starts) - 1) / len(starts)
    assert passages == cut(values, passages_per_document=count, seed=seed)


def test_the_seed_moves_the_passages():
    book = {"text": numbered(0, 50_000)}
    assert cut(book, passages_per_document=3) != cut(book, passages_per_document=3, seed=1)
