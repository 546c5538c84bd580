"""The runs of a report and their groups, as its parts need them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evalray.metrics.statistics import Estimate
from evalray.report.run import Run
from evalray.suites import find_suite
from evalray.suites.analysis import COUNTS, Metric
from evalray.suites.presentation import Finding, Name, Words

MISSING = Estimate(None, None, None, 0)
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

    def estimate(self, name: str) -> Estimate:
        return self.estimates.get(name, MISSING)


class RunEntry:
    def __init__(self, run: Run, label: str = "") -> None:
        self.run = run
        self.label = f"{label} (unfinished)" if label and not run.finished else label
        self.presentation = find_suite(run.manifest.suite).presentation(run.analysis)

    @cached_property
    def groups(self) -> list[Group]:
        summary = self.run.summary
        estimates: dict[str, dict[str, Estimate]] = {own["group"]: {} for own in summary["groups"]}
        for one in summary["metrics"]:
            estimate = Estimate(one["value"], one["low"], one["high"], one["n"])
            estimates[one["group"]][one["name"]] = estimate
        return [
            Group(own["group"], self.label, own, estimates[own["group"]], self._lacks(own["group"]))
            for own in summary["groups"]
        ]

    @cached_property
    def counts(self) -> dict[str, int]:
        """Over the saved groups, in the analysis's unit."""
        saved = [group for group in self.groups if group.name in self.run.manifest.groups]
        return {name: sum(group.counts[name] for group in saved) for name in ("rows", *COUNTS)}

    @property
    def size(self) -> str:
        return f"{self.counts['rows']:,} {self.run.analysis.unit}s"

    def _lacks(self, group: str) -> frozenset[str]:
        analysis = self.run.analysis
        return frozenset(m.name for m in analysis.metrics if not analysis.applies(m, group))

    @cached_property
    def finding(self) -> Finding:
        own = self.presentation.finding()
        return Finding(own.text, [*self._warnings(), *own.warnings], own.evidence)

    def _warnings(self) -> Iterator[Words]:
        saved, manifest = self.run.saved_samples, self.run.manifest
        if not self.run.finished:
            yield [
                f"Unfinished run ({manifest.status}): {saved:,} of {manifest.samples:,} "
                "samples are saved, and every number here covers only those."
            ]
        for count, (happened, meaning) in _PROBLEMS.items():
            if not self.counts[count]:
                continue
            text = [f"{self.counts[count]:,} of {self.size} {happened}"]
            hit = [g for g in self.groups if g.counts[count] and g.name in manifest.groups]
            if len(self.groups) > 1 and len(hit) <= _MOST_NAMES and count != "invalid":
                for index, group in enumerate(hit):
                    opening = ", " if index else ": "
                    text += [f"{opening}{group.counts[count]:,} under ", Name(group.name)]
            yield [*text, f". {meaning}"]


def by_analysis(entries: Sequence[RunEntry]) -> list[list[RunEntry]]:
    """The entries whose numbers can share a chart, a table and a sample browser."""
    kinds: dict[type, list[RunEntry]] = {}
    for entry in entries:
        kinds.setdefault(type(entry.run.analysis), []).append(entry)
    return list(kinds.values())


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
    analyses = [entry.run.analysis for entry in entries]
    found = {metric.name: metric for analysis in analyses for metric in analysis.measured}
    return {name: found[name] for name in (*analyses[0].headline, *found) if name in found}
