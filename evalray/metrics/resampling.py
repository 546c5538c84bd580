"""Intervals and paired tests for a statistic that is no mean, by resampling whole documents.

As for means, each side of an interval is the wider of the bootstrap's and Student's.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from evalray.metrics.bootstrap import TAIL, Floats
from evalray.metrics.statistics import LEVEL, Difference, Estimate

# The value of some rows, given how many times each one counts. NaN where that gives none.
Statistic = Callable[[Floats], float]

_SEED = 0
_RESAMPLES = 1000


def statistic_estimate(
    statistic: Statistic,
    documents: ArrayLike,
    bounds: tuple[float | None, float | None] = (None, None),
) -> Estimate:
    """`documents` has a code for each row. Resamples that all agree give no interval."""
    rows = np.size(documents)
    if (value := value_of(statistic, rows)) is None:
        return Estimate(None, None, None, 0)
    draws, units = _resample(statistic, documents)
    if not len(draws) or not _error(draws, units):
        return Estimate(value, None, None, rows)
    low, high = _interval(value, draws, units)
    floor = -math.inf if bounds[0] is None else float(bounds[0])
    ceiling = math.inf if bounds[1] is None else float(bounds[1])
    return Estimate(value, max(low, floor), min(high, ceiling), rows)


def statistic_difference(
    a: Statistic, b: Statistic, documents: ArrayLike, changed: int
) -> Difference:
    """`b - a` over the same rows, of whose documents `changed` differ between the two."""
    from scipy.special import stdtr

    def difference(weights: Floats) -> float:
        return b(weights) - a(weights)

    rows = np.size(documents)
    if (value := value_of(difference, rows)) is None:
        return Difference(None, None, None, 0, 1.0)
    draws, units = _resample(difference, documents)
    if not len(draws):
        return Difference(value, None, None, rows, 1.0)
    low, high = _interval(value, draws, units)
    error = _error(draws, units)
    student = float(stdtr(units - 1, -abs(value) / error)) if error else 0.0
    crossed = float(np.mean(np.sign(value) * draws <= 0))
    # However alike k changes are, chance alone sends them all one way once in 2^(k-1) times.
    p_value = min(1.0, max(2 * student, 2 * crossed, 2.0 ** (1 - changed)))
    if p_value >= LEVEL:
        low, high = min(low, 0.0), max(high, 0.0)
    return Difference(value, low, high, rows, p_value)


def value_of(statistic: Statistic, rows: int) -> float | None:
    """With every row counted once."""
    with np.errstate(all="ignore"):
        value = float(statistic(np.ones(rows))) if rows else math.nan
    return value if math.isfinite(value) else None


def _resample(statistic: Statistic, documents: ArrayLike) -> tuple[Floats, int]:
    """The resamples' values, sorted, and the number of documents. No values if too few tell."""
    codes, index = np.unique(documents, return_inverse=True)
    units, random = len(codes), np.random.default_rng(_SEED)
    if units < 2:
        return np.empty(0), units
    counts = (
        np.bincount(random.integers(units, size=units), minlength=units) for _ in range(_RESAMPLES)
    )
    with np.errstate(all="ignore"):
        draws = np.array([statistic(one.astype(np.float64)[index]) for one in counts])
    defined = np.sort(draws[np.isfinite(draws)])
    # Those without a value could have filled a whole tail.
    return defined if len(defined) > (1 - TAIL) * _RESAMPLES else np.empty(0), units


def _error(draws: Floats, units: int) -> float:
    if math.isclose(draws[0], draws[-1], rel_tol=1e-12):
        return 0.0
    return float(draws.std(ddof=1)) * math.sqrt(units / (units - 1))


def _interval(value: float, draws: Floats, units: int) -> tuple[float, float]:
    from scipy.special import stdtrit

    reach = float(stdtrit(units - 1, 1 - TAIL)) * _error(draws, units)
    rank = math.ceil(TAIL * len(draws))
    return min(float(draws[rank - 1]), value - reach), max(float(draws[-rank]), value + reach)
