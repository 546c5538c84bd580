import numpy as np
import pytest

from evalray.metrics.resampling import statistic_difference, statistic_estimate
from evalray.metrics.statistics import mean_estimate, paired_difference


def mean_of(values):
    return lambda weights: weights @ values / weights.sum()


@pytest.mark.parametrize("seed", range(4))
def test_a_mean_gets_about_the_interval_and_test_that_means_get(seed):
    random = np.random.default_rng(seed)
    documents = np.repeat(np.arange(80), 5)
    a = random.normal(size=80)[documents] + random.normal(size=400)
    b = a + random.normal(0.1, 0.3, 80)[documents]
    for ours, theirs in (
        (statistic_estimate(mean_of(a), documents), mean_estimate(a, documents)),
        (
            statistic_difference(mean_of(a), mean_of(b), documents, 80),
            paired_difference(a, b, documents),
        ),
    ):
        margin = 0.1 * (theirs.high - theirs.low)
        assert (ours.value, ours.n) == (pytest.approx(theirs.value), 400)
        assert (ours.low, ours.high) == pytest.approx((theirs.low, theirs.high), abs=margin)
    assert (ours.p_value < 0.05) == (not ours.low <= 0 <= ours.high)


def test_what_resampling_cannot_tell_has_no_interval():
    rare = np.arange(20) == 0
    among_rare = statistic_estimate(lambda w: w[rare].sum() / w[rare].sum(), np.arange(20))
    constant = statistic_estimate(mean_of(np.full(20, 0.3)), np.arange(20))
    alone = statistic_estimate(mean_of(np.arange(20.0)), np.zeros(20))
    assert [(one.low, one.high) for one in (among_rare, constant, alone)] == [(None, None)] * 3
    assert statistic_estimate(lambda _: np.nan, [0, 1]).value is None
    assert statistic_estimate(mean_of(np.empty(0)), []).n == 0


def test_an_interval_keeps_within_the_bounds():
    assert statistic_estimate(mean_of(np.array([1.0, 1, 1, 0])), range(4), (0, 1)).high == 1


def test_a_few_changed_documents_prove_nothing_however_alike():
    found = statistic_difference(mean_of(np.zeros(4)), mean_of(np.ones(4)), range(4), 4)
    assert (found.value, found.p_value, found.low) == (1, 0.125, 0)
