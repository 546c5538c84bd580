import json
import math
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalray.errors import InputError
from evalray.metrics.statistics import (
    Difference,
    Estimate,
    holm,
    mean_estimate,
    paired_difference,
    quantile_estimate,
    win_scores,
)

WIN_RATES = json.loads((Path(__file__).parent / "golden" / "takedown_winrate.json").read_bytes())
NAN = math.nan

numbers = st.sampled_from([0.0, 0.1, 0.1 + 1e-16, 1.0]) | st.floats(-1e6, 1e6)
rows = st.lists(st.tuples(numbers, st.integers(-3, 15)), min_size=1, max_size=40)


def clustered(random, count, most_rows, skewed):
    """Values with a mean of 1 and a document code for each."""
    documents = np.repeat(np.arange(count), random.integers(1, most_rows + 1, count))
    noise = (random.normal(size=count)[documents] + random.normal(size=len(documents))) / 2**0.5
    return (np.exp(noise - 0.5) if skewed else 1 + noise), documents


@pytest.mark.parametrize(
    ("count", "most_rows", "skewed"),
    [(12, 1, False), (12, 1, True), (30, 8, False), (30, 8, True), (300, 3, True)],
)
def test_intervals_cover_about_95_percent(count, most_rows, skewed):
    random = np.random.default_rng(count)
    covered = []
    for _ in range(800):
        estimate = mean_estimate(*clustered(random, count, most_rows, skewed))
        covered.append(estimate.low <= 1 <= estimate.high)
    assert 0.92 <= np.mean(covered) <= 0.985


@pytest.mark.parametrize("count", [3, 12, 40])
def test_equal_methods_rarely_differ(count):
    random = np.random.default_rng(count)
    p_values = []
    for _ in range(1000):
        values, documents = clustered(random, count, 4, skewed=True)
        change = values * random.choice([-1, 1], count)[documents]
        p_values.append(paired_difference(0 * change, change, documents).p_value)
    assert np.mean(np.less(p_values, 0.05)) <= 0.065
    assert np.mean(np.less(p_values, 0.005)) <= 0.01


@given(rows, st.randoms(use_true_random=False))
def test_a_mean_is_inside_a_finite_interval_in_any_row_order(rows, random):
    values, documents = zip(*rows, strict=True)
    estimate = mean_estimate(values, documents)
    assert estimate.value == pytest.approx(math.fsum(values) / len(values), abs=1e-9)
    if len(set(documents)) > 1:
        assert -math.inf < estimate.low <= estimate.value <= estimate.high < math.inf
    assert mean_estimate(*zip(*random.sample(rows, len(rows)), strict=True)) == estimate


def test_too_few_rows_or_documents():
    assert mean_estimate([], []) == mean_estimate([NAN], [0]) == Estimate(None, None, None, 0)
    assert mean_estimate([1, 3, None], [5, 5, 6]) == Estimate(2, None, None, 2)
    assert quantile_estimate([NAN], [0], 0.99) == Estimate(None, None, None, 0)
    assert paired_difference([1, NAN], [NAN, 1], [0, 1]) == Difference(None, None, None, 0, 1)
    assert paired_difference([1, 1], [2, 4], [0, 0]) == Difference(2, None, None, 2, 1)


def test_repeating_a_documents_rows_adds_no_certainty():
    values = np.random.default_rng(0).exponential(size=20)
    once = mean_estimate(values, range(20))
    repeated = mean_estimate(np.tile(values, 50), np.tile(range(20), 50))
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high))


def test_many_documents_give_the_normal_interval():
    values = np.random.default_rng(0).exponential(size=50_000)
    estimate = mean_estimate(values, np.arange(50_000) * 10**12)
    reach = 1.96 * values.std() / math.sqrt(50_000)
    assert estimate.value - estimate.low == pytest.approx(reach, rel=0.05)
    assert estimate.high - estimate.value == pytest.approx(reach, rel=0.05)


def test_bounds_and_constant_values():
    assert mean_estimate([0.1] * 3, range(3), (0, 1)) == Estimate(0.1, 0.1, 0.1, 3)
    assert mean_estimate([0, 0.5, 1], range(3), (0, 1)) == Estimate(0.5, 0, 1, 3)
    assert mean_estimate([0] * 12, range(12), (0, None)) == Estimate(0, 0, 0, 12)


def test_a_rate_at_its_bound_keeps_an_interval():
    # The Clopper-Pearson limit for 0 in 12.
    assert mean_estimate([0] * 12, range(12), (0, 1)).high == pytest.approx(0.2646, abs=1e-4)
    assert mean_estimate([1] * 12, range(12), (0, 1)).low == pytest.approx(0.7354, abs=1e-4)


@pytest.mark.parametrize(("yes", "draws"), [(37, 40), (3, 20), (1, 2), (793, 872)])
def test_a_share_of_independent_rows_gets_the_exact_interval(yes, draws):
    from scipy.stats import binomtest

    values = np.arange(draws) < yes
    found = mean_estimate(values, range(draws), (0, 1))
    assert (found.low, found.high) == pytest.approx(tuple(binomtest(yes, draws).proportion_ci()))
    # Rows of one document are no independent draws.
    repeated = mean_estimate(np.repeat(values, 10), np.repeat(range(draws), 10), (0, 1))
    assert repeated.high - repeated.low > 0.9 * (found.high - found.low)


def test_quantile_interval_lies_between_order_statistics():
    # Tables give the 40th and the 61st of 100 for the median.
    assert quantile_estimate(range(1, 101), range(100), 0.5) == Estimate(50.5, 40, 61, 100)
    assert quantile_estimate(range(368), range(368), 0.99).high == 367
    assert quantile_estimate(range(367), range(367), 0.99).high is None
    assert quantile_estimate(range(5000), np.arange(5000) % 100, 0.99).high is None


@pytest.mark.parametrize("most_rows", [1, 5])
def test_quantile_intervals_cover(most_rows):
    random = np.random.default_rng(0)
    estimates = [
        quantile_estimate(*clustered(random, 1000, most_rows, False), 0.99) for _ in range(400)
    ]
    assert np.mean([e.low <= 1 + 2.3263 <= e.high for e in estimates]) >= 0.93


def test_identical_inputs_do_not_differ():
    assert paired_difference([1, 5, 2], [1, 5, 2], range(3)) == Difference(0, 0, 0, 3, 1)


def test_a_clear_change_in_twelve_documents_survives_correction():
    before = np.array([61, 16, 72, 55, 40, 66, 70, 31, 58, 64, 49, 68])
    difference = paired_difference(before, np.full(12, 5), range(12))
    assert difference.value == pytest.approx(5 - before.mean())
    assert difference.high < 0
    assert holm([difference.p_value] + [1] * 9)[0] < 0.05


def test_near_recitation_with_a_few_misses_survives_correction():
    # The demo's lengths with no takedown: most at the token limit, with a tail towards zero.
    before = np.array([0, 27, 57, 72, 128, 147, 152, 166, 168, 173, 174, 176])
    difference = paired_difference(before, [0, *[7] * 11], range(12))
    assert difference.p_value == 2**-10
    assert holm([difference.p_value] + [1] * 44)[0] < 0.05


@given(st.lists(st.integers(-3, 9), min_size=2, max_size=11), st.sampled_from([1, 0.1]))
def test_few_documents_get_the_exact_sign_flip_test(changes, unit):
    totals = np.array(list(product([-1, 1], repeat=len(changes)))) @ changes
    exact = np.mean(abs(totals) >= abs(sum(changes)))
    count = len(changes)
    found = paired_difference([0] * count, unit * np.array(changes), range(count)).p_value
    assert found == exact or found >= max(exact, 0.05)


def test_a_few_equal_changes_prove_nothing():
    assert paired_difference([0] * 4, [1] * 4, range(4)) == Difference(1, 0, 1, 4, 1 / 8)


@given(rows, st.sampled_from([0, 1, 1e6]))
def test_the_p_value_agrees_with_the_interval_both_ways_round(rows, offset):
    values, documents = zip(*rows, (1.0, 98), (2.0, 99), strict=True)
    a, b = np.full(len(values), -offset), np.array(values)
    forward, backward = paired_difference(a, b, documents), paired_difference(b, a, documents)
    assert (forward.p_value < 0.05) == (not forward.low <= 0 <= forward.high)
    assert backward.p_value == pytest.approx(forward.p_value)
    assert (-backward.high, -backward.low) == pytest.approx((forward.low, forward.high))


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.7, 0.6]) == [1, 1]
    assert holm([]) == []


@pytest.mark.parametrize("case", WIN_RATES["cases"], ids=lambda case: case["name"])
def test_golden_win_rates(case):
    examples = list(zip(*case["input"].values(), strict=True))
    rates = {}
    for metric in examples[0][0]:
        table = [[scores[metric] for scores in example] for example in examples]
        rates[metric] = win_scores(table, lower_wins=metric != "levenshtein").mean(axis=0)
    rates["average"] = np.mean(list(rates.values()), axis=0)
    for column, method in enumerate(case["input"]):
        found = {metric: rate[column] for metric, rate in rates.items()}
        assert found == pytest.approx(case["expected"][method], abs=1e-9)


def test_an_example_that_one_method_lacks_scores_for_none():
    scores = win_scores([[1, 2, NAN], [1, 2, 2]])
    np.testing.assert_array_equal(scores, [[NAN, NAN, NAN], [1, 0, 0]])


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (mean_estimate, ([1, 2], [0]), "one document code for each row"),
        (mean_estimate, ([1, math.inf], [0, 1]), "infinite"),
        (quantile_estimate, ([1], [0], 99), "between 0 and 1"),
        (paired_difference, ([1], [1, 2], [0, 1]), "a has 1 values and b has 2"),
        (holm, ([0.1, NAN],), "between 0 and 1"),
        (win_scores, ([[1], [2]],), "two or more methods"),
    ],
)
def test_bad_input(function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(*arguments)


@pytest.mark.parametrize("sign", [1, -1])
def test_seven_of_eight_answers_that_flip_are_a_change(sign):
    found = paired_difference([0] * 8, [sign] * 7 + [0], range(8))
    assert found.p_value == pytest.approx(2 / 2**7)
    near, far = sorted((sign * found.low, sign * found.high))
    assert 0 < near < 7 / 8 <= far
