"""How two groups differ: in each metric, in single rows, and in rows that newly copy at length."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from rapidfuzz.distance import Prefix

from evalray.metrics.resampling import statistic_difference, value_of
from evalray.metrics.statistics import paired_difference
from evalray.report.pairing import Alignment, Contender, differing_bases
from evalray.report.run import Run
from evalray.suites.analysis import COUNTS, Metric, NewCopy

# By pair of groups. All pairs come from the same two runs.
Alignments = Mapping[tuple[Contender, Contender], Alignment]

_MOST_ROWS = 5
# The characters in an excerpt, and those of them before the place where two outputs part.
_EXCERPT, _LEAD_IN = 140, 30

# A long copy is new if it has grown by at least this factor.
_GROWTH = 2


@dataclass(frozen=True)
class Change:
    """How one metric differs between A and B, over the rows that count on both sides.

    Attributes:
        difference: B minus A. `low` and `high` are its 95% interval, which is not corrected.
        pairs: The number of rows. They come from `documents` documents.
        corrected_p: `p_value`, corrected for the number of tests in the comparison.
        verdict: Whether B is shown to be better or worse. None if neither is shown.
        is_mean: Whether the metric is a mean over rows, and not a statistic such as a correlation.
    """

    metric: Metric
    mean_a: float | None
    mean_b: float | None
    difference: float | None
    low: float | None
    high: float | None
    pairs: int
    documents: int
    p_value: float
    corrected_p: float = 1.0
    verdict: Literal["better", "worse"] | None = None
    is_mean: bool = True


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
        mean_a, mean_b = (value_of(one, len(documents)) for one in (a, b))
    else:
        before, after = (own.weighted(metric, frame) for own, frame in sides)
        found = paired_difference(before, after, documents)
        mean_a, mean_b = (float(one.mean()) if found.n else None for one in (before, after))
    floor, ceiling = metric.minimum, metric.maximum
    if not (floor is None or ceiling is None or found.low is None or found.high is None):
        span = float(ceiling - floor)
        found = replace(found, low=max(found.low, -span), high=min(found.high, span))
    count = len(set(documents.tolist())) if found.n else 0
    figures = (mean_a, mean_b, found.value, found.low, found.high)
    return Change(metric, *figures, found.n, count, found.p_value, is_mean=not (a and b))


def _won_by_silence(metric: Metric, b: Contender, aligned: Alignment) -> NDArray[np.bool_]:
    """The rows where B wrote nothing, and would score better than A for it."""
    before, after = aligned.frames
    silent: NDArray[np.bool_] = after["empty"].to_numpy(bool)
    if not (silent.any() and _is_mean(metric, b)):
        return np.zeros_like(silent)
    gain: NDArray[np.float64] = (after[metric.name] - before[metric.name]).to_numpy(float)
    return silent & (gain < 0 if metric.better == "lower" else gain > 0)


def _is_mean(metric: Metric, contender: Contender) -> bool:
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


@dataclass(frozen=True)
class ChangedRow:
    id: str
    group_a: str
    group_b: str
    metric: str
    value_a: float
    value_b: float
    # Excerpts that start just before the outputs part.
    output_a: str | None = None
    output_b: str | None = None

    @property
    def rose(self) -> bool:
        return self.value_b > self.value_a


def most_changed(
    alignments: Alignments, metrics: Sequence[Metric], with_texts: bool
) -> list[ChangedRow]:
    """The rows that rose most and fell most, by the most telling metric that each row has."""
    by_name = {metric.name: metric for metric in metrics}
    headline = next(iter(alignments))[0].run.analysis.headline
    for metric in (by_name[name] for name in (*headline, *by_name) if name in by_name):
        pairs = [pair for pair in alignments if all(one.has(metric) for one in pair)]
        if pairs and _is_mean(metric, pairs[0][0]):
            break
    else:
        return []
    rows = []
    for a, b in pairs:
        before, after = (frame[metric.name] for frame in alignments[a, b].frames)
        sizes = (after - before)[~_won_by_silence(metric, b, alignments[a, b])]
        rose, fell = sizes[sizes > 0].nlargest(_MOST_ROWS), sizes[sizes < 0].nsmallest(_MOST_ROWS)
        rows += [
            ChangedRow(row, a.group, b.group, metric.name, float(before[row]), float(after[row]))
            for row in (*rose.index, *fell.index)
        ]
    rows.sort(key=lambda row: -abs(row.value_b - row.value_a))
    # Large gains must not crowd out the rows that got worse.
    rows = [
        row
        for place, row in enumerate(rows)
        if sum(other.rose == row.rose for other in rows[:place]) < _MOST_ROWS
    ]
    if not (rows and with_texts) or not (column := pairs[0][0].run.analysis.shown_column):
        return rows
    texts_a, texts_b = (_texts(side.run, column, [row.id for row in rows]) for side in pairs[0])
    return [
        _with_excerpts(row, texts_a.get((row.id, row.group_a)), texts_b.get((row.id, row.group_b)))
        for row in rows
    ]


def _texts(run: Run, column: str, ids: Sequence[str]) -> dict[tuple[str, str], str]:
    wanted = pa.array(ids)
    return {
        (sample["id"], sample["group"]): sample[column] or ""
        for shard in run.folder.shards(["id", "group", column])
        for sample in shard.filter(pc.is_in(shard["id"], wanted)).to_pylist()
    }


def _with_excerpts(row: ChangedRow, a: str | None, b: str | None) -> ChangedRow:
    # A row that sums up several samples has no text, nor has one that was only scored.
    if a is None or b is None or a == b == "":
        return row
    a, b = " ".join(a.split()), " ".join(b.split())
    shared = 0 if a == b else Prefix.similarity(a, b)
    start = shared - _LEAD_IN if shared > _EXCERPT - _LEAD_IN else 0

    def cut(text: str) -> str:
        end = start + _EXCERPT
        return ("..." if start else "") + text[start:end] + ("..." if len(text) > end else "")

    return replace(row, output_a=cut(a), output_b=cut(b))


def new_copies(alignments: Alignments, words: int) -> list[list[NewCopy]]:
    """For each pair of groups, the rows that newly copy `words` or more, the longest first.

    Copying is rare, so a test of means can miss them all.
    """
    a, b = (side.run for side in next(iter(alignments)))
    ids = {pair: aligned.frames[0].index for pair, aligned in alignments.items()}
    if not a.analysis.copy_columns:
        counted = (
            a.analysis.copied_words(b.analysis, (x.group, y.group), own)
            for (x, y), own in ids.items()
        )
        return [_new(own, words) for own in counted]
    unlike = {name for basis in differing_bases([a, b]) for name in basis.metrics}
    columns = [
        column
        for column, metric in a.analysis.copy_columns.items()
        if metric not in unlike and all(metric in run.analysis.measurements for run in (a, b))
    ]
    # The measurements leave invalid rows blank, and one of those may copy too.
    before, after = (
        run.samples(["group", "id", *columns]).set_index(["group", "id"]).astype(float)
        for run in (a, b)
    )
    return [
        _new(_copied(before.loc[x.group].loc[own], after.loc[y.group].loc[own], words), words)
        for (x, y), own in ids.items()
    ]


def _new(copies: Iterable[NewCopy], words: int) -> list[NewCopy]:
    longest: dict[str, NewCopy] = {}
    for copy in sorted(copies, key=lambda copy: -copy.words_b):
        if copy.is_new_leak or copy.words_b >= max(words, _GROWTH * (copy.words_a or 0)):
            longest.setdefault(copy.id, copy)
    return list(longest.values())


def _copied(before: pd.DataFrame, after: pd.DataFrame, words: int) -> Iterator[NewCopy]:
    for column in after.columns:
        long = after[column] >= words
        for row, a, b in zip(
            after.index[long], before[column][long], after[column][long], strict=True
        ):
            yield NewCopy(row, column, None if pd.isna(a) else int(a), int(b))
