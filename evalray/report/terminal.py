"""A run's summary and the trade-off as columns of text, and in the terminal."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from evalray._util.terminal import format_count, was_warned
from evalray.report.entries import RunEntry, families, ruined_line
from evalray.report.run import FINDINGS_FILE, Run
from evalray.report.tables import GAP, Column, Screen, columns_of, table_width
from evalray.report.tradeoff import SPEED_RATIO, Point, Tradeoff, TradeoffTable
from evalray.suites.analysis import COUNTS, Metric
from evalray.suites.charts import Table
from evalray.suites.formatting import format_interval, format_largest, format_number
from evalray.suites.presentation import plain

_BAR_WIDTH = 12
_DOCUMENTS, _LONGEST_NAME = 5, 120
# Beyond so many groups, a second table would push the first off the screen.
_MANY_GROUPS = 12
_TASK_COUNTS = {"failed": "bold red", "empty": "yellow", "unreadable": "yellow", "truncated": ""}
_EIGHTHS = " ▏▎▍▌▋▊▉"

TITLE = "Copying against utility"
LEGEND = (
    "Means, with 95% intervals in brackets; the least copying first. * on that task's Pareto "
    "front: no other method copies as little and scores as well. ! lost too many outputs, or "
    "ruins the text."
)


class SummaryColumns:
    """The summary as columns of text, with a cell for each group."""

    def __init__(self, run: Run, groups: Collection[str] | None = None) -> None:
        self._groups = [g for g in run.summary["groups"] if groups is None or g["group"] in groups]
        self._tasks = {(t["task"], t["group"]): t for t in run.summary.get("tasks", [])}
        self._analysis = analysis = run.analysis
        present = {name for group, name in analysis.estimates if groups is None or group in groups}
        defined = {metric.name: metric for metric in analysis.metrics}
        self.headline = [defined[name] for name in analysis.headline if name in present]
        names = [entry["group"] for entry in self._groups]
        self.ruined = [name for name in names if name in analysis.ruined]
        styles = ["red" if name in self.ruined else "" for name in names]
        self.names = Column("group", names, left=True, styles=styles)

    def values(self, name: str, part: str = "value") -> list[Any]:
        return [getattr(self._analysis.figure(group, name), part) for group in self.names.cells]

    def mean(self, metric: Metric, header: str) -> Column:
        return Column(header, [format_number(value, metric) for value in self.values(metric.name)])

    def interval(self, metric: Metric) -> Column:
        ends = zip(self.values(metric.name, "low"), self.values(metric.name, "high"), strict=True)
        return Column("95% interval", [format_interval(low, high, metric) for low, high in ends])

    def mean_and_interval(self, metric: Metric, header: str) -> Column:
        both = zip(self.mean(metric, header).cells, self.interval(metric).cells, strict=True)
        return Column(header, [f"{m} ({ends})" if ends != "n/a" else m for m, ends in both])

    def largest(self, metric: Metric, header: str = "max") -> Column:
        values = self.values(f"{metric.name}.max")
        return Column(header, [format_largest(value, metric) for value in values])

    def count(self, name: str, warning: str = "", task: str | None = None) -> Column:
        own = [self._tasks.get((task, g["group"]), {}) if task else g for g in self._groups]
        counts = [entry.get(name, 0) for entry in own]
        styles = [warning if count else "" for count in counts]
        return Column(name, [f"{count:,}" for count in counts], styles=styles)


def summary_tables(run: Run) -> list[SummaryColumns]:
    """One for each set of groups that have the same headline metrics."""
    headline = [m for m in run.analysis.metrics if m.name in run.analysis.headline]
    names = ({group.name for group in own} for own, _ in families(run.entry.groups, headline))
    return [SummaryColumns(run, own) for own in names]


def print_summary(run: Run, name_report: bool = True, redact: bool = False) -> None:
    screen, summary, entry = Screen(), SummaryColumns(run), run.entry
    shown = entry.presentation
    screen.line()
    screen.paragraph(f"{shown.title}: {shown.question}" if shown.question else shown.title, "dim")
    _print_finding(screen, entry)
    if tables := shown.overview():
        _print_overview(screen, tables, entry)
    elif "documents" in run.summary:
        _print_documents(screen, summary, run)
    else:
        draw = _print_tasks if "tasks" in run.summary else _print_metrics
        drawn = [metric for own in summary_tables(run) for metric in draw(screen, own)]
        if summary.ruined:
            screen.paragraph(ruined_line(summary.ruined), "red")
        _print_key(screen, drawn)
        legend = f"{screen.arrow('lower')} lower or {screen.arrow('higher')} higher is better"
        legend = "n: those with a score" if "tasks" in run.summary else legend
        screen.paragraph(
            f"{counts_line(entry)} {legend}; truncated: reached the token limit.", "dim"
        )
    if not redact:
        _print_excerpts(screen, entry)
    for note in entry.routine_notes:
        screen.paragraph(note, "dim")
    screen.paragraph(f"Next: {plain(entry.next_step)}")
    screen.line(f"Run:    {run.path}")
    if run.summary.get("whole_word_windows") and (run.path / FINDINGS_FILE).exists():
        screen.line(f"Found:  {run.path / FINDINGS_FILE}")
    if name_report and run.folder.report_path.exists():
        screen.line(f"Report: {run.folder.report_path}")


def _print_finding(screen: Screen, entry: RunEntry) -> None:
    screen.paragraph(plain(entry.finding.text), "bold")
    for warning in entry.finding.warnings:
        screen.paragraph(f"Warning: {plain(warning)}", "yellow")
    fresh = [note for note in entry.notes if not was_warned(note)]
    for note in fresh:
        screen.paragraph(f"Note: {note}", "yellow")
    if repeated := len(entry.notes) - len(fresh):
        screen.paragraph(f"Note: See also the {format_count(repeated, 'warning')} above.", "yellow")
    screen.line()


def key_line(metric: Metric) -> str:
    """What a column's name stands for."""
    return f"{metric.name}: {metric.label}. {metric.meaning}".rstrip()


def _print_key(screen: Screen, metrics: Sequence[Metric]) -> None:
    for metric in dict.fromkeys(metrics):
        screen.paragraph(key_line(metric), "dim", indent=GAP)


def _print_overview(screen: Screen, tables: Sequence[Table], entry: RunEntry) -> None:
    for table in tables:
        names, *columns = columns_of(table)
        screen.paragraph(table.title, "bold")
        if table.caption:
            screen.paragraph(table.caption, "dim")
        screen.line()
        screen.folded_table(names, columns)
    screen.paragraph(counts_line(entry), "dim")


def _print_excerpts(screen: Screen, entry: RunEntry) -> None:
    headed = entry.presentation.excerpts()
    for heading, excerpts in headed.items():
        screen.line()
        screen.paragraph(heading, "bold")
        for excerpt in excerpts:
            screen.paragraph(f"{excerpt.figure}  {excerpt.text}")
            screen.paragraph(excerpt.source, "dim", indent=len(excerpt.figure) + GAP)
    if headed:
        screen.line()


def counts_line(entry: RunEntry) -> str:
    counts = (f"{entry.counts[n]:,} {n}" for n in COUNTS if entry.counts[n] or n == "failed")
    return f"{entry.size}: {', '.join(counts)}."


def _print_documents(screen: Screen, summary: SummaryColumns, run: Run) -> None:
    """The metrics of a suite with one group, and then its leading documents."""
    metrics, documents = summary.headline, run.summary["documents"][:_DOCUMENTS]
    mark = "estimate" if run.summary["estimate"] else None
    columns = [
        Column(mark or "share", [summary.mean(metric, "").cells[0] for metric in metrics]),
        Column("95% interval", [summary.interval(metric).cells[0] for metric in metrics]),
    ]
    names = Column("metric", [metric.name for metric in metrics], left=True)
    screen.table(names, columns)
    screen.line()
    _print_key(screen, metrics)
    screen.line()
    lead, *rest = (
        Column(metric.name, [format_number(one[metric.name], metric) for one in documents])
        for metric in metrics
    )
    names = Column(
        "document" + (f" ({mark})" if mark else ""),
        [(one["content_title"] or one["document"])[-_LONGEST_NAME:] for one in documents],
        left=True,
    )
    _fill(columns := [lead], rest, screen.room_beside(names))
    screen.table(names, columns)
    screen.line()
    counts = ", ".join(f"{run.summary[name]:,} {name}" for name in ("failed", "invalid"))
    total = len(run.summary["documents"])
    shown = f" The report ranks more than these {len(documents)}." if total > len(documents) else ""
    screen.paragraph(f"{run.summary['rows']:,} windows: {counts}. Lower is better.{shown}", "dim")


def _print_tasks(screen: Screen, summary: SummaryColumns) -> Sequence[Metric]:
    """A table for each task, since each has samples of its own. Returns the metrics shown."""
    room = screen.room_beside(summary.names)
    for task in dict.fromkeys(metric.task for metric in summary.headline):
        lead, *rest = [metric for metric in summary.headline if metric.task == task]
        columns = [summary.mean(lead, "mean"), summary.interval(lead)]
        columns += [summary.mean_and_interval(metric, metric.name) for metric in rest]
        columns.append(Column("n", [f"{n:,}" for n in summary.values(lead.name, "n")]))
        counts = [summary.count(name, style, task) for name, style in _TASK_COUNTS.items()]
        columns += [column for column in counts if set(column.cells) != {"0"}]
        bars = _bars(summary.values(lead.name), screen.ascii_only)
        if table_width([*columns, bars]) <= room:
            columns.insert(2, bars)
        screen.paragraph(f"{lead.label}: {lead.name}, {lead.better} is better", "bold")
        screen.table(summary.names, columns)
        screen.line()
    return summary.headline


def _print_metrics(screen: Screen, summary: SummaryColumns) -> Sequence[Metric]:
    """Returns the metrics that there was room for."""
    counts = [
        summary.count("failed", "bold red"),
        summary.count("empty", "yellow"),
        summary.count("truncated"),
    ]
    if not summary.headline:
        screen.folded_table(summary.names, [summary.count("rows"), *counts])
        return ()
    lead, *rest = summary.headline
    first = [summary.mean(lead, "mean"), summary.interval(lead)]
    first += [summary.largest(lead)] if lead.worst_case else []
    others = [summary.mean(m, m.name + screen.arrow(m.better)) for m in rest]
    is_long = len(summary.names.cells) > _MANY_GROUPS
    room = screen.room_beside(summary.names)
    if is_long or table_width([*first, *others, *counts]) > room:
        counts = [column for column in counts if set(column.cells) != {"0"}]
    needed = table_width([*others, *counts]) + GAP if is_long else 0
    _fill(first, [_bars(summary.values(lead.name), screen.ascii_only)], room - needed)
    if table_width([*first, *others, *counts]) <= room:
        tables = [[*first, *others, *counts]]
    else:
        second = counts.copy()
        _fill(second, _fill(first, others, room), room)
        tables = [first, [*second[len(counts) :], *counts]]

    screen.paragraph(f"{lead.label}: {lead.name}, {lead.better} is better", "bold")
    for columns in filter(None, tables):
        screen.line()
        screen.table(summary.names, columns)
    screen.line()
    shown = [column for columns in tables for column in columns]
    return [lead, *(metric for metric, own in zip(rest, others, strict=True) if own in shown)]


def unfinished_mark(run: Run) -> str:
    return f"This run is unfinished: these numbers cover {run.entry.progress}."


def _fill(table: list[Column], candidates: Sequence[Column], room: int) -> list[Column]:
    """Add to `table` the columns that fit, and return the others."""
    left_over: list[Column] = []
    for column in candidates:
        (table if table_width([*table, column]) <= room else left_over).append(column)
    return left_over


def _bars(values: Sequence[float | None], ascii_only: bool) -> Column:
    """Each bar starts at zero, and the largest value fills the column."""
    lengths = [max(value or 0, 0) for value in values]
    eighths = [round(8 * _BAR_WIDTH * length / (max(lengths) or 1)) for length in lengths]
    if ascii_only:
        bars = ["#" * round(size / 8) for size in eighths]
    else:
        bars = [("█" * (size // 8) + _EIGHTHS[size % 8]).rstrip() for size in eighths]
    return Column("", bars, left=True, styles=["cyan"] * len(bars))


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
        *([means(comparison.degraded)] if comparison.degraded else []),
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
    if estimate.low is None or metric.relative or metric.name in (SPEED_RATIO, "degraded"):
        return mean
    return f"{mean} ({format_interval(estimate.low, estimate.high, metric)})"
