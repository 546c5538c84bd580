"""Gates: conditions on a run's numbers that fail a CI job. A broken run passes none."""

import logging
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from evalray.data.filesystem import AnyPath
from evalray.errors import GateError, InputError, did_you_mean
from evalray.report.entries import RunEntry, ruined_line
from evalray.suites.analysis import COUNTS, Analysis, Metric
from evalray.suites.presentation import LOSSES, is_broken, listed, plain, task_failure

logger = logging.getLogger(__name__)

# A gate that passed in more groups than this does not list their values.
_MOST_LISTED = 8
_OPERATORS: dict[str, Callable[[float, float], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
# How a value stands to the gate's number, where it passed and where it failed.
_STANDINGS = {
    ">=": ("below the limit of {}", "at or above the limit of {}"),
    "<=": ("above the limit of {}", "at or below the limit of {}"),
    "==": ("and so not {}, which would fail", "and the gate forbids exactly {}"),
    "!=": ("and the gate requires exactly {}", "but the gate requires exactly {}"),
    ">": ("within the limit of {}", "above the limit of {}"),
    "<": ("which meets the minimum of {}", "below the minimum of {}"),
}
# A group may hold any character, so the last slash ends it.
_GATE = re.compile(
    r"(?:(?P<group>.+)/)?\s*(?P<name>[^\W\d][\w.@-]*)\s*"
    rf"(?P<operator>{'|'.join(_OPERATORS)})\s*(?P<threshold>[^\s<>=/]+)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Gate:
    """Fails when `name operator threshold` is true in `group`, or in any group if that is None."""

    text: str
    group: str | None
    name: str
    operator: str
    threshold: float

    def fails_at(self, value: float) -> bool:
        return _OPERATORS[self.operator](value, self.threshold)

    @property
    def judges_results(self) -> bool:
        """A gate on a count of rows shows that a run worked, and nothing about the model."""
        return self.name not in COUNTS


@dataclass(frozen=True)
class GateResult:
    gate: Gate
    path: AnyPath
    passed: bool
    # In whole sentences, what was found against what limit: in the groups that failed, or in all.
    reason: str

    def sentence(self, where: object = None) -> str:
        """The gate, its result and the reason."""
        result = ("passed" if self.passed else "failed") + (f" in {where}" if where else "")
        return f"The gate '{self.gate.text}' {result}. {self.reason}"

    def failure(self, where: object = None) -> str:
        return replace(self, passed=False).sentence(where)


class GatedRun(Protocol):
    """What gates read of a `Run`."""

    path: AnyPath
    analysis: Analysis
    finished: bool

    @property
    def entry(self) -> RunEntry: ...

    @property
    def overspent(self) -> str | None: ...

    @property
    def gates(self) -> list[GateResult]: ...


def parse_gates(texts: Iterable[str]) -> list[Gate]:
    return [_parse(text.strip()) for text in texts]


def warn_of_unknown(
    gates: Iterable[Gate],
    analysis_class: type[Analysis],
    groups: Sequence[str],
    metrics: Iterable[str] | None = None,
) -> None:
    """Warn of a misspelt gate before the run, which would otherwise end in its failure.

    `metrics` are the run's own names, where the class cannot know them.
    """
    names = gate_names(analysis_class.metrics) if metrics is None else [*COUNTS, *metrics]
    groups = analysis_class.summary_groups(groups)
    for gate in gates:
        if gate.name not in names:
            logger.warning("The gate '%s' will fail. %s", gate.text, _no_metric(gate, names))
        if gate.group is not None and gate.group not in groups:
            logger.warning("The gate '%s' will fail. %s", gate.text, _no_group(gate.group, groups))


def check_gates(gates: Iterable[Gate], runs: Sequence[GatedRun]) -> list[GateResult]:
    """Check each gate in the runs that have its metric and its group, or else in all."""
    return [
        GateResult(gate, run.path, *_check(gate, run))
        for gate in gates
        for run in _gated(gate, runs)
    ]


def is_gated(results: Iterable[GateResult]) -> bool:
    return any(result.gate.judges_results for result in results)


def check_all(more: Iterable[Gate], runs: Sequence[GatedRun]) -> list[GateResult]:
    """The gates that each run was made with, and then `more`."""
    own = [result for run in runs for result in run.gates]
    return list(dict.fromkeys([*own, *check_gates(more, runs)]))


def enforce(more: Iterable[Gate], runs: Sequence[GatedRun]) -> None:
    """Raise GateError unless each run keeps its error budget, and passes its gates and `more`."""
    failed = [result for result in check_all(more, runs) if not result.passed]
    failures = [one.failure(one.path if len(runs) > 1 else None) for one in failed]
    unnamed = [run for run in runs if all(one.path != run.path for one in failed)]
    failures += [f"In {run.path}, {run.overspent}" for run in unnamed if run.overspent]
    if failures:
        raise GateError("\n".join(failures))


def failures_in(run: GatedRun, group: str) -> list[str]:
    """The run's own gates that fail in this group, or fail for want of what they name."""
    found = []
    for result in run.gates:
        gate = result.gate
        if result.passed or (gate.group != group and gate.group in run.analysis.groups):
            continue
        having = _having(run, gate.name)
        if group in having:
            found += check_gates([replace(gate, group=gate.group or group)], [run])
        elif not having:
            found.append(result)
    return [result.failure() for result in found if not result.passed]


def applies(gate: Gate, run: GatedRun) -> bool:
    """Whether the run has the gate's group, and is of a suite with its metric."""
    is_declared = gate.name in gate_names(run.analysis.metrics)
    having = _having(run, gate.name) or (run.analysis.groups if is_declared else [])
    return gate.group in having if gate.group else bool(having)


def _having(run: GatedRun, name: str) -> list[str]:
    """The groups that have this count or metric."""
    found = run.analysis.estimates
    return [group for group in run.analysis.groups if (group, name) in found or name in COUNTS]


def _parse(text: str) -> Gate:
    match = _GATE.fullmatch(text)
    if not match:
        raise InputError(
            f"--fail-if '{text}' is not a gate. Write [GROUP/]NAME, one of "
            f"{' '.join(_OPERATORS)}, and a number, all in quotes: --fail-if 'lcs_word > 20'."
        )
    try:
        threshold = float(match["threshold"])
    except ValueError:
        threshold = math.nan
    if not math.isfinite(threshold):
        raise InputError(
            f"--fail-if '{text}': '{match['threshold']}' is not a finite number. "
            "Give one such as 20 or 0.5."
        )
    group = match["group"] and match["group"].strip()
    return Gate(text, group, match["name"], match["operator"], threshold)


def _gated(gate: Gate, runs: Sequence[GatedRun]) -> Sequence[GatedRun]:
    runs = [run for run in runs if gate.name in gate_names(run.analysis.metrics)] or runs
    return [run for run in runs if gate.group in run.analysis.groups] or runs


def _check(gate: Gate, run: GatedRun) -> tuple[bool, str]:
    if not run.finished:
        return False, "The run is unfinished."
    if run.overspent:
        return False, run.overspent
    groups = run.analysis.groups
    if gate.group is not None and gate.group not in groups:
        return False, _no_group(gate.group, groups)
    names = [*COUNTS, *dict.fromkeys(name for _, name in run.analysis.estimates)]
    if gate.name not in names:
        return False, " ".join(filter(None, [_no_metric(gate, names), run.analysis.caveat]))
    groups = _having(run, gate.name)
    if gate.group not in (None, *groups):
        return False, f"The group '{gate.group}' has no metric '{gate.name}'; '{groups[0]}' has."
    found = {group: _value(gate, run, group) for group in groups if gate.group in (None, group)}
    doubts = [doubt for doubt in found.values() if isinstance(doubt, str)]
    values = {group: value for group, value in found.items() if not isinstance(value, str)}
    failing = {group: value for group, value in values.items() if gate.fails_at(value)}
    passed = not (failing or doubts)
    told = values if passed else failing
    sentences = [_findings(gate, run, told, passed) if told else None, *dict.fromkeys(doubts)]
    if ruined := [group for group in told if group in run.analysis.ruined]:
        sentences.append(ruined_line(ruined))
    return passed, " ".join(filter(None, [*sentences, run.analysis.caveat]))


def _value(gate: Gate, run: GatedRun, group: str) -> float | str:
    """The group's value, or a sentence on why it has none that could pass."""
    counts = next(entry for entry in run.analysis.summary["groups"] if entry["group"] == group)
    # The counts can overlap, so only the rows can tell how many are lost.
    lost = run.analysis.count_lost(group) if any(counts[name] for name in LOSSES) else 0
    rows, where = counts["rows"], _where(run, group).strip()
    no_result = (
        f"{where[0].upper()}{where[1:]}, there is no result" if where else "There is no result"
    )
    if counts["failed"] == rows:
        return f"{no_result}: it has no valid rows."
    # A gate on a count says for itself how many may be lost.
    if lost == rows or (is_broken(lost, rows) and gate.name not in COUNTS):
        return f"{no_result}: {lost:,} of {rows:,} outputs failed, are empty or are invalid."
    if gate.name not in COUNTS and (doubt := run.analysis.unsound(group, gate.name)):
        return f"{no_result}: {doubt}."
    task = next((m.task for m in run.analysis.metrics if m.name == gate.name), None)
    if task and (failure := task_failure(run.analysis.samples_of(group), task)):
        return f"{no_result}: {failure}."
    value: float | None = (
        counts[gate.name] if gate.name in COUNTS else run.analysis.figure(group, gate.name).value
    )
    if value is None or math.isnan(value):
        return f"{no_result}: it has no valid rows for '{gate.name}'."
    return value


def _findings(gate: Gate, run: GatedRun, values: Mapping[str, float], passed: bool) -> str:
    metric, shown = run.analysis.describe(gate.name), [_shown(gate, v) for v in values.values()]
    is_all = 1 < len(values) == len(run.analysis.groups)
    if is_all and len(set(shown)) == 1:
        found = f"{shown[0]} for every {run.entry.presentation.group_label.lower()}"
    elif passed and len(values) > _MOST_LISTED:
        lowest, highest = (_shown(gate, end(values.values())) for end in (min, max))
        found = f"from {lowest} to {highest} in {len(values):,} groups"
    else:
        pairs = zip(shown, values, strict=True)
        found = "".join(listed([[value, _where(run, group)] for value, group in pairs]))
    standing = _STANDINGS[gate.operator][not passed].format(_exact(gate.threshold))
    return f"{metric.mean_label}: {found}, {standing}."


def _where(run: GatedRun, group: str) -> str:
    return plain(run.entry.presentation.where(group))


def _shown(gate: Gate, value: float) -> str:
    """Rounding must not bring a value to the threshold, or past it."""
    rounded = round(value, 3) if abs(value) >= 0.1 else float(f"{value:.3g}")
    is_faithful = (rounded - gate.threshold) * (value - gate.threshold) > 0
    return _exact(rounded if is_faithful else value)


def _exact(value: float) -> str:
    return f"{value:,}".removesuffix(".0")


def gate_names(metrics: Sequence[Metric]) -> list[str]:
    names = list(COUNTS)
    for metric in metrics:
        names.append(metric.name)
        if metric.worst_case:
            names += [f"{metric.name}.max", f"{metric.name}.p99"]
    return names


def _no_metric(gate: Gate, names: Sequence[str]) -> str:
    return f"The run has no metric '{gate.name}'.{did_you_mean(gate.name, names)}"


def _no_group(group: str, groups: Sequence[str]) -> str:
    hint = did_you_mean(group, groups) or f" Its groups: {', '.join(map(repr, groups))}."
    return f"The run has no group '{group}'.{hint}"
