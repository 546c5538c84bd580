"""Excel's workbooks. A sheet is read as the CSV file that it would be saved as."""

import csv
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime, time
from functools import partial
from itertools import chain, islice
from typing import Any, BinaryIO

from evalray.data.delimited import read_lines
from evalray.data.layouts import ColumnMatcher, Records
from evalray.data.notices import warn
from evalray.data.source import Source
from evalray.errors import InputError

Sheet = list[list[str]]


def load_sheets(stream: BinaryIO, name: str) -> dict[str, Sheet]:
    """Those that are not empty. A formula gives the value that was saved with it."""
    import openpyxl

    # It warns of the styles and extensions that it would lose on saving.
    with (
        warnings.catch_warnings(action="ignore"),
        closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book,
        closing(openpyxl.load_workbook(stream, read_only=True)) as written,
    ):
        sheets = {sheet.title: list(_rows(sheet)) for sheet in book.worksheets}
        for sheet in written.worksheets:
            if cell := next(_unsaved_formulas(sheet, book[sheet.title]), None):
                raise InputError(
                    f"{name}, sheet {sheet.title!r}: the formula in {cell} has no saved value. "
                    "Open the workbook in a spreadsheet program, and save it again."
                )
    return {title: rows for title, rows in sheets.items() if any(rows)}


def first_rows(stream: BinaryIO, count: int) -> dict[str, Sheet]:
    """The top of each sheet, which is far quicker to read than the whole."""
    import openpyxl

    with (
        warnings.catch_warnings(action="ignore"),
        closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book,
    ):
        return {sheet.title: list(islice(_rows(sheet), count)) for sheet in book.worksheets}


def read_sheet(
    sheets: dict[str, Sheet], name: str, source: Source, matcher: ColumnMatcher
) -> Records:
    """The one that --split names, or else the one whose columns fit."""

    def read(title: str, matcher: ColumnMatcher) -> Records:
        place = f"{name}, sheet {title!r}" if len(sheets) > 1 else name
        return read_lines(_lines(sheets[title]), place, matcher, source.header, ",")

    if source.split in sheets:
        return read(source.split, matcher)
    fitting = [title for title in sheets if matcher.fits(partial(read, title))]
    if source.split is not None or len(fitting) > 1:
        raise InputError(
            f"{name} has the sheets {', '.join(map(repr, sheets))}. Choose with --split NAME."
        )
    if not sheets:
        return iter(())
    title = next(iter(fitting or sheets))
    if fitting and (others := [repr(other) for other in sheets if other != title]):
        warn(
            f"{name}: the sheet {title!r} is read, and not {', '.join(others)}.",
            "workbooks with sheets that are not read",
        )
    return read(title, matcher)


def _unsaved_formulas(written: Any, saved: Any) -> Iterator[str]:
    written.reset_dimensions()
    for cell, result in zip(
        *(chain.from_iterable(one.rows) for one in (written, saved)), strict=True
    ):
        # A result that is an empty text keeps its type.
        if cell.data_type == "f" and result.value is None and result.data_type == "n":
            yield cell.coordinate


def _rows(sheet: Any) -> Iterator[list[str]]:
    # Many writers state a wrong size, which would cut rows off.
    sheet.reset_dimensions()
    for row in sheet.iter_rows():
        width = max((at for at, cell in enumerate(row, 1) if cell.value is not None), default=0)
        yield list(map(_text, row[:width]))


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    match value := cell.value:
        case None:
            return ""
        case str():
            return str(unescape(value)).replace("\r\n", "\n").replace("\r", "\n")
        case bool():
            return str(value).lower()
        case int() | float() if cell.number_format.endswith("%"):
            return f"{100 * value:.15g}%"
        case float():
            return f"{value:.15g}"  # as many digits as Excel shows
        case datetime() if value.time() == time():
            return str(value.date())
        case _:
            return str(value)


def _lines(rows: Sequence[list[str]]) -> Iterator[str]:
    width = max(map(len, rows))
    for cells in rows:
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(cells + [""] * (width - len(cells)))
        yield line.getvalue()
