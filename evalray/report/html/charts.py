"""The geometry of the charts. Positions are percentages, so a chart fits any width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from evalray.metrics.statistics import Estimate
from evalray.report.html.entries import Group, RunEntry
from evalray.suites.analysis import Metric

_MOST_BINS = 60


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


def histograms(entries: Sequence[RunEntry], metric: Metric) -> Plot:
    """On one axis, with a bin centred on each whole number where they are few enough."""
    name = metric.name
    groups = [group for entry in entries for group in entry.groups]
    largest = max(group.estimate(f"{name}.max").value or 0 for group in groups)
    step = round_step(largest / 4)
    top = step * max(math.ceil(largest / step), 1)
    width = round_step(top / _MOST_BINS)
    rows = []
    for entry in entries:
        values = dict(list(entry.run.analysis.measurements.groupby("group")[name]))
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
    """The best group first."""
    sign = 1 if metric.better == "lower" else -1
    rows = [ChartRow(group, group.estimate(metric.name)) for group in groups]
    rows.sort(key=lambda row: math.inf if row.mean.value is None else sign * row.mean.value)
    low, high = metric.minimum or 0, metric.maximum
    if high is None:
        largest = max(row.mean.high or row.mean.value or 0 for row in rows)
        high = low + 4 * round_step((largest - low) / 4)
    return Plot(Axis(low, high, np.linspace(low, high, 5).tolist()), rows)


def round_step(least: float) -> int:
    """The first of 1, 2, 5, 10, 20, ... that is no smaller."""
    steps: Sequence[int] = (1, 2, 5)
    return next(int(s * 10**power) for power in count() for s in steps if s * 10**power >= least)
