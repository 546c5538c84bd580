"""The geometry of the charts. Positions are percentages, so a chart fits any width."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby

import numpy as np

from evalray.errors import InputError
from evalray.metrics.statistics import Estimate
from evalray.report.entries import Group, RunEntry
from evalray.report.ranking import win_rates_across
from evalray.report.run import Run
from evalray.suites.analysis import Metric
from evalray.suites.charts import Curves, Drawing, Intervals, Line, Panel, Scale
from evalray.suites.presentation import Bars, Chart, Distribution

_MOST_BINS = 60

# A line with no more points than this has a dot at each, and its numbers in a table.
_MOST_DOTS = 15
# A longer one is thinned to this many columns, which is finer than a panel is wide.
_COLUMNS = 250
# As many as drawings.css has.
_LINE_STYLES, _LEVEL_STYLES = 8, 3


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[float]

    def at(self, value: float) -> str:
        return f"{self.percent(value):.2f}%"

    def percent(self, value: float) -> float:
        return min(max(0.0, 100 * (value - self.low) / (self.high - self.low)), 100.0)

    def span(self, start: float, end: float) -> str:
        return f"{100 * (end - start) / (self.high - self.low):.2f}%"


@dataclass(frozen=True)
class Bin:
    first: int
    last: int
    samples: int
    # From 0 to 1.
    height: float


@dataclass(frozen=True)
class ChartRow:
    group: Group
    mean: Estimate
    worst: float | None = None
    bins: Sequence[Bin] = ()


@dataclass(frozen=True)
class Plot:
    axis: Axis
    rows: Sequence[ChartRow]


def _histograms(entries: Sequence[RunEntry], metric: Metric) -> Plot:
    """On one axis, with a bin centred on each whole number where they are few enough."""
    name = metric.name
    groups = [group for entry in entries for group in entry.groups]
    largest = max(group.estimate(f"{name}.max").value or 0 for group in groups)
    step = round_step(largest / 4)
    top = step * max(math.ceil(largest / step), 1)
    width = round_step(top / _MOST_BINS)
    rows = []
    for entry in entries:
        values = dict(list(entry.analysis.measurements.groupby("group")[name]))
        for group in entry.groups:
            own = values[group.name].dropna().to_numpy() if group.name in values else np.empty(0)
            counts = np.bincount((own // width).astype(int))
            # The square root keeps one long copy visible beside thousands of short ones.
            bins = [
                Bin(index * width, (index + 1) * width - 1, int(size), math.sqrt(size / len(own)))
                for index, size in enumerate(counts)
                if size
            ]
            rows.append(
                ChartRow(group, group.estimate(name), group.estimate(f"{name}.max").value, bins)
            )
    return Plot(Axis(-0.5, top + width - 0.5, range(0, top + 1, step)), rows)


def bars(groups: Sequence[Group], metric: Metric) -> Plot:
    """The best group first, and those that ruin the text last."""
    sign = 1 if metric.better == "lower" else -1
    rows = [ChartRow(group, group.estimate(metric.name)) for group in groups]
    rows.sort(key=lambda row: math.inf if row.mean.value is None else sign * row.mean.value)
    rows.sort(key=lambda row: row.group.is_ruined)
    low, high = metric.minimum or 0, metric.maximum
    if high is None:
        largest = max(row.mean.high or row.mean.value or 0 for row in rows)
        high = low + 4 * round_step((largest - low) / 4)
    return Plot(Axis(low, high, np.linspace(low, high, 5).tolist()), rows)


def round_step(least: float) -> int:
    """The first of 1, 2, 5, 10, 20, ... that is no smaller."""
    steps: Sequence[int] = (1, 2, 5)
    return next(int(s * 10**power) for power in count() for s in steps if s * 10**power >= least)


@dataclass(frozen=True)
class CurvePoint:
    x: float
    y: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Trace:
    label: str
    style: int
    # SVG paths in a box of 100 by 100.
    path: str
    band: str
    dots: Sequence[CurvePoint]


@dataclass(frozen=True)
class CurveLayout:
    x: Axis
    # From the top down.
    y: Axis
    panels: Sequence[tuple[Panel, Sequence[Trace]]]
    # The styles, by label.
    lines: dict[str, int]
    levels: dict[str, int]


def sketch(chart: Curves, peers: Sequence[Curves]) -> CurveLayout:
    """`peers` are the same chart of every run, with which it shares its axes and colours."""
    panels = [panel for peer in peers for panel in peer.panels]
    lines = [line for panel in panels for line in panel.lines]
    levels = [level for panel in panels for level in (panel.levels or {}).items()]
    heights = [value for line in lines for part in (line.y, line.low, line.high) for value in part]
    x = _axis(chart.x, [value for line in lines for value in line.x])
    upward = _axis(chart.y, [*heights, *(value for _, value in levels)])
    y = Axis(upward.high, upward.low, upward.ticks)
    styles = _styles((line.label for line in lines), _LINE_STYLES)
    traced = [
        (panel, [_trace(line, styles[line.label], x, y) for line in panel.lines])
        for panel in chart.panels
    ]
    drawn = {trace.label: trace.style for _, traces in traced for trace in traces}
    return CurveLayout(x, y, traced, drawn, _styles((label for label, _ in levels), _LEVEL_STYLES))


def interval_axis(peers: Sequence[Intervals]) -> Axis:
    metric = peers[0].metric
    ends = [end for p in peers for one in p.rows.values() for end in (one.value, one.low, one.high)]
    # Differences are small beside their range, in which they would all look like none.
    is_signed = metric.minimum is None or metric.minimum < 0
    scale = Scale("") if is_signed else Scale("", metric.minimum, metric.maximum)
    return _axis(scale, [*ends, *(peer.reference for peer in peers)])


def _axis(scale: Scale, values: Iterable[float | None]) -> Axis:
    known = [value for value in map(_known, values) if value is not None] or [0.0]
    low = min(known) if scale.low is None else scale.low
    high = max(known) if scale.high is None else scale.high
    if high <= low:
        high = low + 1
    power = 10.0 ** math.floor(math.log10((high - low) / 4.001))
    step = next(s * power for s in (1, 2, 2.5, 5, 10, 20) if s * power >= (high - low) / 4.001)
    # The margins keep rounding from adding a step.
    low = step * math.floor(low / step + 1e-9) if scale.low is None else low
    high = step * math.ceil(high / step - 1e-9) if scale.high is None else high
    steps = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    return Axis(low, high, [number * step for number in steps])


def _known(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _styles(labels: Iterable[str], available: int) -> dict[str, int]:
    return {label: number % available for number, label in enumerate(dict.fromkeys(labels))}


def _trace(line: Line, style: int, x: Axis, y: Axis) -> Trace:
    def path(points: Iterable[tuple[float, float]]) -> str:
        return "M" + "L".join(f"{x.percent(a):.2f} {y.percent(b):.2f}" for a, b in points)

    stretches = [_thinned(stretch, x) for stretch in _stretches(line)]
    bands = []
    for stretch in stretches:
        ends = [(p.x, p.low, p.high) for p in stretch if p.low is not None and p.high is not None]
        if ends:
            outline = [(a, b) for a, b, _ in ends] + [(a, b) for a, _, b in reversed(ends)]
            bands.append(path(outline) + "z")
    return Trace(
        line.label,
        style,
        "".join(path((point.x, point.y) for point in stretch) for stretch in stretches),
        "".join(bands),
        [point for stretch in stretches for point in stretch] if len(line.x) <= _MOST_DOTS else [],
    )


def _stretches(line: Line) -> Iterator[list[CurvePoint]]:
    """The runs of points between the gaps."""
    low, high = (ends if len(ends) else [None] * len(line.x) for ends in (line.low, line.high))
    stretch: list[CurvePoint] = []
    for numbers in zip(line.x, line.y, low, high, strict=True):
        x, y, below, above = map(_known, numbers)
        if x is not None and y is not None:
            stretch.append(CurvePoint(x, y, below, above))
        elif stretch:
            yield stretch
            stretch = []
    if stretch:
        yield stretch


def _thinned(points: Sequence[CurvePoint], x: Axis) -> list[CurvePoint]:
    """Of each column its first, lowest, highest and last point, so that no spike is lost."""
    if len(points) <= _COLUMNS:
        return list(points)
    kept = []
    for _, column in groupby(points, lambda point: int(x.percent(point.x) * _COLUMNS / 100)):
        own = list(column)
        heights = [point.y for point in own]
        places = {0, int(np.argmin(heights)), int(np.argmax(heights)), len(own) - 1}
        kept += [own[place] for place in sorted(places)]
    return kept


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
class Drawings:
    """A chart that carries its own numbers, once for each run that has it, with the run's label."""

    drawings: Sequence[tuple[str, Drawing]]

    @property
    def kind(self) -> str:
        return type(self.drawings[0][1]).__name__


def figures(
    runs: Mapping[Run, RunEntry], metrics: dict[str, Metric]
) -> Iterator[Figure | Drawings]:
    """The charts that the runs' presentations ask for. Runs with the same chart share it."""
    entries = list(runs.values())
    declared = {m.name: m for entry in reversed(entries) for m in entry.analysis.metrics}
    offers: dict[object, list[tuple[RunEntry, Chart]]] = {}
    for entry in entries:
        for chart in entry.presentation.charts():
            key = chart if isinstance(chart, Distribution | Bars) else (type(chart), chart.title)
            offers.setdefault(key, []).append((entry, chart))
    for offered in offers.values():
        chart = offered[0][1]
        if not isinstance(chart, Distribution | Bars):
            yield Drawings([(e.label, one) for e, one in offered if isinstance(one, Drawing)])
            continue
        metric = declared[chart.metric]
        parts = [one for name, one in declared.items() if name.startswith(f"{metric.name}.")]
        if metric.relative and len(entries) > 1:
            yield replace(_ranking(runs, chart, metric), parts=parts)
        elif metric.name not in metrics:
            continue
        elif isinstance(chart, Distribution):
            yield Figure(chart, metric, [_histograms(entries, metric)])
        else:
            yield replace(_bars([entry for entry, _ in offered], chart, metric), parts=parts)


def _bars(entries: Sequence[RunEntry], chart: Distribution | Bars, metric: Metric) -> Figure:
    """Runs share a plot only if they measured the metric on the same rows."""
    by_rows: dict[frozenset[int], list[Group]] = {}
    for entry in entries:
        frame = entry.analysis.measurements
        if metric.name in frame:
            own = frame[frame["task"] == metric.task] if metric.task else frame
            groups = [group for group in entry.groups if metric.name not in group.lacks]
            by_rows.setdefault(frozenset(own["row_hash"]), []).extend(groups)
    notes = ["Each chart below is over other rows, so do not compare one with another."]
    plots = [bars(groups, metric) for groups in by_rows.values() if groups]
    return Figure(chart, metric, plots, notes if len(plots) > 1 else [])


def _ranking(runs: Mapping[Run, RunEntry], chart: Distribution | Bars, metric: Metric) -> Figure:
    """A run's own win rates mean nothing beside another's, so all groups are ranked afresh."""
    try:
        ranking = win_rates_across(list(runs))
    except InputError as error:
        note = f"The runs cannot be ranked against one another. {error}"
        ranked = [entry for entry in runs.values() if metric in entry.analysis.measured]
        note += " Each chart below ranks one run's groups only." if ranked else ""
        return Figure(chart, metric, [bars(entry.groups, metric) for entry in ranked], [note])
    labels = {str(run.path): entry.label for run, entry in runs.items()}
    groups = []
    for one in ranking.standings:
        parts = {
            f"{metric.name}.{name}": Estimate(value, None, None, ranking.rows)
            for name, value in one.by_metric.items()
        }
        rates = {metric.name: one.win_rate, **parts}
        groups.append(Group(one.group, labels[one.run], one.counts, rates, is_ruined=one.is_ruined))
    scope = f"Every group of every run competes, on {ranking.rows:,} rows."
    return Figure(chart, metric, [bars(groups, metric)], [scope, *ranking.notes])
