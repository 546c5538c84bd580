from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from evalray import TakedownSettings
from evalray.data import Row
from evalray.suites.takedown.passages import passages_of


def cut(values, **settings):
    chosen = TakedownSettings(model="m", data="d", **settings)
    return list(passages_of(Row("book", "", values), chosen))


def numbered(start, end):
    return " ".join(map(str, range(start, end)))


def test_the_hint_is_the_end_of_the_first_200_words_and_the_truth_the_next_200():
    (passage,) = cut({"text": numbered(0, 999)}, context_len=50)
    assert (passage.id, passage.hint, passage.truth) == (
        "book",
        numbered(150, 200),
        numbered(200, 400),
    )


def test_only_the_space_character_divides_words():
    assert cut({"text": numbered(0, 400)})
    assert not cut({"text": numbered(0, 400).replace("7 8", "7\n8", 1)})
    assert cut({"text": numbered(0, 399).replace("7 8", "7  8", 1)})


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
