"""What a comparison found: which changes count, and every reason to doubt that B is as good."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal

from evalray._util.terminal import format_count
from evalray.errors import GateError
from evalray.metrics.statistics import LEVEL, documents_needed, holm
from evalray.report.difference import Change, ChangedRow
from evalray.suites.analysis import Metric, NewCopy, TextChange
from evalray.suites.presentation import (
    LOSSES,
    MOST_LOST,
    is_broken,
)

# A rise in these makes a broken run look safe, so each is tested too, as a share of the rows.
SHARES = tuple(Metric(name, f"Share of {name} rows", 0, 1, "lower") for name in LOSSES)


@dataclass(frozen=True)
class Side:
    """What one side of a comparison lost or failed, apart from its metrics."""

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
    """One group of A against one of B. `changes` has an entry for each metric."""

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


class Verdicts(ABC):
    """What a comparison of two runs, or of two audits, concludes."""

    @abstractmethod
    def regressions(self) -> list[str]:
        """List every reason not to trust that B is as good as A."""

    @property
    @abstractmethod
    def is_worse(self) -> bool:
        """Whether B is shown to be worse in anything."""

    @property
    @abstractmethod
    def gains(self) -> list[str]:
        """What B is shown to be better in."""

    @property
    def verdict(self) -> str:
        """The conclusion in one sentence."""
        if self.is_worse:
            return "B is worse than A."
        if self.regressions():
            return "B is not shown to be as good as A."
        gains = f", and B is better in {', '.join(self.gains)}" if self.gains else ""
        return f"No regression was found{gains}."

    def enforce(self) -> None:
        """Raise GateError if there are `regressions`, as `--fail-on-regression` does."""
        if regressions := self.regressions():
            raise GateError("\n  ".join(["--fail-on-regression failed:", *regressions]))


@dataclass(frozen=True)
class Comparison(Verdicts):
    """Two runs compared. `groups` has an entry for each pair of their groups."""

    groups: list[GroupComparison]
    changed_rows: list[ChangedRow]
    notes: list[str]
    # The groups of A that B's run does not have.
    missing_groups: list[str]
    text_changes: list[TextChange] = field(default_factory=list)
    # How many comparisons share the chance of a false alarm, as those of two audits do.
    among: int = 1

    def regressions(self) -> list[str]:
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


def corrected(among: int, groups: list[list[Change]]) -> list[list[Change]]:
    """Correct all the groups' p-values together (Holm), and give each change its verdict."""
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
