"""The studentised bootstrap (Efron, 1981) of a mean, resampling whole documents.

Copy lengths are so skewed that Student's interval ends too soon on the side of the long tail.
The bootstrap mends that side but can pull in the other, so each side takes the wider of the two.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

TAIL = 0.025
_SEED = 0
_RESAMPLES = 4000
# More documents than this are pooled at random into this many, which bounds time and memory and
# keeps the skewness of their mean. The standard error still comes from every document.
_MOST_UNITS = 200
# A resample that misses the few large values has almost no spread, and would stretch the
# interval without limit. Its standard error is held at this share of the sample's.
_LEAST_ERROR_SHARE = 0.25


class DocumentBootstrap:
    """The uncertainty of `mean`, from the sum and the number of the rows of each document."""

    def __init__(self, mean: float, sums: Floats, sizes: Floats) -> None:
        residuals = sums - mean * sizes
        self._mean = mean
        self._freedom = len(sizes) - 1
        # The jackknife's form, which does not shrink when a few documents hold most of the rows.
        shifts = residuals / (sizes.sum() - sizes)
        self._error = math.sqrt(np.square(shifts).sum() * self._freedom / len(sizes))
        self._pivots = _pivots(residuals / self._error, sizes) if self._error else np.zeros(1)

    def interval(self) -> tuple[float, float]:
        from scipy.special import stdtrit

        student = stdtrit(self._freedom, 1 - TAIL)
        rank = math.ceil(TAIL * len(self._pivots))
        below, above = max(self._pivots[-rank], student), max(-self._pivots[rank - 1], student)
        return float(self._mean - below * self._error), float(self._mean + above * self._error)

    def p_value(self) -> float:
        """Two-sided, against a mean of zero: one minus the level whose interval just reaches it."""
        from scipy.special import stdtr

        if not self._error:
            return 0.0 if self._mean else 1.0
        observed = abs(self._mean) / self._error
        resampled = np.mean(math.copysign(1, self._mean) * self._pivots >= observed)
        return min(1.0, 2 * float(max(resampled, stdtr(self._freedom, -observed))))


def sum_by_document(values: Floats, documents: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """Each document's sum and number of rows, the same to the last bit in any row order."""
    _, index, sizes = np.unique(documents, return_inverse=True, return_counts=True)
    sums = np.zeros(len(sizes))
    # Values rounded to a coarse enough grid add up without error, so their order cannot matter.
    # Each further pass adds what the one before rounded off (Demmel and Nguyen, 2013).
    for _ in range(3):
        _, exponent = math.frexp(np.abs(values).max() * sizes.max())
        anchor = math.ldexp(2.0, exponent)
        rounded = (values + anchor) - anchor
        sums += np.bincount(index, rounded)
        values = values - rounded
    return sums, sizes.astype(np.float64)


def _pivots(residuals: Floats, sizes: Floats) -> Floats:
    """Each resample's shift of the mean over its own standard error, sorted.

    The residuals are in units of the sample's standard error.
    """
    if len(sizes) > _MOST_UNITS:
        pool = np.random.default_rng(_SEED).permutation(len(sizes)) % _MOST_UNITS
        residuals, sizes = np.asarray([np.bincount(pool, part) for part in (residuals, sizes)])
    units = len(sizes)
    terms = np.stack([residuals, sizes, residuals**2, residuals * sizes, sizes**2])
    total, rows, squares, products, size_squares = terms @ _draw_counts(units)
    shifts = total / rows
    spread = np.maximum(squares - 2 * shifts * products + shifts**2 * size_squares, 0)
    errors = np.sqrt(spread * units / (units - 1)) / rows
    pivots = np.sort(shifts / np.maximum(errors, _LEAST_ERROR_SHARE))
    # A small sample is less skewed than its source, so lean further the way its pivots lean.
    # The weight comes from simulated copy lengths (benchmarks/intervals.py).
    pivots += min(4, 50 / units) * pivots.mean()
    return pivots


@lru_cache(maxsize=2)
def _draw_counts(units: int) -> Floats:
    """How often each unit is drawn in each resample: [units, resamples]."""
    drawn = np.random.default_rng(_SEED).integers(units, size=(units, _RESAMPLES))
    cells = drawn * _RESAMPLES + np.arange(_RESAMPLES)
    counts = np.bincount(cells.ravel(), minlength=cells.size)
    return counts.reshape(cells.shape).astype(np.float64)
