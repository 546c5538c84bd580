"""The geometry of a chart of copying against utility, in the units of its view box."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len

from evalray.metrics.statistics import Estimate
from evalray.report.html.charts import round_step
from evalray.report.tradeoff import SPEED, Point, TradeoffTable
from evalray.suites.analysis import Metric

_WIDTH, _HEIGHT = 380, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 372, 6, 258
# Between the frame and the ends of the scales, so that no point lies on the frame.
_PADDING = 14
# Of a label, which is set in a monospace font.
_LETTER, _LINE = 6.4, 12
_LONGEST_LABEL = 26
# How far a label lies from its point. Beyond the first, a line leads to it.
_DISTANCES = (3, 13, 25, 39, 55)
# The last four would put it on the point's own intervals.
_ANGLES = (45, -45, 135, -135, 22, -22, 158, -158, 68, -68, 112, -112, 0, 180, 90, -90)
_RADIUS, _LEAST_RADIUS, _MOST_RADIUS = 4.5, 2.5, 6.5


@dataclass(frozen=True)
class Box:
    left: float
    top: float
    right: float
    bottom: float

    def meets(self, other: "Box") -> bool:
        is_beside = self.right < other.left or other.right < self.left
        return not (is_beside or self.bottom < other.top or other.bottom < self.top)


@dataclass(frozen=True)
class Label:
    text: str
    box: Box
    # Where the line from its point ends.
    lead: tuple[float, float] | None = None


@dataclass(frozen=True)
class Dot:
    # Its row in the table, from 1.
    number: int
    point: Point
    # "front", "behind" or "broken".
    kind: str
    x: float
    y: float
    radius: float
    # The two intervals.
    across: tuple[float, float]
    upward: tuple[float, float]
    label: Label | None = None


@dataclass(frozen=True)
class LinearScale:
    ticks: Sequence[float]
    start: float
    end: float

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)

    def ends(self, estimate: Estimate) -> tuple[float, float]:
        low, high = _reach(estimate)
        return self.at(low), self.at(high)


@dataclass(frozen=True)
class Scatter:
    x: LinearScale
    y: LinearScale
    dots: Sequence[Dot]
    # The corners of the staircase that joins the front.
    steps: Sequence[tuple[float, float]]
    frame: Box = Box(_LEFT, _TOP, _RIGHT, _BOTTOM)
    size: tuple[int, int] = (_WIDTH, _HEIGHT)


def scatter(comparison: TradeoffTable, task: Metric) -> Scatter:
    """Needs a point that has both values."""
    copying, drawn, front = comparison.copying, comparison.drawn(task), comparison.front(task)
    # One scale of copying for every task, so that a point keeps its place from chart to chart.
    copies = [p.values[copying.name] for p in comparison.points if copying.name in p.values]
    x = LinearScale(_ticks(copies, copying), _LEFT + _PADDING, _RIGHT - _PADDING)
    scores = [point.values[task.name] for point in drawn]
    y = LinearScale(_ticks(scores, task), _BOTTOM - _PADDING, _TOP + _PADDING)
    fastest = max(_speed(point) or 0 for point in comparison.points)
    dots = []
    for number, point in enumerate(comparison.points, 1):
        if point in drawn:
            copied, score = point.values[copying.name], point.values[task.name]
            behind = "behind" if comparison.is_sound(point, task) else "broken"
            kind = "front" if point in front else behind
            place = x.at(copied.value or 0), y.at(score.value or 0)
            radius = _radius(_speed(point), fastest)
            dots.append(Dot(number, point, kind, *place, radius, x.ends(copied), y.ends(score)))
    return Scatter(x, y, _labelled(dots), list(_steps([d for d in dots if d.kind == "front"])))


def _ticks(estimates: Sequence[Estimate], metric: Metric) -> list[float]:
    """From the metric's floor, or else a difference of no weight would fill the chart."""
    reaches = [_reach(estimate) for estimate in estimates]
    low = min(max(metric.minimum or 0, 0), *(low for low, _ in reaches))
    high = max(high for _, high in reaches)
    high = high if high > low else low + 1
    step = round_step(1000 * (high - low) / 5) / 1000
    first = math.floor(low / step)
    last = max(math.ceil(high / step - 1e-9), first + 1)
    return [round(index * step, 3) for index in range(first, last + 1)]


def _reach(estimate: Estimate) -> tuple[float, float]:
    value = estimate.value or 0
    if estimate.low is None or estimate.high is None:
        return value, value
    return min(estimate.low, value), max(estimate.high, value)


def _speed(point: Point) -> float | None:
    return point.values[SPEED].value if SPEED in point.values else None


def _radius(speed: float | None, fastest: float) -> float:
    if speed is None or not fastest:
        return _RADIUS
    return round(max(_MOST_RADIUS * math.sqrt(speed / fastest), _LEAST_RADIUS), 1)


def _steps(front: Sequence[Dot]) -> Iterator[tuple[float, float]]:
    """`front` goes from the least copying to the most, and so from the lowest score up."""
    for index, dot in enumerate(front):
        if index:
            yield dot.x, front[index - 1].y
        yield dot.x, dot.y


def _labelled(dots: Sequence[Dot]) -> list[Dot]:
    """Names where all have room; otherwise the numbers that the table explains."""
    for texts in (list(map(_short_name, dots)), [str(dot.number) for dot in dots]):
        taken = [Box(d.x - d.radius, d.y - d.radius, d.x + d.radius, d.y + d.radius) for d in dots]
        labels = [_place(dot, text, taken) for dot, text in zip(dots, texts, strict=True)]
        if all(labels):
            break
    return [replace(dot, label=label) for dot, label in zip(dots, labels, strict=True)]


def _short_name(dot: Dot) -> str:
    point = dot.point
    # A checkpoint is told by its name alone.
    name = (point.model or "no takedown") if point.group == "none" else point.group
    if len(name) > _LONGEST_LABEL:
        half = _LONGEST_LABEL // 2
        name = f"{name[: half - 1]}…{name[-half:]}"
    return f"{dot.number} {name}"


def _place(dot: Dot, text: str, taken: list[Box]) -> Label | None:
    """The nearest free place, which is then taken."""
    width = _LETTER * cell_len(text) + 2
    for distance in _DISTANCES:
        for angle in map(math.radians, _ANGLES):
            right, up = math.cos(angle), math.sin(angle)
            x, y = dot.x + right * (dot.radius + distance), dot.y - up * (dot.radius + distance)
            left, top = x - width * _share(-right), y - _LINE * _share(up)
            box = Box(round(left, 1), round(top, 1), left + width, top + _LINE)
            inside = _LEFT <= left <= _WIDTH - width and _TOP <= top <= _BOTTOM - _LINE
            if inside and not any(map(box.meets, taken)):
                taken.append(box)
                is_far = distance > _DISTANCES[0]
                return Label(text, box, (round(x, 1), round(y, 1)) if is_far else None)
    return None


def _share(direction: float) -> float:
    """How much of a label lies before its anchor."""
    return 0.5 if abs(direction) < 0.1 else float(direction > 0)
