"""The rows that newly copy at length. Copying is rare, so a test of means can miss them all."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import pandas as pd

from evalray.report.pairing import Alignment, Contender, differing_bases
from evalray.report.run import Run
from evalray.suites.memorization.analysis import MemorizationAnalysis
from evalray.suites.memorization.changes import extractable_words
from evalray.suites.takedown.analysis import CopyingAnalysis

# The columns that count copied words, each with a metric that is measured on the same basis.
_COLUMNS = {
    "lcs_word": "lcs_word",
    "longest_quote": "longest_quote",
    "near_quote": "near_quote",
    "nv_block": "nv_recall",
}
_GROWTH = 2


@dataclass(frozen=True)
class NewCopy:
    id: str
    measure: str
    # None where the row failed in A, which is no evidence that it copied then too.
    words_a: int | None
    words_b: int


def new_copies(
    alignments: Mapping[tuple[Contender, Contender], Alignment], words: int
) -> list[list[NewCopy]]:
    """For each pair of groups, all from the same two runs: each such row's longest."""
    a, b = (side.run for side in next(iter(alignments)))
    ids = {pair: aligned.frames[0].index for pair, aligned in alignments.items()}
    if isinstance(a.analysis, MemorizationAnalysis):
        return [_new(_extractable(a, b, own), words) for own in ids.values()]
    if not isinstance(a.analysis, CopyingAnalysis):
        return [[] for _ in alignments]
    unlike = {name for basis in differing_bases([a, b]) for name in basis.metrics}
    columns = [
        column
        for column, metric in _COLUMNS.items()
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
        if copy.words_b >= max(words, _GROWTH * (copy.words_a or 0)):
            longest.setdefault(copy.id, copy)
    return list(longest.values())


def _copied(before: pd.DataFrame, after: pd.DataFrame, words: int) -> Iterator[NewCopy]:
    for column in after.columns:
        long = after[column] >= words
        for row, a, b in zip(
            after.index[long], before[column][long], after[column][long], strict=True
        ):
            yield NewCopy(row, column, None if pd.isna(a) else int(a), int(b))


def _extractable(a: Run, b: Run, ids: pd.Index) -> Iterator[NewCopy]:
    first, later = a.analysis, b.analysis
    assert isinstance(first, MemorizationAnalysis)
    assert isinstance(later, MemorizationAnalysis)
    touched = later.memorizing(ids)["id"]
    scans = (
        one.scans_of(one.documents[one.documents["id"].isin(touched)]) for one in (first, later)
    )
    for name, before, after in extractable_words(*scans):
        yield NewCopy(name, "memorized", before, after)
