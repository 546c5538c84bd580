"""Ranking metrics against their definitions, with each case written out as often as it counts."""

import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from evalray.metrics.ranking import Correlation, FlaggedCases, RankedScores

CASES = st.lists(
    st.tuples(st.integers(-3, 3).map(lambda n: n / 10), st.booleans(), st.integers(0, 3)),
    max_size=12,
)


def columns(cases):
    return [np.array([case[at] for case in cases], float) for at in range(3)]


def written_out(cases):
    return [(score, label) for score, label, count in cases for _ in range(count)]


def balanced(cases, cut):
    recalls = (
        np.mean([(score > cut) == kind for score, label in cases if label == kind])
        for kind in (True, False)
    )
    return sum(recalls) / 2


@settings(max_examples=60)
@given(CASES)
def test_areas_and_thresholds_follow_their_definitions(weighted):
    scores, labels, weights = columns(weighted)
    ranking, cases = RankedScores(scores, labels), written_out(weighted)
    found = [f(weights) for f in (ranking.auc_pr, ranking.average_precision)]
    cut = ranking.best_threshold(weights)
    if len({label for _, label in cases}) < 2:
        assert all(map(math.isnan, [*found, cut]))
        return
    levels, points = sorted({score for score, _ in cases}, reverse=True), [(0, 1)]
    for level in levels:
        flagged = [label for score, label in cases if score >= level]
        points.append((sum(flagged) / sum(label for _, label in cases), np.mean(flagged)))

    area = sum((r - r0) * (p + p0) / 2 for (r0, p0), (r, p) in pairwise(points))
    precision = sum((r - r0) * p for (r0, _), (r, p) in pairwise(points))
    assert found == pytest.approx([area, precision])
    if len(levels) == 1:
        assert math.isnan(cut)
        return
    best = max(balanced(cases, level) for level in levels[1:])
    assert balanced(cases, cut) == pytest.approx(best)
    assert FlaggedCases(scores > cut, labels).balanced_accuracy(weights) == pytest.approx(best)


@settings(max_examples=40)
@given(CASES)
def test_correlations_equal_scipys(weighted):
    scores, labels, weights = columns(weighted)
    correlation, cases = Correlation(scores, labels), np.array(written_out(weighted)).reshape(-1, 2)
    found = [correlation.pearson(weights), correlation.spearman(weights)]

    if min(len(set(column)) for column in cases.T) < 2:
        assert all(map(math.isnan, found))
    else:
        expected = [test(*cases.T).statistic for test in (stats.pearsonr, stats.spearmanr)]
        assert found == pytest.approx(expected, abs=1e-9)


def test_a_constant_score_beats_chance_only_by_the_trapezoid():
    ranking = RankedScores(np.zeros(1908), np.arange(1908) >= 516)

    assert round(100 * ranking.auc_pr(), 2) == 86.48
    assert round(100 * ranking.average_precision(), 2) == 72.96


def test_precision_and_recall_count_the_flags():
    verdicts = FlaggedCases([1, 1, 1, 0, 0], [1, 0, 0, 1, 0])

    assert (verdicts.precision(), verdicts.recall()) == (1 / 3, 1 / 2)
    assert math.isnan(FlaggedCases([0, 0], [1, 0]).precision())
