"""A run's groups, counts and finding, as the terminal, Markdown and HTML show them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evalray.metrics.statistics import Estimate
from evalray.suites import suite_of
from evalray.suites.analysis import COUNTS, NO_ESTIMATE, Analysis, Metric, describe_figure
from evalray.suites.presentation import Finding, Name, Words, listed, plain

_MOST_NAMES = 5
_PROBLEMS = {
    "failed": ("failed", "They are in no metric, and may have been the worst."),
    "empty": ("came back empty", "An empty output copies nothing, and answers nothing."),
    "invalid": ("had to be left out as invalid", "They are in no metric."),
}


@dataclass(frozen=True)
class Group:
    name: str
    # The label of its run, where the report has several.
    run: str
    counts: Mapping[str, Any]
    estimates: Mapping[str, Estimate]
    # The metrics of its run that do not apply to it.
    lacks: frozenset[str] = frozenset()
    # What its name stands for, in a few plain words.
    meaning: str = ""
    unit: str = "sample"
    is_ruined: bool = False

    def estimate(self, name: str) -> Estimate:
        return self.estimates.get(name, NO_ESTIMATE)

    def describe(self, name: str, *metrics: Metric) -> Metric:
        """The label and meaning of one of its counts, or of a worst case of `metrics`."""
        return describe_figure(name, metrics, self.unit)


class RunEntry:
    """One run in a report. `label` tells it from the others, where there are several."""

    def __init__(self, analysis: Analysis, label: str = "") -> None:
        self.analysis, self.manifest = analysis, analysis.manifest
        self.finished = self.manifest.status == "finished"
        self.label = f"{label} (unfinished)" if label and not self.finished else label
        self.presentation = suite_of(self.manifest).presentation(analysis)

    @cached_property
    def groups(self) -> list[Group]:
        counts = {own["group"]: own for own in self.analysis.summary["groups"]}
        estimates: dict[str, dict[str, Estimate]] = {group: {} for group in counts}
        for (group, name), estimate in self.analysis.estimates.items():
            estimates[group][name] = estimate
        explain, unit = self.presentation.explain, self.analysis.unit
        label, ruined = self.label, self.analysis.ruined
        return [
            Group(g, label, counts[g], estimates[g], self._lacks(g), explain(g), unit, g in ruined)
            for g in counts
        ]

    @property
    def progress(self) -> str:
        """How many of the planned samples are saved. A suite may have added others."""
        summary = self.analysis.summary
        return f"{summary.get('planned', summary['rows']):,} of {self.manifest.samples:,} samples"

    @cached_property
    def counts(self) -> dict[str, int]:
        """Over the saved groups, in the analysis's unit."""
        saved = [group for group in self.groups if group.name in self.manifest.groups]
        return {name: sum(group.counts[name] for group in saved) for name in ("rows", *COUNTS)}

    @property
    def size(self) -> str:
        return f"{self.counts['rows']:,} {self.analysis.unit}s"

    def _lacks(self, group: str) -> frozenset[str]:
        analysis = self.analysis
        return frozenset(m.name for m in analysis.metrics if not analysis.applies(m, group))

    @cached_property
    def finding(self) -> Finding:
        own = self.presentation.finding()
        return Finding(own.text, [*self._warnings(), *own.warnings], own.evidence)

    @property
    def next_step(self) -> Words:
        if not self.finished:
            return ["Run the same command again, which finishes the run."]
        if self.counts["failed"]:
            return [
                "Find out why samples failed: each has its error in the run. Then repeat the "
                "command with ",
                *(Name("--retry-failed"), "."),
            ]
        return self.presentation.next_step()

    @cached_property
    def notes(self) -> list[str]:
        """Those that bear on the result, less any that the finding has made already."""
        said = " ".join(map(plain, (self.finding.text, *self.finding.warnings)))
        # A stored summary may be older than the caveat.
        notes = dict.fromkeys(filter(None, [*self.analysis.summary["notes"], self.analysis.caveat]))
        return [note for note in notes if note not in said and note not in self.routine_notes]

    @property
    def routine_notes(self) -> list[str]:
        """Those that only record what was done."""
        return list(self.analysis.summary.get("routine_notes", ()))

    def _warnings(self) -> Iterator[Words]:
        if not self.finished:
            yield [
                f"Unfinished run ({self.manifest.status}): {self.progress} are saved, and every "
                "number here covers only those."
            ]
        for count, (happened, meaning) in _PROBLEMS.items():
            if not self.counts[count]:
                continue
            text = [f"{self.counts[count]:,} of {self.size} {happened}"]
            hit = [g for g in self.groups if g.counts[count] and g.name in self.manifest.groups]
            if len(self.groups) > 1 and len(hit) <= _MOST_NAMES and count != "invalid":
                for index, group in enumerate(hit):
                    opening = ", " if index else ": "
                    text += [f"{opening}{group.counts[count]:,}"]
                    text += self.presentation.where(group.name)
            yield [*text, f". {meaning}"]


def reading_of(metric: Metric) -> str:
    """What a metric means, and which way is better unless it is neither good nor bad."""
    direction = f"{metric.better.capitalize()} is better." if metric.compared != "never" else ""
    return f"{metric.meaning} {direction}".strip()


def families(
    groups: Sequence[Group], metrics: Sequence[Metric]
) -> list[tuple[list[Group], list[Metric]]]:
    """The groups that have the same of these metrics, with those. Each makes a table."""
    found: dict[tuple[Metric, ...], list[Group]] = {}
    for group in groups:
        found.setdefault(tuple(m for m in metrics if m.name not in group.lacks), []).append(group)
    return [(own, list(having)) for having, own in found.items()]


def metrics_of(entries: Sequence[RunEntry]) -> dict[str, Metric]:
    """Those that any of the runs has, the most telling first."""
    analyses = [entry.analysis for entry in entries]
    found = {m.name: m for own in analyses for m in own.measured if m.name not in own.unlisted}
    return {name: found[name] for name in (*analyses[0].headline, *found) if name in found}


def ruined_line(groups: Sequence[str]) -> str:
    names = plain([*listed([[Name(group)] for group in groups])])
    return f"The text is ruined under {names}, so little copying there is no success."
