"""Two runs, or two groups, compared row by row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal

import pandas as pd

from evalray.errors import GateError, InputError, did_you_mean
from evalray.metrics.statistics import LEVEL, documents_needed, holm
from evalray.report.changes import ChangedRow, most_changed
from evalray.report.difference import Change as Change
from evalray.report.difference import change_in, is_mean
from evalray.report.pairing import (
    Alignment,
    Contender,
    Selection,
    align,
    comparable_metrics,
    select,
    settings_notes,
)
from evalray.report.run import Run
from evalray.suites.analysis import COUNTS, Metric, TextChange
from evalray.suites.presentation import (
    LOSSES,
    MOST_LOST,
    count_lost,
    count_unscored,
    is_broken,
    task_failure,
)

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


@dataclass(frozen=True)
class GroupComparison:
    a: Side
    b: Side
    rows: int
    changes: list[Change]
    # Those of `SHARES` that either side has any of.
    shares: list[Change]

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
        doubts = [f"{g.label}: {reason}" for g in self.groups for reason in _doubts(g, tests)]
        return doubts + [
            f"{group}: B has no such group. To compare only some, name them as RUN:GROUP."
            for group in self.missing_groups
        ]

    def enforce(self) -> None:
        if reasons := self.regressions():
            raise GateError("\n  ".join(["--fail-on-regression failed:", *reasons]))


def compare_runs(
    a: Selection,
    b: Selection,
    *,
    metrics: Sequence[str] = (),
    common_rows: bool = False,
    among: int = 1,
) -> Comparison:
    """Each of `a` and `b` is a `Run`, a run's folder, or "RUN:GROUP"."""
    left, right = select([a, b])
    chosen, notes = _choose_metrics(left[0].run, right[0].run, metrics)
    notes += settings_notes([left[0].run, right[0].run])
    notes += dict.fromkeys(filter(None, (side[0].run.analysis.caveat for side in (left, right))))
    pairs = _match_groups(left, right)
    if unpaired := [c.label for c in (*left, *right) if not any(c in pair for pair in pairs)]:
        notes.append(f"Left out, as the other run has no such group: {'; '.join(unpaired)}.")
    covered = {*(a.group for a, _ in pairs), *right[0].run.analysis.groups}
    missing = [contender.group for contender in left if contender.group not in covered]
    if pairs[0][0].group != pairs[0][1].group:
        scaled = [metric.name for metric in chosen if metric.own_scale]
        notes += [f"Left out {name}, as each group has a scale of its own." for name in scaled]
        chosen = [metric for metric in chosen if not metric.own_scale]
    tested = {pair: [m for m in chosen if all(one.has(m) for one in pair)] for pair in pairs}
    if not (pairs := [pair for pair in pairs if tested[pair]]):
        raise InputError(" ".join(["The groups have no metric in common.", *notes]))
    alignments = {pair: align(pair, common_rows) for pair in pairs}
    if common_rows:
        notes += dict.fromkeys(aligned.note for aligned in alignments.values())
    analysis = left[0].run.analysis
    changes = _corrected(
        among, [[change_in(m, p, one) for m in tested[p]] for p, one in alignments.items()]
    )
    # A family of their own, so that many metrics cannot hide a run that broke.
    shares = _corrected(
        among,
        [
            [change_in(m, pair, one) for m in SHARES if any(f[m.name].any() for f in one.frames)]
            for pair, one in alignments.items()
        ],
    )
    groups = [
        GroupComparison(_side(pair, aligned, 0), _side(pair, aligned, 1), aligned.rows, own, share)
        for (pair, aligned), own, share in zip(alignments.items(), changes, shares, strict=True)
    ]
    groups = list(map(_without_credit_for_losses, groups))
    notes += [f"{group.label}: {caution}" for group in groups for caution in _cautions(group)]
    texts = analysis.text_changes(right[0].run.analysis, alignments[pairs[0]].frames[0].index)
    return Comparison(groups, _changed_rows(alignments, chosen), notes, missing, texts, among)


def _changed_rows(
    alignments: Mapping[tuple[Contender, Contender], Alignment], chosen: Sequence[Metric]
) -> list[ChangedRow]:
    """By the most telling metric that has a value for each row."""
    by_name = {metric.name: metric for metric in chosen}
    headline = next(iter(alignments))[0].run.analysis.headline
    for metric in (by_name[name] for name in (*headline, *by_name) if name in by_name):
        pairs = [pair for pair in alignments if all(one.has(metric) for one in pair)]
        if pairs and is_mean(metric, pairs[0][0]):
            return most_changed(pairs, [alignments[pair] for pair in pairs], metric)
    return []


def _choose_metrics(a: Run, b: Run, names: Sequence[str]) -> tuple[list[Metric], list[str]]:
    comparable, notes = comparable_metrics([a, b])
    by_name = {metric.name: metric for metric in comparable}
    if not by_name:
        raise InputError(" ".join(["The runs have no metric in common.", *notes]))
    for name in names:
        if name not in by_name:
            why = "".join(f" {note}" for note in notes if name in note)
            raise InputError(
                f"--metric {name} cannot be compared.{why or did_you_mean(name, by_name)} "
                f"Choose from {', '.join(by_name)}."
            )
    if names:
        return [by_name[name] for name in dict.fromkeys(names)], []
    timed = [m.name for m in comparable if m.compared == "within_a_run" and a is not b]
    if not (steady := [metric for metric in comparable if metric.name not in timed]):
        return comparable, notes
    reason = "Left out {0}, which moves with the machine and its load. --metric {0} compares it."
    return steady, [*notes, *map(reason.format, timed)]


def _match_groups(
    left: Sequence[Contender], right: Sequence[Contender]
) -> list[tuple[Contender, Contender]]:
    if len(left) == len(right) == 1:
        return [(left[0], right[0])]
    if pairs := [(a, b) for a in left for b in right if a.group == b.group]:
        return pairs
    has = ("; ".join(contender.group for contender in side) for side in (left, right))
    raise InputError(
        f"The runs have no group in common ({' against '.join(has)}). "
        f"Name one of each, as in: evalray compare '{left[0].label}' '{right[0].label}'"
    )


def _corrected(among: int, groups: list[list[Change]]) -> list[list[Change]]:
    """One correction over all the groups' tests."""
    changes = [change for group in groups for change in group]
    corrected = (min(1.0, among * p) for p in holm(change.p_value for change in changes))
    judged = map(_judge, changes, corrected)
    return [list(islice(judged, len(group))) for group in groups]


def _judge(change: Change, corrected_p: float) -> Change:
    if corrected_p >= LEVEL:
        return replace(change, corrected_p=corrected_p)
    return replace(change, corrected_p=corrected_p, verdict=_direction(change))


def _direction(change: Change) -> Literal["better", "worse"]:
    fell = (change.difference or 0) < 0
    return "better" if fell == (change.metric.better == "lower") else "worse"


def _side(pair: Sequence[Contender], aligned: Alignment, place: int) -> Side:
    frame = aligned.frames[place]
    tasks: dict[str, pd.DataFrame] = dict(list(frame.groupby("task"))) if "task" in frame else {}
    return Side(
        str(pair[place].run.path),
        pair[place].group,
        {name: int(frame[name].sum()) for name in COUNTS},
        count_lost(frame),
        [task for task, own in tasks.items() if count_unscored(own) > MOST_LOST * len(own)],
        list(filter(None, (task_failure(frame, task) for task in tasks))),
    )


def _lost_too_many(group: GroupComparison) -> bool:
    return group.b.counts["failed"] + group.b.counts["empty"] > MOST_LOST * group.rows


def _without_credit_for_losses(group: GroupComparison) -> GroupComparison:
    def judged(change: Change) -> Change:
        is_lossy = _lost_too_many(group) or change.metric.task in group.b.lossy_tasks
        return replace(change, verdict=None) if is_lossy and change.verdict == "better" else change

    return replace(group, changes=list(map(judged, group.changes)))


def _cautions(group: GroupComparison) -> Iterator[str]:
    """What the gate lets pass, but a reader should see."""
    if _lost_too_many(group):
        yield f"Over {MOST_LOST:.0%} of B's rows failed or are empty; no metric is called better."
    for task in group.b.lossy_tasks:
        yield f"Over {MOST_LOST:.0%} of B's rows in {task} have no score; it is not called better."
    # In a task, silence gets the lowest score.
    has_tasks = any(change.metric.task for change in group.changes)
    if group.b.counts["empty"] > group.a.counts["empty"] and not has_tasks:
        yield "B has more empty outputs than A, and silence tends to score well."
    unproven = [c for c in group.changes if c.p_value < LEVEL and not c.verdict]
    if names := [change.metric.name for change in unproven if _direction(change) == "worse"]:
        yield (
            f"B looks worse in {', '.join(names)}, but not after the correction. "
            "More documents would tell."
        )


def _doubts(group: GroupComparison, tests: int) -> Iterator[str]:
    for change in (*group.changes, *group.shares):
        if change.verdict == "worse":
            name = change.metric.name
            what = f"the share of {name} rows" if change.metric in SHARES else name
            yield (
                f"{what} is worse in B ({change.mean_a:.4g} to {change.mean_b:.4g}, "
                f"corrected p = {change.corrected_p:.2g})."
            )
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
