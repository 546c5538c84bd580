"""How well scores rank cases against their labels.

Each class sorts once, and then takes `weights`: how many times each case counts, as in a resample.
A measure that the cases do not define is NaN.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evalray.metrics.statistics import Floats


class RankedScores:
    """Cases by falling score. Those with one score are flagged together."""

    def __init__(self, scores: ArrayLike, is_positive: ArrayLike) -> None:
        negated, self._level = np.unique(-np.asarray(scores, np.float64), return_inverse=True)
        self._scores = -negated
        self._is_positive = np.asarray(is_positive, bool)

    def curve(self, weights: Floats | None = None) -> tuple[Floats, Floats]:
        """Recall and precision at each distinct score, after the point of recall 0, precision 1.

        Empty unless both classes occur.
        """
        _, hits, misses = self._flagged(weights)
        if not len(hits):
            return hits, hits
        return np.append(0.0, hits / hits[-1]), np.append(1.0, hits / (hits + misses))

    def auc_pr(self, weights: Floats | None = None) -> float:
        """The trapezoid area under `curve`. It rewards ties: a constant score beats chance."""
        recall, precision = self.curve(weights)
        heights = (precision[1:] + precision[:-1]) / 2
        return float(np.diff(recall) @ heights) if len(recall) else math.nan

    def average_precision(self, weights: Floats | None = None) -> float:
        recall, precision = self.curve(weights)
        return float(np.diff(recall) @ precision[1:]) if len(recall) else math.nan

    def best_threshold(self, weights: Floats | None = None) -> float:
        """The cut, midway between two scores, above which flagging has the best balanced accuracy.

        Of equally good cuts, the highest.
        """
        scores, hits, misses = self._flagged(weights)
        if len(scores) < 2:
            return math.nan
        # Whole numbers for whole weights, so that rounding does not break ties.
        best = int(np.argmax((hits * misses[-1] - misses * hits[-1])[:-1]))
        return float(scores[best] + scores[best + 1]) / 2

    def _flagged(self, weights: Floats | None) -> tuple[Floats, Floats, Floats]:
        """Each score that occurs, and the positives and the negatives at or above it."""
        weights = np.ones(len(self._level)) if weights is None else weights
        hits, misses = (
            np.bincount(self._level, weights * kind, len(self._scores))
            for kind in (self._is_positive, ~self._is_positive)
        )
        occurs = (hits + misses > 0) & hits.any() & misses.any()
        return self._scores[occurs], np.cumsum(hits[occurs]), np.cumsum(misses[occurs])


class FlaggedCases:
    """Cases that were flagged or not."""

    def __init__(self, is_flagged: ArrayLike, is_positive: ArrayLike) -> None:
        self._is_flagged = np.asarray(is_flagged, bool)
        self._is_positive = np.asarray(is_positive, bool)

    def precision(self, weights: Floats | None = None) -> float:
        return _share(self._is_positive, self._is_flagged, weights)

    def recall(self, weights: Floats | None = None) -> float:
        return _share(self._is_flagged, self._is_positive, weights)

    def balanced_accuracy(self, weights: Floats | None = None) -> float:
        return (self.recall(weights) + _share(~self._is_flagged, ~self._is_positive, weights)) / 2


class Correlation:
    def __init__(self, x: ArrayLike, y: ArrayLike) -> None:
        self._values = [np.asarray(one, np.float64) for one in (x, y)]
        self._levels = [np.unique(one, return_inverse=True)[1] for one in self._values]

    def pearson(self, weights: Floats | None = None) -> float:
        x, y = self._values
        return _pearson(x, y, np.ones(len(x)) if weights is None else weights)

    def spearman(self, weights: Floats | None = None) -> float:
        """Equal values share their mean rank."""
        weights = np.ones(len(self._values[0])) if weights is None else weights
        x, y = (_ranks(levels, weights) for levels in self._levels)
        return _pearson(x, y, weights)


def _share(part: NDArray[np.bool_], whole: NDArray[np.bool_], weights: Floats | None) -> float:
    counts = whole if weights is None else whole * weights
    return float((counts * part).sum() / total) if (total := counts.sum()) else math.nan


def _ranks(levels: NDArray[np.intp], weights: Floats) -> Floats:
    sizes = np.bincount(levels, weights)
    ranks: Floats = (np.cumsum(sizes) - sizes / 2)[levels]
    return ranks


def _pearson(x: Floats, y: Floats, weights: Floats) -> float:
    drawn = weights > 0
    # Centring equal values can leave rounding noise, which would correlate.
    if not drawn.any() or not np.ptp(x[drawn]) or not np.ptp(y[drawn]):
        return math.nan
    x, y = (one - np.average(one, weights=weights) for one in (x, y))
    spread = math.sqrt((weights @ (x * x)) * (weights @ (y * y)))
    return float(np.clip(weights @ (x * y) / spread, -1, 1))
