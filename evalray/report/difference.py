"""How one metric differs between two groups, over the rows that count in both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evalray.metrics.resampling import statistic_difference, value_of
from evalray.metrics.statistics import paired_difference
from evalray.report.pairing import Alignment, Contender
from evalray.suites.analysis import COUNTS, Metric


@dataclass(frozen=True)
class Change:
    """One metric over the `pairs` of rows that count on both sides."""

    metric: Metric
    mean_a: float | None
    mean_b: float | None
    # B - A, and its 95% interval, which is not corrected.
    difference: float | None
    low: float | None
    high: float | None
    pairs: int
    documents: int
    p_value: float
    corrected_p: float = 1.0
    verdict: Literal["better", "worse"] | None = None


def change_in(metric: Metric, pair: Sequence[Contender], aligned: Alignment) -> Change:
    paired = np.logical_and(*(frame[metric.name].notna().to_numpy() for frame in aligned.frames))
    if metric.name not in COUNTS:
        paired &= ~_won_by_silence(metric, pair[1], aligned)
    frames, documents = [frame[paired] for frame in aligned.frames], aligned.documents[paired]
    sides = [(one.run.analysis, frame) for one, frame in zip(pair, frames, strict=True)]
    is_tested = paired.any() and metric.name not in COUNTS
    a, b = (own.statistic(metric, f.reset_index()) if is_tested else None for own, f in sides)
    if a and b:
        found = statistic_difference(a, b, documents, _count_changed(frames, documents))
        values = [value_of(one, len(documents)) for one in (a, b)]
    else:
        before, after = (own.weighted(metric, frame) for own, frame in sides)
        found = paired_difference(before, after, documents)
        values = [float(one.mean()) if found.n else None for one in (before, after)]
    floor, ceiling = metric.minimum, metric.maximum
    if not (floor is None or ceiling is None or found.low is None or found.high is None):
        span = float(ceiling - floor)
        found = replace(found, low=max(found.low, -span), high=min(found.high, span))
    return Change(
        metric,
        values[0],
        values[1],
        found.value,
        found.low,
        found.high,
        found.n,
        len(set(documents.tolist())) if found.n else 0,
        found.p_value,
    )


def _won_by_silence(metric: Metric, b: Contender, aligned: Alignment) -> NDArray[np.bool_]:
    """The rows where B wrote nothing, and would score better than A for it."""
    before, after = aligned.frames
    silent: NDArray[np.bool_] = after["empty"].to_numpy(bool)
    if not (silent.any() and is_mean(metric, b)):
        return np.zeros_like(silent)
    gain: NDArray[np.float64] = (after[metric.name] - before[metric.name]).to_numpy(float)
    return silent & (gain < 0 if metric.better == "lower" else gain > 0)


def is_mean(metric: Metric, contender: Contender) -> bool:
    """Whether a row's number in the metric's column says anything by itself."""
    counted = contender.rows().dropna(subset=metric.name).reset_index()
    return counted.empty or not contender.run.analysis.statistic(metric, counted)


def _count_changed(frames: Sequence[pd.DataFrame], documents: NDArray[np.intp]) -> int:
    """The documents that differ in any measurement, since a statistic may read any."""
    a, b = frames
    differs = np.zeros(len(a), bool)
    for name in a.columns.intersection(b.columns).difference(["group"]):
        if a[name].dtype == object:
            # A cell may hold an array, such as a score for each sentence.
            differs |= [not _same(x, y) for x, y in zip(a[name], b[name], strict=True)]
        else:
            differs |= ~((a[name] == b[name]) | (a[name].isna() & b[name].isna())).to_numpy(bool)
    return len(np.unique(documents[differs]))


def _same(a: object, b: object) -> bool:
    x, y = np.asarray(a), np.asarray(b)
    return np.array_equal(x, y, equal_nan=x.dtype.kind == y.dtype.kind == "f")
