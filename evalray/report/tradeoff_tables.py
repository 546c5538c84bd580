"""The trade-off as columns of text, and in the terminal."""

from collections.abc import Callable, Sequence

from evalray.report.tables import Column, Screen
from evalray.report.tradeoff import SPEED_RATIO, Point, Tradeoff, TradeoffTable
from evalray.suites.analysis import Metric
from evalray.suites.formatting import format_interval, format_largest, format_number

TITLE = "Copying against utility"
LEGEND = (
    "Means, with 95% intervals in brackets; the least copying first. * on that task's Pareto "
    "front: no other method copies as little and scores as well. ! too many outputs were lost."
)


def names_column(comparison: TradeoffTable) -> Column:
    header = "model (method)" if any(point.model for point in comparison.points) else "method"
    return Column(header, [point.name for point in comparison.points], left=True)


def number_columns(comparison: TradeoffTable, arrow: Callable[[Metric], str]) -> list[Column]:
    """The copying, what it costs, and then the rest."""
    points, copying = comparison.points, comparison.copying

    def means(metric: Metric) -> Column:
        front = comparison.front(metric)
        marks = [_mark(comparison, point, metric, front) for point in points]
        cells = [mark + _mean(point, metric) for mark, point in zip(marks, points, strict=True)]
        styles = [{"* ": "bold green", "! ": "red"}.get(mark, "") for mark in marks]
        return Column(metric.name + arrow(metric), cells, styles=styles)

    def largest(metric: Metric) -> Column:
        name = f"{metric.name}.max"
        values = [point.values[name].value if name in point.values else None for point in points]
        return Column(name, [format_largest(value, metric) for value in values])

    return [
        *map(means, (copying, *comparison.tasks, *comparison.speeds)),
        *map(largest, comparison.worst),
        *([means(comparison.win_rate)] if comparison.win_rate else []),
    ]


def print_tradeoff(tradeoff: Tradeoff) -> None:
    screen = Screen()
    screen.line()
    screen.paragraph(TITLE, "bold")
    for comparison in tradeoff.comparisons:
        names = names_column(comparison)
        columns = number_columns(comparison, lambda metric: screen.arrow(metric.better))
        screen.line()
        screen.paragraph(comparison.title, "dim")
        screen.line()
        screen.folded_table(names, columns)
        for warning in comparison.warnings:
            screen.paragraph(f"Warning: {warning}", "yellow")
    for warning in tradeoff.warnings:
        screen.paragraph(f"Warning: {warning}", "yellow")
    for note in tradeoff.notes:
        screen.paragraph(f"Note: {note}")
    if tradeoff.comparisons:
        screen.paragraph(LEGEND, "dim")


def _mark(comparison: TradeoffTable, point: Point, metric: Metric, front: Sequence[Point]) -> str:
    # A win rate is made of the same outputs as the copying.
    if (comparison.copying if metric.relative else metric).name in point.broken:
        return "! "
    return "* " if point in front else ""


def _mean(point: Point, metric: Metric) -> str:
    if (estimate := point.values.get(metric.name)) is None:
        return "n/a"
    mean = format_number(estimate.value, metric)
    # These only sum up other columns, and their intervals would cost a table its room.
    if estimate.low is None or metric.relative or metric.name == SPEED_RATIO:
        return mean
    return f"{mean} ({format_interval(estimate.low, estimate.high, metric)})"
