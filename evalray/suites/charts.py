"""Charts that carry their own numbers. None holds a sample's text: a redacted report shows them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from evalray.metrics.statistics import Estimate
from evalray.suites.analysis import Metric

_NUMBER = re.compile(r"[-+−<(]*\d")


@dataclass(frozen=True)
class Scale:
    """An axis. An end that is not given follows the numbers."""

    label: str
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Line:
    """A line through the points in their order. A `y` of None or NaN leaves a gap."""

    # Lines of one label have one colour in every panel.
    label: str
    x: Sequence[float]
    y: Sequence[float | None]
    # The ends of a 95% band, one for each point.
    low: Sequence[float | None] = ()
    high: Sequence[float | None] = ()


@dataclass(frozen=True)
class Panel:
    """One plot of `Curves`."""

    title: str
    lines: Sequence[Line]
    # Horizontal lines to read the others against, such as chance, by label.
    levels: Mapping[str, float] | None = None
    # Under the title.
    note: str = ""


@dataclass(frozen=True)
class Curves:
    """Panels side by side, on the same axes."""

    title: str
    caption: str
    x: Scale
    y: Scale
    panels: Sequence[Panel]


@dataclass(frozen=True)
class Step:
    """One bar of a `Funnel`."""

    label: str
    count: int
    note: str = ""


@dataclass(frozen=True)
class Funnel:
    """What is left after each step, as a share of the first."""

    title: str
    caption: str
    steps: Sequence[Step]


Tone = Literal["good", "bad", "warning", "neutral"]


@dataclass(frozen=True)
class Stacks:
    """A bar for each row, divided among the categories."""

    title: str
    caption: str
    categories: Mapping[str, Tone]
    # By label, a count for each category.
    rows: Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Intervals:
    """Values with their 95% intervals, by label, in the order given."""

    title: str
    caption: str
    # Says how the numbers are written. Its range is the axis, unless that reaches below zero.
    metric: Metric
    rows: Mapping[str, Estimate]
    # The value that means no effect, or chance.
    reference: float | None = 0


@dataclass(frozen=True)
class Table:
    """A table of cells that are already formatted. The first cell of each row names the row."""

    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    # A report shows only its title until that is clicked.
    folded: bool = False

    def holds_words(self, column: int) -> bool:
        """Words are set to the left, and numbers to the right."""
        return not column or not any(_NUMBER.match(row[column]) for row in self.rows)


Drawing = Curves | Funnel | Stacks | Intervals | Table
