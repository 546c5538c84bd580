"""Intervals and paired tests for a statistic that is no mean, by resampling whole documents.

As for means, each side of an interval is the wider of the bootstrap's and Student's.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evalray.metrics.statistics import LEVEL, TAIL, Difference, Estimate, Floats

# The value of some rows, given how many times each one counts. NaN where that gives none.
Statistic = Callable[[Floats], float]

_SEED = 0
_RESAMPLES = 1000
_MOST_BLOCKS = 200


def statistic_estimate(
    statistic: Statistic,
    documents: ArrayLike,
    bounds: tuple[float | None, float | None] = (None, None),
) -> Estimate:
    """`documents` has a code for each row. Resamples that all agree give no interval."""
    rows = np.size(documents)
    if (value := value_of(statistic, rows)) is None:
        return Estimate(None, None, None, 0)
    if not (spread := _spread(statistic, documents)) or not spread.error:
        return Estimate(value, None, None, rows)
    low, high = spread.interval(value)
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
    if not (spread := _spread(difference, documents)):
        return Difference(value, None, None, rows, 1.0)
    low, high = spread.interval(value)
    student = float(stdtr(spread.freedom, -abs(value) / spread.error)) if spread.error else 0.0
    crossed = float(np.mean(np.sign(value) * spread.draws <= 0))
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


@dataclass(frozen=True)
class _Spread:
    # The resamples' values, sorted.
    draws: Floats
    error: float
    freedom: int

    def interval(self, value: float) -> tuple[float, float]:
        from scipy.special import stdtrit

        reach = float(stdtrit(self.freedom, 1 - TAIL)) * self.error
        rank = math.ceil(TAIL * len(self.draws))
        low, high = float(self.draws[rank - 1]), float(self.draws[-rank])
        return min(low, value - reach), max(high, value + reach)


def _spread(statistic: Statistic, documents: ArrayLike) -> _Spread | None:
    """None where the documents are too few to tell."""
    codes, index = np.unique(documents, return_inverse=True)
    units, random = len(codes), np.random.default_rng(_SEED)
    if units < 2:
        return None

    def values(counts: Iterable[NDArray[Any]]) -> Floats:
        with np.errstate(all="ignore"):
            found = np.array([statistic(one.astype(np.float64)[index]) for one in counts])
        return np.sort(found[np.isfinite(found)])

    drawn = (random.integers(units, size=units) for _ in range(_RESAMPLES))
    draws = values(np.bincount(one, minlength=units) for one in drawn)
    # Those without a value could have filled a whole tail.
    if len(draws) <= (1 - TAIL) * _RESAMPLES:
        return None
    if math.isclose(draws[0], draws[-1], rel_tol=1e-12):
        return _Spread(draws, 0.0, units - 1)
    # With few documents the bootstrap's error is too small, and the jackknife's errs the other way.
    blocks = random.permutation(units) % (count := min(units, _MOST_BLOCKS))
    left_out = values(blocks != block for block in range(count))
    jackknife = (count - 1) * left_out.var() if len(left_out) else 0
    variance = max(draws.var(ddof=1) * units / (units - 1), jackknife)
    return _Spread(draws, math.sqrt(variance), units - 1)
