"""What a comparison found: which changes count, and every reason to doubt that B is as good."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from rapidfuzz.distance import Prefix

from evalray._util.terminal import format_count
from evalray.errors import GateError
from evalray.metrics.statistics import LEVEL, documents_needed, holm
from evalray.report.difference import Change
from evalray.report.pairing import Alignment, Contender, differing_bases
from evalray.report.run import Run
from evalray.suites.analysis import Metric, TextChange
from evalray.suites.memorization.analysis import MemorizationAnalysis, extractable_words
from evalray.suites.presentation import (
    LOSSES,
    MOST_LOST,
    is_broken,
)
from evalray.suites.takedown.analysis import CopyingAnalysis

# The rows that changed most between two runs, with a look at their outputs.

_ROWS = 5
_EXCERPT = 140
_LEAD_IN = 30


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


def most_changed(
    pairs: Sequence[tuple[Contender, Contender]], alignments: Sequence[Alignment], metric: Metric
) -> list[ChangedRow]:
    """All pairs come from the same two runs."""
    found = []
    for (a, b), aligned in zip(pairs, alignments, strict=True):
        before, after = (frame[metric.name] for frame in aligned.frames)
        sizes = (after - before).abs()
        for row in sizes[sizes > 0].nlargest(_ROWS).index:
            found.append((row, a.group, b.group, float(before[row]), float(after[row])))
    found = sorted(found, key=lambda row: -abs(row[4] - row[3]))[:_ROWS]
    if not found or not (column := pairs[0][0].run.analysis.shown_column):
        return [ChangedRow(row, a, b, metric.name, x, y) for row, a, b, x, y in found]
    texts_a, texts_b = (_texts(side.run, column, [row[0] for row in found]) for side in pairs[0])
    changed = []
    for row, group_a, group_b, value_a, value_b in found:
        # A row that sums up several samples has no text.
        text_a, text_b = texts_a.get((row, group_a)), texts_b.get((row, group_b))
        excerpts = (None, None) if text_a is None or text_b is None else _excerpts(text_a, text_b)
        changed.append(ChangedRow(row, group_a, group_b, metric.name, value_a, value_b, *excerpts))
    return changed


def _texts(run: Run, column: str, ids: Sequence[str]) -> dict[tuple[str, str], str]:
    wanted = pa.array(ids)
    return {
        (sample["id"], sample["group"]): sample[column] or ""
        for shard in run.folder.shards(["id", "group", column])
        for sample in shard.filter(pc.is_in(shard["id"], wanted)).to_pylist()
    }


def _excerpts(a: str, b: str) -> tuple[str, str]:
    a, b = " ".join(a.split()), " ".join(b.split())
    shared = 0 if a == b else Prefix.similarity(a, b)
    start = shared - _LEAD_IN if shared > _EXCERPT - _LEAD_IN else 0

    def cut(text: str) -> str:
        end = start + _EXCERPT
        return ("..." if start else "") + text[start:end] + ("..." if len(text) > end else "")

    return cut(a), cut(b)


# The rows that newly copy at length. Copying is rare, so a test of means can miss them all.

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


# A rise in these makes a broken run look safe, so each is tested too, as a share of the rows.
SHARES = tuple(Metric(name, f"Share of {name} rows", 0, 1, "lower") for name in LOSSES)


@dataclass(frozen=True)
class Side:
    run: str
    group: str
    # How many of the compared rows are failed, empty, truncated and invalid.
    counts: dict[str, int]
    # How many are failed, empty or invalid; a row can be two of these.
    lost: int
    # In a suite with tasks: those where too many rows have no score for the rest to earn credit,
    # and what is wrong with those that have lost most of their rows.
    lossy_tasks: list[str] = field(default_factory=list)
    task_failures: list[str] = field(default_factory=list)
    # How its run exceeds its error budget, or else the run's own gates that fail in this group.
    overspent: str | None = None
    failed_gates: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class GroupComparison:
    a: Side
    b: Side
    rows: int
    changes: list[Change]
    # Those of `SHARES` that either side has any of.
    shares: list[Change]
    # The longest first.
    new_copies: list[NewCopy]

    @property
    def label(self) -> str:
        return self.b.group if self.a.group == self.b.group else f"{self.a.group} to {self.b.group}"


@dataclass(frozen=True)
class Comparison:
    groups: list[GroupComparison]
    changed_rows: list[ChangedRow]
    notes: list[str]
    # The groups of A that B's run does not have.
    missing_groups: list[str]
    text_changes: list[TextChange] = field(default_factory=list)
    # How many comparisons share the chance of a false alarm, as those of two audits do.
    among: int = 1

    def regressions(self) -> list[str]:
        """Every reason not to trust that B is as good as A."""
        tests = self.among * sum(len(group.changes) for group in self.groups)
        doubts = [f"{g.label}: {reason}" for g in self.groups for reason in _harms(g)]
        doubts += [f"{g.label}: {reason}" for g in self.groups for reason in _doubts(g, tests)]
        a, b = self.groups[0].a, self.groups[0].b
        doubts += [
            f"In {n}, {side.overspent}" for n, side in (("A", a), ("B", b)) if side.overspent
        ]
        return doubts + [
            f"{group}: B has no such group. To compare only some, name them as RUN:GROUP."
            for group in self.missing_groups
        ]

    @property
    def is_worse(self) -> bool:
        return any(any(_harms(group)) for group in self.groups)

    @property
    def gains(self) -> list[str]:
        changes = (change for group in self.groups for change in group.changes)
        return list(dict.fromkeys(c.metric.name for c in changes if c.verdict == "better"))

    @property
    def verdict(self) -> str:
        return verdict_of(self.is_worse, self.regressions(), self.gains)

    def enforce(self) -> None:
        fail_on(self.regressions())


def verdict_of(is_worse: bool, regressions: Sequence[str], gains: Sequence[str]) -> str:
    if is_worse:
        return "B is worse than A."
    if regressions:
        return "B is not shown to be as good as A."
    return "No regression was found" + (
        f", and B is better in {', '.join(gains)}." if gains else "."
    )


def fail_on(regressions: Sequence[str]) -> None:
    if regressions:
        raise GateError("\n  ".join(["--fail-on-regression failed:", *regressions]))


def corrected(among: int, groups: list[list[Change]]) -> list[list[Change]]:
    """One correction over all the groups' tests."""
    changes = [change for group in groups for change in group]
    p_values = (min(1.0, among * p) for p in holm(change.p_value for change in changes))
    judged = map(_judge, changes, p_values)
    return [list(islice(judged, len(group))) for group in groups]


def _judge(change: Change, corrected_p: float) -> Change:
    if corrected_p >= LEVEL:
        return replace(change, corrected_p=corrected_p)
    return replace(change, corrected_p=corrected_p, verdict=_direction(change))


def _direction(change: Change) -> Literal["better", "worse"]:
    fell = (change.difference or 0) < 0
    return "better" if fell == (change.metric.better == "lower") else "worse"


def _lost_too_many(group: GroupComparison) -> bool:
    return group.b.counts["failed"] + group.b.counts["empty"] > MOST_LOST * group.rows


def without_credit_for_losses(group: GroupComparison) -> GroupComparison:
    def judged(change: Change) -> Change:
        is_lossy = _lost_too_many(group) or change.metric.task in group.b.lossy_tasks
        is_lossy |= group.b.overspent is not None
        return replace(change, verdict=None) if is_lossy and change.verdict == "better" else change

    return replace(group, changes=list(map(judged, group.changes)))


def cautions(group: GroupComparison) -> Iterator[str]:
    """What the gate lets pass, but a reader should see."""
    if _lost_too_many(group):
        yield f"Over {MOST_LOST:.0%} of B's rows failed or are empty; no metric is called better."
    for task in group.b.lossy_tasks:
        yield f"Over {MOST_LOST:.0%} of B's rows in {task} have no score; it is not called better."
    # In a task, silence gets the lowest score.
    has_tasks = any(change.metric.task for change in group.changes)
    if group.b.counts["empty"] > group.a.counts["empty"] and not has_tasks:
        yield "B has more empty outputs than A. A row is dropped where B's silence would win."
    yield from (f"In A: {failure}" for failure in group.a.failed_gates)
    unproven = [c for c in group.changes if c.p_value < LEVEL and not c.verdict]
    if names := [change.metric.name for change in unproven if _direction(change) == "worse"]:
        yield (
            f"B looks worse in {', '.join(names)}, but not after the correction. "
            "More documents would tell."
        )


def _harms(group: GroupComparison) -> Iterator[str]:
    if copies := group.new_copies:
        longest = copies[0]
        before = "gave no result" if longest.words_a is None else f"had {longest.words_a:,}"
        yield (
            f"B newly copies at length in {format_count(len(copies), 'row')} of {group.rows:,}. "
            f"The longest is id {longest.id}: {longest.words_b:,} words ({longest.measure}), "
            f"where A {before}."
        )
    for change in (*group.changes, *group.shares):
        if change.verdict == "worse":
            name = change.metric.name
            what = f"the share of {name} rows" if change.metric in SHARES else name
            yield (
                f"{what} is worse in B ({change.mean_a:.4g} to {change.mean_b:.4g}, "
                f"corrected p = {change.corrected_p:.2g})."
            )


def _doubts(group: GroupComparison, tests: int) -> Iterator[str]:
    yield from (f"in B: {failure}" for failure in group.b.failed_gates)
    yield from (f"in B, {failure}." for failure in group.b.task_failures)
    documents = min(change.documents for change in group.changes)
    needed = documents_needed(tests)
    untested = [change.metric.name for change in group.changes if not change.documents]
    if len(untested) == len(group.changes):
        yield "nothing could be compared, as no row is valid on both sides."
    elif untested:
        yield (
            f"{', '.join(untested)} could not be compared, as too few rows count on both sides. "
            "Use more data, or name the other metrics with --metric."
        )
    elif is_broken(group.b.lost, group.rows):
        yield f"{group.b.lost:,} of {group.rows:,} outputs of B failed, are empty or are invalid."
    elif documents < needed:
        yield (
            f"too few documents to detect any regression: {documents}, where {needed} are needed. "
            "Use more data, or test fewer metrics with --metric."
        )
