"""The geometry of the charts that carry their own numbers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from evalray.report.html.charts import Axis
from evalray.suites.charts import Curves, Intervals, Line, Panel, Scale

# A line with no more points than this has a dot at each, and its numbers in a table.
_MOST_DOTS = 15
# A longer one is thinned to this many columns, which is finer than a panel is wide.
_COLUMNS = 250
# As many as drawings.css has.
_LINE_STYLES, _LEVEL_STYLES = 8, 3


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
class Sketch:
    x: Axis
    # From the top down.
    y: Axis
    panels: Sequence[tuple[Panel, Sequence[Trace]]]
    # The styles, by label.
    lines: dict[str, int]
    levels: dict[str, int]


def sketch(chart: Curves, peers: Sequence[Curves]) -> Sketch:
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
    return Sketch(x, y, traced, drawn, _styles((label for label, _ in levels), _LEVEL_STYLES))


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
