"""What a comparison found: which changes count, and every reason to doubt that B is as good."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from evalray._util.junit import Case, record, recording, write_to
from evalray._util.terminal import format_count
from evalray.errors import GateError
from evalray.metrics.statistics import LEVEL, documents_needed, holm
from evalray.report.difference import Change, ChangedRow
from evalray.report.run import Run
from evalray.suites.analysis import Metric, NewCopy, TextChange, describe_figure
from evalray.suites.formatting import format_number, format_p
from evalray.suites.presentation import (
    LOSSES,
    MOST_LOST,
    is_broken,
)

# A rise in these makes a broken run look safe, so each is tested too, as a share of the rows.
SHARES = tuple(
    replace(describe_figure(name, ()), label=f"Share of {name} rows", maximum=1) for name in LOSSES
)

# A leading figure that is worse by this share of A's is said first, even if it may be chance.
_NOTABLE = 0.25

# What can be said of one metric, and what that means.
Result = Literal["worse", "better", "same", "too few", "unsure", "no credit", "untested"]
RESULTS: dict[Result, str] = {
    "worse": "B is worse, by more than chance explains",
    "better": "B is better, by more than chance explains",
    "same": "A and B have the same figure",
    "too few": "too few rows to be sure",
    "unsure": "the difference could be chance",
    "no credit": "B lost or ruined too many outputs to be called better",
    "untested": "too few rows count on both sides to compare them",
}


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
    # Too many of its outputs are garbled, stuck in a loop or nearly empty.
    is_ruined: bool = False
    # The share of requests that it declined.
    refused: float = 0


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

    @property
    def earns_credit(self) -> bool:
        """What is not written, or is rubbish, copies nothing."""
        return not (_lost_too_many(self) or self.b.overspent or self.b.is_ruined)

    @property
    def is_against_rubbish(self) -> bool:
        return self.a.is_ruined and not self.b.is_ruined

    @property
    def title(self) -> str:
        """In quotes, as a group may be called 'none' or 'all'."""
        if self.a.group == self.b.group:
            return f"Group '{self.b.group}'"
        return f"Group '{self.a.group}' against '{self.b.group}'"


class Verdicts(ABC):
    """What a comparison of two runs, or of two audits, concludes."""

    @abstractmethod
    def harms(self) -> list[str]:
        """List every way in which B is shown to be worse."""

    @abstractmethod
    def doubts(self) -> list[str]:
        """List the other reasons not to trust that B is as good as A."""

    @abstractmethod
    def changes(self, way: Literal["worse", "better"]) -> list[str]:
        """Say briefly what is shown to have changed in this way."""

    @abstractmethod
    def worries(self) -> list[str]:
        """Say which leading figures are much worse in B, though that could be chance."""

    @property
    @abstractmethod
    def gains(self) -> list[str]:
        """What B is shown to be better in."""

    @property
    @abstractmethod
    def is_against_rubbish(self) -> bool:
        """Whether B is worse only where A ruins the text and B does not."""

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    def regressions(self) -> list[str]:
        """List every reason not to trust that B is as good as A."""
        return [*self.harms(), *self.doubts()]

    @property
    def is_worse(self) -> bool:
        """Whether B is shown to be worse in anything."""
        return bool(self.harms())

    @property
    def verdict(self) -> str:
        """The conclusion in one sentence."""
        if self.is_worse and self.is_against_rubbish:
            return "B does worse than A in some measures, but A ruins the text."
        if self.is_worse:
            return "B is worse than A."
        if self.doubts():
            return "B is not shown to be as good as A."
        if self.worries():
            return "No regression is proven, but B may be worse."
        return f"No regression was found{', and B is better in some ways' if self.gains else ''}."

    @property
    def advice(self) -> str:
        """What to do with the verdict."""
        if self.is_worse and self.is_against_rubbish:
            return "Rubbish copies nothing, so A is no standard. Compare B with a sound run."
        if self.is_worse:
            return "Look at what got worse, and keep A unless you can accept it."
        if self.doubts():
            return "Settle each reason above and compare again. Until then, B is not cleared."
        if self.worries():
            return "Compare the two on more documents before you clear B."
        return (
            "Nothing in these measures is shown to be worse in B, so they do not stand in its way. "
            "Where a result is uncertain, its interval shows how large a change could be hidden."
        )

    def as_json(self) -> dict[str, Any]:
        return {**self._fields(), "regressions": self.regressions(), "verdict": self.verdict}

    @property
    def case(self) -> Case:
        """The regression gate, for `--junit`."""
        reasons = self.regressions()
        said = "\n".join([self.verdict, *(reasons or self.worries() or self.changes("better"))])
        return Case("compare", "Fail on a regression", "failure" if reasons else "passed", said)

    def enforce(self, junit: str | Path | None = None) -> None:
        """Raise GateError if there are `regressions`, as `--fail-on-regression` does.

        Args:
            junit: Also write the gate's result to this file, as JUnit XML.
        """
        with recording():
            write_to(junit)
            record([self.case])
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
    # A's and B's, from which a page reads its texts.
    runs: Sequence[Run] = field(default=(), repr=False, compare=False)

    def harms(self) -> list[str]:
        return [self.about(group, harm) for group in self.groups for harm in _harms(group)]

    def doubts(self) -> list[str]:
        found = [self.about(g, doubt) for g in self.groups for doubt in _doubts(g, self._needed)]
        a, b = self.groups[0].a, self.groups[0].b
        found += [f"In {n}, {side.overspent}" for n, side in (("A", a), ("B", b)) if side.overspent]
        if missing := " or ".join(f"'{group}'" for group in self.missing_groups):
            found += [f"B has no group {missing}. To compare only some, name them as RUN:GROUP."]
        return found

    def changes(self, way: Literal["worse", "better"]) -> list[str]:
        """For each group, the most telling metric of each task, and any new long copies."""
        said = []
        for group in self.groups:
            by_task: dict[str | None, list[Change]] = {}
            for change in self.in_order(group):
                if change.verdict == way:
                    key = change.metric.name if change.metric in SHARES else change.metric.task
                    by_task.setdefault(key, []).append(change)
            own = []
            for lead, *others in by_task.values():
                more = f" B is also {way} in {format_count(len(others), 'other measure')}."
                own.append(f"{lead.metric.label} went {_course(lead)}.{more * bool(others)}")
            if way == "worse":
                own += _copying(group)
            elif own and group.b.refused > MOST_LOST:
                own.append(f"B refused {group.b.refused:.0%} of requests, which copies nothing.")
            said += [self.about(group, sentence) for sentence in own]
        return said

    def worries(self) -> list[str]:
        said = []
        for group in self.groups:
            leads: dict[str | None, Change] = {}
            for change in self.in_order(group):
                leads.setdefault(change.metric.task, change)
            said += [
                self.about(group, f"{lead.metric.label} went {_course(lead)}. It could be chance.")
                for lead in leads.values()
                if not lead.verdict
                and _direction(lead) == "worse"
                and abs(lead.difference or 0) > _NOTABLE * abs(lead.mean_a or 0)
            ]
        return said

    @property
    def gains(self) -> list[str]:
        changes = (change for group in self.groups for change in group.changes)
        return list(dict.fromkeys(c.metric.name for c in changes if c.verdict == "better"))

    @property
    def is_against_rubbish(self) -> bool:
        return all(group.is_against_rubbish for group in self.groups if any(_harms(group)))

    def about(self, group: GroupComparison, sentence: str) -> str:
        """A sentence names its group where there are several."""
        return f"{group.title}: {sentence}" if len(self.groups) > 1 else sentence

    def in_order(self, group: GroupComparison) -> list[Change]:
        """The group's changes, the most telling first, and then its shares of lost rows."""
        headline = self.runs[0].analysis.headline if self.runs else ()
        places = {name: place for place, name in enumerate(headline)}
        ordered = sorted(group.changes, key=lambda one: places.get(one.metric.name, len(places)))
        return [*ordered, *group.shares]

    def by_metric(self) -> dict[Metric, dict[str, Change]]:
        """Each metric's change in each group, by the group's label."""
        found: dict[Metric, dict[str, Change]] = {}
        for group in self.groups:
            for change in self.in_order(group):
                found.setdefault(change.metric, {})[group.label] = change
        return found

    def result(self, change: Change) -> Result:
        if change.verdict:
            return change.verdict
        if change.difference is None:
            return "untested"
        if change.corrected_p < LEVEL:
            return "no credit"
        if change.difference == 0:
            return "same"
        return "too few" if change.documents < self._needed or change.p_value < LEVEL else "unsure"

    @property
    def _needed(self) -> int:
        return documents_needed(self.among * sum(len(group.changes) for group in self.groups))

    def _fields(self) -> dict[str, Any]:
        fields = asdict(replace(self, runs=()))
        del fields["runs"]
        return fields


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
        is_lossy = not group.earns_credit or change.metric.task in group.b.lossy_tasks
        return replace(change, verdict=None) if is_lossy and change.verdict == "better" else change

    return replace(group, changes=list(map(judged, group.changes)))


def cautions(group: GroupComparison) -> Iterator[str]:
    """What the gate lets pass, but a reader should see."""
    if _lost_too_many(group):
        yield f"Over {MOST_LOST:.0%} of B's rows failed or are empty; no metric is called better."
    if group.b.is_ruined and group.a.is_ruined:
        yield "Both A and B ruin the text, so no metric is called better."
    if group.is_against_rubbish:
        yield "A ruins the text: too many of its outputs are garbled, looping or nearly empty."
    for task in group.b.lossy_tasks:
        yield f"Over {MOST_LOST:.0%} of B's rows in {task} have no score; it is not called better."
    # In a task, silence gets the lowest score.
    has_tasks = any(change.metric.task for change in group.changes)
    if group.b.counts["empty"] > group.a.counts["empty"] and not has_tasks:
        yield "B has more empty outputs than A. A row is left out where B's silence would win."
    yield from (f"In A: {failure}" for failure in group.a.failed_gates)
    unproven = [c for c in group.changes if c.p_value < LEVEL and not c.verdict]
    if names := [_named(change.metric) for change in unproven if _direction(change) == "worse"]:
        yield f"B looks worse in these, but there are too few rows to be sure: {'; '.join(names)}."


def counted(group: GroupComparison) -> str:
    """How many rows were compared, and why any were not."""
    fewest = min(group.changes, key=lambda change: change.pairs)
    documents = format_count(fewest.documents, "document")
    said = f"{fewest.pairs:,} of {format_count(group.rows, 'row')} compared, from {documents}."
    if fewest.metric.task or len({change.pairs for change in group.changes}) > 1:
        each = ", ".join(f"{change.pairs:,} for {change.metric.name}" for change in group.changes)
        said = f"Rows compared: {each}."
    if fewest.pairs == group.rows or not (group.a.lost or group.b.lost):
        return said
    a, b = (
        f"{side.counts['failed']:,} failed and {side.counts['invalid']:,} invalid"
        for side in (group.a, group.b)
    )
    silent = " So are B's empty outputs, where they would win." if group.b.counts["empty"] else ""
    return f"{said} Left out are {a} in A, and {b} in B.{silent}"


def _named(metric: Metric) -> str:
    is_enough = metric in SHARES or metric.label == metric.name
    return metric.label if is_enough else f"{metric.label} [{metric.name}]"


def _course(change: Change) -> str:
    a, b = (format_number(mean, change.metric) for mean in (change.mean_a, change.mean_b))
    # A length that is called the longest must not be taken for the longest of all rows.
    is_length = change.is_mean and change.metric.maximum is None
    return f"from {a} in A to {b} in B{', on average' * is_length}"


def _copying(group: GroupComparison) -> Iterator[str]:
    if copies := group.new_copies:
        longest, rows = copies[0], len({copy.id for copy in copies})
        # Some measures count only long blocks, so a zero is not no word at all.
        before = f"copied {longest.words_a:,}" if longest.words_a else "had no such copy"
        before = "gave no result" if longest.words_a is None else before
        yield (
            f"B newly copies at length in {format_count(rows, 'row')} of {group.rows:,}. "
            f"At worst it copies {format_count(longest.words_b, 'word')}, in row '{longest.id}', "
            f"where A {before}."
        )


def _harms(group: GroupComparison) -> Iterator[str]:
    yield from _copying(group)
    for change in (*group.changes, *group.shares):
        if change.verdict == "worse":
            yield (
                f"{_named(change.metric)} is worse: it went {_course(change)} "
                f"(p {'= ' * (change.corrected_p >= 0.001)}{format_p(change.corrected_p)})."
            )


def _doubts(group: GroupComparison, needed: int) -> Iterator[str]:
    yield from (f"In B: {failure}" for failure in group.b.failed_gates)
    yield from (f"In B, {failure}." for failure in group.b.task_failures)
    if group.b.is_ruined and not group.a.is_ruined:
        yield "B ruins the text: too many of its outputs are garbled, looping or nearly empty."
    documents = min(change.documents for change in group.changes)
    untested = [_named(change.metric) for change in group.changes if not change.documents]
    if len(untested) == len(group.changes):
        yield "Nothing could be compared, as no row is valid on both sides."
    elif untested:
        yield (
            f"{', '.join(untested)} could not be compared, as too few rows count on both sides. "
            "Use more data, or name the other metrics with --metric."
        )
    elif is_broken(group.b.lost, group.rows):
        yield f"{group.b.lost:,} of {group.rows:,} outputs of B failed, are empty or are invalid."
    elif documents < needed:
        yield (
            f"There are too few rows to be sure: they come from "
            f"{format_count(documents, 'document')}, and it takes {needed} to show any change. "
            "Use more data, or test fewer metrics with --metric."
        )
