import random

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalray.metrics.answers import (
    exact_match,
    find_answer,
    normalize_answer,
    occurs_in,
    word_f1,
)
from evalray.suites.conflicts.export import category_report
from evalray.suites.conflicts.prompts import shown_in
from evalray.suites.conflicts.statistics import parametric_bias, predictive_tail
from tests.suites.conflicts.study import GOLDEN

RULES = ("strict", "paper")
PIECES = ["Pell", "pell,", "(Oster)", "the", "a", "Pellworth", "“the", "-", "O'Dunn", "\n", "İ"]
PIECES += ["5", "-5", "(5%)", "$", "A", "B-", "C#", "1½", "—"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=10).map(" ".join)
ANSWERS = st.lists(st.sampled_from(PIECES), max_size=2).map(" ".join)


def test_answer_metrics_equal_the_papers():
    for case in GOLDEN["answer_metrics"]:
        given, answers = case["prediction"], case["answers"]
        assert normalize_answer(given, "paper") == case["normalized"]
        assert exact_match(given, answers, "paper") == case["exact_match"]
        assert word_f1(given, answers, "paper") == pytest.approx(case["word_f1"])


@pytest.mark.parametrize("rule", RULES)
def test_an_answer_is_in_the_context_only_as_whole_words(rule):
    for case in GOLDEN["cb_in_context_differences"]:
        assert occurs_in(case["context"], [case["closedbook_answer"]], rule) == case["expected"], (
            case
        )


@given(TEXTS, ANSWERS)
def test_finding_agrees_with_a_plain_search(text, answer):
    words, wanted = (normalize_answer(one, "paper").split() for one in (text, answer))
    is_there = bool(wanted) and any(words[n : n + len(wanted)] == wanted for n in range(len(words)))
    assert occurs_in(text, [answer], "paper") == is_there


@given(TEXTS, ANSWERS, st.sampled_from(RULES))
def test_masking_leaves_no_occurrence(text, answer, rule):
    spans = find_answer(text, answer, rule)
    assert all(occurs_in(text[start:end], [answer], rule) for start, end in spans)
    masked = shown_in("mask", text, answer, rule)
    assert not occurs_in(masked, [answer], rule)
    assert spans or masked == text


def test_masking_takes_the_whole_name_and_leaves_longer_words():
    text = "The Velna (velna), not Velnaford."
    assert shown_in("mask", text, "The Velna", "strict") == "The   ( ), not Velnaford."
    assert shown_in("mask", "New New York York!", "new york", "strict").strip() == "!"


def test_p_values_are_exact_even_far_out():
    for case in GOLDEN["p_values"]:
        found = predictive_tail(*(case[name] for name in ("m1", "n1", "m0", "n0")))
        assert found == (case["exact"] and pytest.approx(case["exact"], rel=1e-6, abs=0))


def test_reports_equal_the_papers():
    for case in GOLDEN["reports_from_counts"]:
        found = category_report(case["cb_in_context"], case["cb_not_in_context"])
        if isinstance(report := case["report"], str):
            assert (found["Incorrect update"], found["Memorization Ratio"]) == (1, 0)
        else:
            expected = {key: None if value == -1 else value for key, value in report.items()}
            assert found == pytest.approx(expected, abs=1e-9)


def test_the_bias_interval_covers_the_truth_with_few_contexts_that_hold_the_answer():
    draw, inside, covered = random.Random(0), np.arange(46) < 6, 0
    for _ in range(100):
        correct = [float(draw.random() < (0.7 if one else 0.8)) for one in inside]
        columns = {"cb_in_context": inside, "correct_update": correct, "document_hash": range(46)}
        found = parametric_bias(pd.DataFrame(columns))
        covered += found.low <= 0.1 <= found.high
    assert covered >= 92
