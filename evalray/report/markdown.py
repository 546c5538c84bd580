"""A run's summary in Markdown, for a pull request or a data set's card."""

import re
from collections.abc import Iterable

from evalray.report.run import Run
from evalray.report.tables import one_line
from evalray.report.terminal import SummaryColumns, unfinished_mark

# Also what would become a link, a mention or an emoji. Inside a word, `_` is only a character.
_MARKUP = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|[\w+-]+:)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def markdown_summary(run: Run, group: str | None = None) -> str:
    summary = SummaryColumns(run)
    columns = [summary.names]
    for metric in summary.headline:
        arrow = "↓" if metric.better == "lower" else "↑"
        columns.append(summary.mean_and_interval(metric, f"{metric.name} {arrow}"))
        if metric.worst_case:
            columns.append(summary.largest(metric, f"{metric.name}.max"))
    columns += [summary.count(name) for name in ("rows", "failed", "empty", "truncated")]
    rows = zip(*(column.cells for column in columns), strict=True)
    table = [
        _row(column.header for column in columns),
        _row("---" if column.left else "---:" for column in columns),
        *(_row(cells) for cells in rows if group in (None, cells[0])),
    ]
    paragraphs = [
        *([] if run.finished else [f"**{unfinished_mark(run)}**"]),
        "\n".join(table),
        "Means, with 95% intervals in brackets. ↓ lower or ↑ higher is better; "
        "truncated: reached the token limit.",
        *(f"Note: {_escape(note)}" for note in run.summary["notes"]),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_escape, cells))} |"


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text)).translate(_ENTITIES)
