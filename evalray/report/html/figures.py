"""The charts of the runs that share a chapter."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from evalray.errors import InputError
from evalray.metrics.statistics import Estimate
from evalray.report.html.charts import Plot, bars, histograms
from evalray.report.html.entries import Group, RunEntry
from evalray.report.ranking import win_rates_across
from evalray.suites.analysis import Metric
from evalray.suites.charts import Drawing
from evalray.suites.presentation import Bars, Chart, Distribution


@dataclass(frozen=True)
class Figure:
    """A chart of one of the summary's metrics."""

    chart: Distribution | Bars
    metric: Metric
    plots: Sequence[Plot]
    notes: Sequence[str] = ()
    # The metrics named METRIC.PART, of which the chart's is the mean.
    parts: Sequence[Metric] = ()


@dataclass(frozen=True)
class Exhibit:
    """A chart that carries its own numbers, once for each run that has it, with the run's label."""

    drawings: Sequence[tuple[str, Drawing]]

    @property
    def kind(self) -> str:
        return type(self.drawings[0][1]).__name__


def figures(entries: Sequence[RunEntry], metrics: dict[str, Metric]) -> Iterator[Figure | Exhibit]:
    declared = {m.name: m for entry in reversed(entries) for m in entry.run.analysis.metrics}
    offers: dict[object, list[tuple[RunEntry, Chart]]] = {}
    for entry in entries:
        for chart in entry.presentation.charts():
            key = chart if isinstance(chart, Distribution | Bars) else (type(chart), chart.title)
            offers.setdefault(key, []).append((entry, chart))
    for offered in offers.values():
        chart = offered[0][1]
        if not isinstance(chart, Distribution | Bars):
            yield Exhibit([(e.label, one) for e, one in offered if isinstance(one, Drawing)])
            continue
        metric = declared[chart.metric]
        parts = [one for name, one in declared.items() if name.startswith(f"{metric.name}.")]
        if metric.relative and len(entries) > 1:
            yield replace(_ranking(entries, chart, metric), parts=parts)
        elif metric.name not in metrics:
            continue
        elif isinstance(chart, Distribution):
            yield Figure(chart, metric, [histograms(entries, metric)])
        else:
            yield replace(_bars([entry for entry, _ in offered], chart, metric), parts=parts)


def _bars(entries: Sequence[RunEntry], chart: Distribution | Bars, metric: Metric) -> Figure:
    """Runs share a plot only if they measured the metric on the same rows."""
    by_rows: dict[frozenset[int], list[Group]] = {}
    for entry in entries:
        frame = entry.run.analysis.measurements
        if metric.name in frame:
            own = frame[frame["task"] == metric.task] if metric.task else frame
            groups = [group for group in entry.groups if metric.name not in group.lacks]
            by_rows.setdefault(frozenset(own["row_hash"]), []).extend(groups)
    notes = ["Each chart below is over other rows, so do not compare one with another."]
    plots = [bars(groups, metric) for groups in by_rows.values() if groups]
    return Figure(chart, metric, plots, notes if len(plots) > 1 else [])


def _ranking(entries: Sequence[RunEntry], chart: Distribution | Bars, metric: Metric) -> Figure:
    """A run's own win rates mean nothing beside another's, so all groups are ranked afresh."""
    try:
        ranking = win_rates_across([entry.run for entry in entries])
    except InputError as error:
        note = f"The runs cannot be ranked against one another. {error}"
        ranked = [entry for entry in entries if metric in entry.run.analysis.measured]
        note += " Each chart below ranks one run's groups only." if ranked else ""
        return Figure(chart, metric, [bars(entry.groups, metric) for entry in ranked], [note])
    labels = {str(entry.run.path): entry.label for entry in entries}
    groups = []
    for one in ranking.standings:
        parts = {
            f"{metric.name}.{name}": Estimate(value, None, None, ranking.rows)
            for name, value in one.by_metric.items()
        }
        groups.append(
            Group(one.group, labels[one.run], one.counts, {metric.name: one.win_rate, **parts})
        )
    scope = f"Every group of every run competes, on {ranking.rows:,} rows."
    return Figure(chart, metric, [bars(groups, metric)], [scope, *ranking.notes])
