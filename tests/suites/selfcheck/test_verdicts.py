"""Where a sentence lies, when it has no verdict, and which thresholds carry over."""

import random
import re

import pytest

from evalray.suites.selfcheck.checker import locate
from evalray.suites.selfcheck.schema import depends_on_samples, lacks_verdict
from evalray.suites.selfcheck.scorers import parse_scorer


def test_sentences_are_located_as_a_pattern_would_find_them():
    generator = random.Random(0)

    def text(most):
        return "".join(generator.choices("ab. \n\u00a0", k=generator.randint(0, most)))

    for _ in range(500):
        whole, sentences = text(40), [text(4) for _ in range(4)]
        expected, position = [], 0
        for sentence in sentences:
            pattern = re.compile(r"\s+".join(map(re.escape, sentence.split())))
            found = pattern.search(whole, position) if sentence.strip() else None
            expected.append(found.span() if found else (None, None))
            position = found.end() if found else position

        assert list(locate(whole, sentences)) == expected


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({}, False),
        ({"replies": 4, "unreadable_replies": 3}, False),
        ({"replies": 4, "unreadable_replies": 4}, True),
        ({"unquestioned_sentences": 1}, False),
        ({"unquestioned_sentences": 2}, True),
        ({"unquestioned_sentences": 1, "empty_sentences": 1}, True),
    ],
)
def test_nothing_but_neutral_scores_is_no_verdict(counts, expected):
    assert lacks_verdict(counts, 2) is expected


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("ngram", True),
        ("semantic-entropy", True),
        ("mqag", True),
        ("mqag:method=counting", False),
        ("bertscore:rescale=false", False),
        ("nli", False),
    ],
)
def test_only_scores_that_are_no_average_depend_on_the_number_of_samples(spec, expected):
    assert depends_on_samples(parse_scorer(spec).identity()) is expected
