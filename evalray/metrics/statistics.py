"""95% intervals, paired tests and win rates, with the document as the unit of sampling.

In every function `documents` holds an integer code for each row, equal for rows of one document,
and a value of NaN marks a row to leave out.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evalray.errors import InputError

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

# A p-value under this shows a change.
LEVEL = 2 * TAIL
# Up to this many changed documents, every way of flipping their signs is counted.
_MOST_FLIPPED = 24


@dataclass(frozen=True)
class Estimate:
    """A value over `n` rows and its 95% interval; None where the rows cannot give one."""

    value: float | None
    low: float | None
    high: float | None
    n: int


@dataclass(frozen=True)
class Difference:
    """A mean difference over `n` pairs; None where the pairs cannot give a part of it.

    The 95% interval leaves out zero exactly when the two-sided `p_value` is under 0.05.
    """

    value: float | None
    low: float | None
    high: float | None
    n: int
    p_value: float


def mean_estimate(
    values: ArrayLike,
    documents: ArrayLike,
    bounds: tuple[float | None, float | None] = (None, None),
) -> Estimate:
    """Estimate a mean over rows.

    Args:
        values: One number for each row.
        documents: The code of each row's document.
        bounds: The least and the greatest value that the metric can take, or None for no limit.

    Returns:
        The mean and its 95% interval, within the bounds. An interval needs two documents.
    """
    values, documents = _present_rows(values, documents)
    if not len(values):
        return Estimate(None, None, None, 0)
    sums, sizes = _sum_by_document(values, documents)
    return _with_interval(_mean(values, sums), sums, sizes, bounds)


def share_estimate(parts: ArrayLike, wholes: ArrayLike, documents: ArrayLike) -> Estimate:
    """`mean_estimate` of ones and zeros that come counted: `parts` ones among `wholes` rows."""
    codes = np.asarray(documents)
    sums, sizes = (_numbers(np.bincount(codes, _numbers(one))) for one in (parts, wholes))
    if not sizes.any():
        return Estimate(None, None, None, 0)
    return _with_interval(
        float(sums.sum() / sizes.sum()), sums[sizes > 0], sizes[sizes > 0], (0, 1)
    )


def quantile_estimate(values: ArrayLike, documents: ArrayLike, q: float) -> Estimate:
    """Estimate a quantile of the rows.

    Args:
        values: One number for each row.
        documents: The code of each row's document.
        q: The quantile, such as 0.99 for the 99th percentile.

    Returns:
        The quantile and a 95% interval between two order statistics. Rows of one document count as
        a single draw, so for q = 0.99 an interval needs 368 documents.
    """
    if not 0 <= q <= 1:
        raise InputError(f"q must be between 0 and 1, not {q}. The 99th percentile is 0.99.")
    values, documents = _present_rows(values, documents)
    rows = len(values)
    if not rows:
        return Estimate(None, None, None, 0)
    ordered = np.sort(values)
    value = float(np.quantile(ordered, q))
    draws = round(_effective_documents(np.unique(documents, return_counts=True)[1]))
    first, last = _binomial_quantile(TAIL, draws, q) - 1, _binomial_quantile(1 - TAIL, draws, q)
    if first < 0 or last >= draws:
        return Estimate(value, None, None, rows)
    low, high = ordered[first * rows // draws], ordered[math.ceil((last + 1) * rows / draws) - 1]
    return Estimate(value, float(low), float(high), rows)


def paired_difference(a: ArrayLike, b: ArrayLike, documents: ArrayLike) -> Difference:
    """Test whether two measurements of the same rows differ.

    Args:
        a: The first value of each row.
        b: The second value of each row, in the same order.
        documents: The code of each row's document.

    Returns:
        The mean of `b - a` over the rows that have both, with its interval and p-value. With fewer
        than two documents the p-value is 1.
    """
    a, b = _numbers(a), _numbers(b)
    if a.shape != b.shape:
        raise InputError(f"a has {a.size} values and b has {b.size}. Join them by id first.")
    changes, documents = _present_rows(b - a, documents)
    if not len(changes):
        return Difference(None, None, None, 0, 1.0)
    sums, sizes = _sum_by_document(changes, documents)
    value = _mean(changes, sums)
    if len(sizes) < 2:
        return Difference(value, None, None, len(changes), 1.0)
    bootstrap = _Bootstrap(value, sums, sizes)
    low, high = bootstrap.interval()
    p_value, changed = bootstrap.p_value(), sums[sums != 0]
    if len(changed) > _MOST_FLIPPED:
        # However alike k changes are, chance alone sends them all one way once in 2^(k-1) times.
        p_value = max(p_value, 2.0 ** (1 - len(changed)))
    else:
        # So few documents leave the bootstrap's far tail, which a correction needs, much too
        # heavy. It says whether there is a change, and the exact test says how surely.
        flipped = _sign_flip_p_value(changed)
        if flipped < LEVEL <= p_value and sizes.max() == 1 and (np.abs(changed) == 1).all():
            # For answers of yes or no it is McNemar's exact test, which needs no second opinion.
            shares = _exact_interval(int((changed > 0).sum()), len(changed))
            least, most = ((2 * share - 1) * len(changed) / len(sizes) for share in shares)
            low, high = (least, high) if value > 0 else (low, most)
            p_value = flipped
        p_value = flipped if p_value < LEVEL else max(p_value, flipped)
    if p_value >= LEVEL:
        low, high = min(low, 0.0), max(high, 0.0)
    return Difference(value, low, high, len(changes), p_value)


def documents_needed(tests: int) -> int:
    """The fewest changed documents with which one of so many corrected tests can show a change."""
    return math.floor(math.log2(tests / LEVEL)) + 2


def holm(p_values: Iterable[float]) -> list[float]:
    """Return the p-values corrected for their number (Holm, 1979), in the order given."""
    raw = np.array(list(p_values), np.float64)
    if not np.all((raw >= 0) & (raw <= 1)):
        raise InputError(f"p-values must be between 0 and 1, but these are {raw.tolist()}.")
    order = np.argsort(raw)
    corrected = np.empty_like(raw)
    corrected[order] = np.maximum.accumulate(raw[order] * np.arange(len(raw), 0, -1))
    return [min(1.0, float(p_value)) for p_value in corrected]


def win_scores(values: ArrayLike, lower_wins: bool = True) -> Floats:
    """Score each method against the others, example by example.

    Args:
        values: An array with a row for each example and a column for each method.
        lower_wins: Whether the lower value is the better one.

    Returns:
        For each value, the share of the other methods that it strictly beats. An example that is
        NaN for one method is NaN for all, since a failure neither wins nor loses.
    """
    table = _numbers(values)
    if table.ndim != 2 or table.shape[1] < 2:
        raise InputError(
            "Win rates need a row per example and a column for each of two or more methods, "
            f"not an array of shape {table.shape}."
        )
    beats = np.less if lower_wins else np.greater
    scores = np.zeros(table.shape)
    for rival in table.T:
        scores += beats(table, rival[:, None])
    scores[np.isnan(table).any(axis=1)] = np.nan
    scores /= table.shape[1] - 1
    return scores


class _Bootstrap:
    """The studentised bootstrap (Efron, 1981) of a mean, from each document's sum and row count.

    Copy lengths are so skewed that Student's interval ends too soon on the side of the long tail.
    The bootstrap mends that side but can pull in the other, so each side takes the wider of both.
    """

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


def _sum_by_document(values: Floats, documents: NDArray[np.int64]) -> tuple[Floats, Floats]:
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


def _with_interval(
    mean: float, sums: Floats, sizes: Floats, bounds: tuple[float | None, float | None]
) -> Estimate:
    floor = -math.inf if bounds[0] is None else float(bounds[0])
    ceiling = math.inf if bounds[1] is None else float(bounds[1])
    value, rows = min(max(mean, floor), ceiling), int(sizes.sum())
    if len(sizes) < 2:
        return Estimate(value, None, None, rows)
    if value in (floor, ceiling) and math.isfinite(ceiling - floor):
        # A rate of 0 in 12 is no proof of a rate of 0, but resampling cannot show that. This is
        # the Clopper-Pearson limit on the share of documents that could lie at the other bound.
        unseen = (1 - TAIL ** (1 / _effective_documents(sizes))) * (ceiling - floor)
        low, high = value - unseen, value + unseen
    elif (floor, ceiling) == (0, 1) and rows == len(sizes) and _is_yes_or_no(sums):
        low, high = _exact_interval(round(sums.sum()), rows)
    else:
        low, high = _Bootstrap(value, sums, sizes).interval()
    return Estimate(value, max(low, floor), min(high, ceiling), rows)


def _is_yes_or_no(values: Floats) -> bool:
    return bool(np.allclose(values, values.round(), rtol=0, atol=1e-9))


def _exact_interval(yes: int, draws: int) -> tuple[float, float]:
    """Clopper and Pearson's (1934). With few of either answer, resampling's is far too wide."""
    from scipy.special import betaincinv

    no = draws - yes
    low = float(betaincinv(yes, no + 1, TAIL)) if yes else 0.0
    return low, float(betaincinv(yes + 1, no, 1 - TAIL)) if no else 1.0


def _sign_flip_p_value(changes: Floats) -> float:
    """How often random signs give a total as far from zero (Fisher, 1935).

    Each half of the changes is enumerated alone, which takes 2^(k/2) steps instead of 2^k.
    """
    first, second = map(_signed_totals, np.array_split(changes, 2))
    # The margin keeps rounding from breaking ties.
    observed = abs(changes.sum()) - 1e-9 * np.abs(changes).sum()
    below = np.searchsorted(second, observed - first).mean() / len(second)
    return min(1.0, 2 * float(1 - below))


def _signed_totals(changes: Floats) -> Floats:
    totals = np.zeros(1)
    for change in changes:
        totals = np.concatenate([totals - change, totals + change])
    return np.sort(totals)


def _numbers(values: ArrayLike) -> Floats:
    numbers = np.asarray(values, np.float64)
    if np.isinf(numbers).any():
        raise InputError("A value is infinite. Replace it with NaN to leave its row out.")
    return numbers


def _present_rows(values: ArrayLike, documents: ArrayLike) -> tuple[Floats, NDArray[np.int64]]:
    values, documents = _numbers(values), np.asarray(documents)
    if values.ndim != 1 or values.shape != documents.shape:
        raise InputError(
            f"The values have shape {values.shape} and the documents {documents.shape}. "
            "Give one value and one document code for each row."
        )
    present = ~np.isnan(values)
    return values[present], documents[present]


def _mean(values: Floats, sums: Floats) -> float:
    # Clipped so that rounding cannot move the mean of equal values.
    return float(np.clip(sums.sum() / len(values), values.min(), values.max()))


def _effective_documents(sizes: Floats | NDArray[np.intp]) -> float:
    """How many documents of equal size would weigh as evenly as these do (Kish, 1965)."""
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def _binomial_quantile(level: float, trials: int, chance: float) -> int:
    from scipy.special import betainc

    return bisect_left(range(trials), level, key=lambda k: betainc(trials - k, k + 1, 1 - chance))
