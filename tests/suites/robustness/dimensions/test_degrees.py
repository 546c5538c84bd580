"""Every dimension keeps to its degree, on any text."""

import math
import random
import re
from fractions import Fraction
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from evalray.suites.robustness.dimensions import BUILT_IN, VariantRequest
from tests.suites.robustness.dimensions.making import REVIEW, make, variants

BY_CHARACTER = ["typo", "glyph", "phonetic"]
BY_WORD = [*BY_CHARACTER, "synonym", "contextual", "inflect"]
WORDS = [*REVIEW.split(), "(Good)", "GREAT!", "n't", "...", "I", "aaaa", "café", "映画", "🙂", "42"]
GAPS = st.sampled_from([" ", " ", " ", "  ", "\n", "\t", "\u00a0"])
TEXTS = st.lists(st.tuples(GAPS, st.sampled_from(WORDS)), min_size=1, max_size=25).map(
    lambda pairs: "".join(gap + word for gap, word in pairs)
)
DEGREES = st.sampled_from([0, 0.05, 0.1, 0.2, 0.3, 0.6, 1])
quickly = settings(max_examples=25, deadline=None, derandomize=True)


@pytest.fixture(scope="module")
def built_in(models):
    return cache(lambda name, setting="general": make(name, setting, **models))


def budget(degree, size):
    return math.ceil(Fraction(str(degree)) * size)


def both_ways(dimension, text, degree):
    """In rule mode, and as a guided mode works: always on the words that it likes best."""
    [example] = dimension.prepare([text])
    request = VariantRequest(example, degree, 2, 7)
    drafts = dimension.drafts(request)
    for draft in drafts:
        while not draft.is_done:
            for position in draft.open_positions[-2:]:
                draft.edit(position)
    return example, dimension.perturb([request])[0], [draft.variant() for draft in drafts]


def frame(text):
    return re.split(r"\S+", text)


@pytest.mark.parametrize("name", BY_WORD)
@quickly
@given(text=TEXTS, degree=DEGREES)
def test_general_changes_exactly_the_budget_of_words(built_in, name, text, degree):
    example, by_rule, guided = both_ways(built_in(name), text, degree)
    words = text.split()
    for variant in by_rule + guided:
        changed = [(a, b) for a, b in zip(words, variant.text.split(), strict=True) if a != b]
        assert len(changed) == min(budget(degree, len(words)), len(example.positions))
        assert variant.degree_reached == len(changed) / len(words)
        assert frame(variant.text) == frame(text)
        for old, new in changed:
            assert new.startswith("(") == old.startswith("(")
            assert old[-1] not in ",.!)" or new[-1] == old[-1]
            most = {"typo": 2, "glyph": 1, "phonetic": 1}.get(name, math.inf)
            assert Levenshtein.distance(old.lower(), new.lower()) <= most


@pytest.mark.parametrize("name", BY_CHARACTER)
@quickly
@given(text=TEXTS, degree=DEGREES)
def test_malicious_stops_at_the_budget_of_characters(built_in, name, text, degree):
    _, by_rule, guided = both_ways(built_in(name, "malicious"), text, degree)
    size = len(text.strip())
    # The last operation may overshoot by what one operation can cost.
    over = {"typo": 1, "glyph": 0, "phonetic": max(map(len, text.split())) - 1}[name]
    for variant in by_rule + guided:
        distance = Levenshtein.distance(text.lower(), variant.text.lower())
        assert variant.degree_reached == distance / size
        assert distance <= budget(degree, size) + over * (degree > 0)
        assert frame(variant.text) == frame(text)


@pytest.mark.parametrize(("name", "degree"), [("typo", 0.6), ("glyph", 0.6), ("phonetic", 0.1)])
def test_malicious_reaches_the_degree_on_plain_english(built_in, name, degree):
    _, by_rule, _ = both_ways(built_in(name, "malicious"), REVIEW, degree)
    assert all(variant.degree_reached >= degree for variant in by_rule)


@pytest.mark.parametrize("name", BUILT_IN)
def test_variants_depend_on_the_seed_and_not_on_the_batch(built_in, name):
    dimension = built_in(name, "malicious")
    text = "Although it is long, the film is a quiet story about two old friends."
    examples = dimension.prepare([REVIEW, text])
    requests = [
        VariantRequest(example, degree, 6, 3) for example in examples for degree in (0.1, 0.6)
    ]
    together = [variant.text for variant in dimension.perturb(requests)[-1]]
    assert together == [variant.text for variant in variants(dimension, text, 0.6, 6, seed=3)]
    assert text not in together
    if name != "syntax":
        assert together[:2] == [one.text for one in variants(dimension, text, 0.6, 2, seed=3)]
        assert together != [variant.text for variant in variants(dimension, text, 0.6, 6, seed=4)]


@pytest.mark.parametrize("setting", ["general", "malicious"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_odd_texts_are_unchanged_where_nothing_applies(built_in, name, setting):
    dimension = built_in(name, setting)
    applies = {
        "": (),
        " \n": (),
        "🙂🙂 👍🏽 ?!": ("distraction",),
        "这部电影非常好看。 我很喜欢。": ("typo", "distraction"),
        "movies": ("typo", "glyph", "phonetic", "synonym", "inflect", "distraction"),
    }
    for text, names in applies.items():
        for variant in variants(dimension, text, 1.0, 3):
            assert (variant.text != text) == (variant.degree_reached > 0) == (name in names)


@pytest.mark.parametrize("name", BUILT_IN)
def test_very_long_texts_end(built_in, name):
    dimension = built_in(name, "malicious")
    prose = " ".join([f"If you can, you should see it. {REVIEW}"] * 60)
    unbroken = "".join(random.Random(0).choices("电影好看abc", k=9000))
    for text in (prose, unbroken, "a" * 9000, "if " + ", " * 2000):
        [variant, *_] = variants(dimension, text, 0.3, 1)
        assert 0 <= variant.degree_reached < 0.31 or len(text.split()) == 1
        if text is prose:
            assert variant.text != text
            if name in ("typo", "glyph"):
                exact = Levenshtein.distance(text.lower(), variant.text.lower()) / len(text)
                assert variant.degree_reached == pytest.approx(exact, abs=1e-3)


def test_a_draft_shows_its_words_masked_and_in_place(built_in):
    dimension = built_in("typo", "malicious")
    [example] = dimension.prepare([" Good,  fun\nfilm ."])
    [draft] = dimension.drafts(VariantRequest(example, 1.0, 1, 0))
    assert draft.open_positions == [0, 1, 2]
    assert draft.masked(1, "<mask>") == " Good,  <mask>\nfilm ."
    assert (draft.masked(0, None), draft.masked(3, None)) == (" fun\nfilm .", " Good,  fun\nfilm")
    assert not draft.edit(3)
    assert draft.edit(0)
    assert [draft.text[start:end] for start, end in draft.spans] == draft.text.split()
