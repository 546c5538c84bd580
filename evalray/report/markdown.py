"""Runs' summaries and their trade-off in Markdown, for a pull request or a data set's card."""

import re
from collections.abc import Iterable, Iterator, Sequence

from evalray.report.entries import RunEntry, ruined_line
from evalray.report.run import Run
from evalray.report.tables import Column, columns_of, one_line
from evalray.report.terminal import (
    LEGEND,
    TITLE,
    counts_line,
    key_line,
    names_column,
    number_columns,
    summary_tables,
    unfinished_mark,
)
from evalray.report.tradeoff import Tradeoff
from evalray.suites.analysis import Metric
from evalray.suites.charts import Table
from evalray.suites.presentation import plain

# Also what would become a link, a mention or an emoji. Inside a word, `_` is only a character.
_MARKUP = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|[\w+-]+:)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def markdown_summary(run: Run, group: str | None = None) -> str:
    entry = run.entry
    overview = () if group else entry.presentation.overview()
    notes = run.notes if group else [*entry.notes, *entry.routine_notes]
    paragraphs = [
        *([] if run.finished else [f"**{unfinished_mark(run)}**"]),
        *(f"**{_escape(failure)}**" for failure in run.failures),
        # A finding is about all the groups.
        *([] if group else _finding(entry)),
        *(_overview(overview, entry) if overview else _metrics(run, group)),
        *(f"Note: {_escape(note)}" for note in notes),
    ]
    return "\n\n".join(paragraphs) + "\n"


def markdown_table(table: Table) -> Iterator[str]:
    """Its paragraphs."""
    yield f"**{_escape(table.title)}**" + (f". {_escape(table.caption)}" if table.caption else "")
    yield _table(columns_of(table))


def _overview(tables: Sequence[Table], entry: RunEntry) -> Iterator[str]:
    for table in tables:
        yield from markdown_table(table)
    yield counts_line(entry)


def _finding(entry: RunEntry) -> Iterator[str]:
    yield _escape(plain(entry.finding.text))
    yield from (f"**Warning:** {_escape(plain(words))}" for words in entry.finding.warnings)


def _metrics(run: Run, group: str | None) -> Iterator[str]:
    for summary in summary_tables(run):
        columns = [summary.names]
        for metric in summary.headline:
            columns.append(summary.mean_and_interval(metric, metric.name + _arrow(metric)))
            if metric.worst_case:
                columns.append(summary.largest(metric, f"{metric.name}.max"))
        columns += [summary.count(name) for name in ("rows", "failed", "empty", "truncated")]
        if group in (None, *summary.names.cells):
            yield _table(columns, group)
        if ruined := [name for name in summary.ruined if group in (None, name)]:
            yield f"**{_escape(ruined_line(ruined))}**"
    yield (
        "Means, with 95% intervals in brackets. ↓ lower or ↑ higher is better; "
        "truncated: reached the token limit."
    )
    shown = dict.fromkeys(metric for own in summary_tables(run) for metric in own.headline)
    yield "\n".join(f"- {_escape(key_line(metric))}" for metric in shown)


def markdown_report(runs: Sequence[Run], tradeoff: Tradeoff | None) -> str:
    parts = [f"{paragraph}\n" for paragraph in _tradeoff(tradeoff)] if tradeoff else []
    parts += [f"### {_escape(str(run.path))}\n\n{markdown_summary(run)}" for run in runs]
    return "\n".join(parts)


def _tradeoff(tradeoff: Tradeoff) -> Iterator[str]:
    yield f"### {TITLE}"
    for comparison in tradeoff.comparisons:
        yield f"{_escape(comparison.title)}:"
        yield _table([names_column(comparison), *number_columns(comparison, _arrow)])
        yield from (f"**Warning:** {_escape(text)}" for text in comparison.warnings)
    yield from (f"**Warning:** {_escape(text)}" for text in tradeoff.warnings)
    yield from (f"Note: {_escape(text)}" for text in tradeoff.notes)
    if tradeoff.comparisons:
        yield _escape(LEGEND)


def _arrow(metric: Metric) -> str:
    return " ↓" if metric.better == "lower" else " ↑"


def _table(columns: Sequence[Column], group: str | None = None) -> str:
    rows = zip(*(column.cells for column in columns), strict=True)
    lines = [
        _row(column.header for column in columns),
        _row("---" if column.left else "---:" for column in columns),
        *(_row(cells) for cells in rows if group in (None, cells[0])),
    ]
    return "\n".join(lines)


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_escape, cells))} |"


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text)).translate(_ENTITIES)
