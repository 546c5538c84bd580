"""CSV and its relatives, as spreadsheets and people write them."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

from evalray._util.terminal import format_count
from evalray.data import source
from evalray.data.layouts import ColumnMatcher, Records
from evalray.data.notices import warn
from evalray.errors import InputError

_DELIMITERS = ",\t;|"
# A lone surrogate splits nothing, so the cells of a one-column file may hold bare commas.
_NO_DELIMITER = "\udfff"
HEADER_SEARCH_LINES = 50
_TITLE_LINES = 4
_HEADER_MAX_CHARS = 1 << 16
_SEPARATOR_LINE = re.compile(r'"?sep=([^\w "\n])"?[,;\t]*\n?', re.IGNORECASE)
_NO_TITLE = re.compile(rf"```\w*\n|{_SEPARATOR_LINE.pattern}", re.IGNORECASE)
_COLUMN_NAME = re.compile(r"([A-Za-z_][\w.-]*)?", re.ASCII)
_EXCEL_CELL_CHARS = 32_767
EXCEL_ERRORS = {"#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#N/A", "#ERROR!"}
_QUOTING = 'Put double quotes round a cell that holds separators or quotes, and write " as "".'


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))

    @property
    def width(self) -> int:
        """Up to the last name: spreadsheets add empty columns on the right."""
        return max((index for index, name in enumerate(self.names, 1) if name), default=0)

    @property
    def spaced(self) -> bool:
        """Typed by hand as `id, text`, so the space after a separator is no part of a cell."""
        first, *others = self.cells
        return bool(others) and first == first.lstrip() and all(c[:1] == " " for c in others)


def starts_with_header(text: str, matcher: ColumnMatcher) -> bool:
    """Whether a file that is not named like a table is one all the same."""
    line = text.partition("\n")[0]
    headers = (_Header(0, delimiter, _split(line, delimiter)) for delimiter in _DELIMITERS)
    return any(
        header.filled > 1
        and (header.delimiter == "\t" or " " not in line)
        and matcher.recognised(header.names)
        for header in headers
    )


def read_delimited(
    chunks: Iterator[str], name: str, matcher: ColumnMatcher, given: Sequence[str] = ()
) -> Records:
    """`given` names the columns of a file that has no header."""
    return read_lines(_lines(chunks, name), name, matcher, given, _DELIMITERS)


def read_lines(
    lines: Iterator[str], name: str, matcher: ColumnMatcher, given: Sequence[str], delimiters: str
) -> Records:
    csv.field_size_limit(2**31 - 1)
    top = _top(lines)
    header = (
        _given_header(top, given, delimiters) if given else _find_header(top, matcher, delimiters)
    )
    if header is None:
        return
    names = header.names
    matcher.choose(names, name)
    above = top[: max(header.line, 0)]
    if titles := sum(_is_filled(line) and not _NO_TITLE.fullmatch(line) for line in above):
        warn(
            f"{name}: the header is on line {header.line + 1}. Not read as data: "
            f"{format_count(titles, 'line')} above it.",
            "files with lines above the header",
        )
    width = header.width
    body = chain(top[header.line + 1 :], lines)
    has_warned = False
    for origin, cells in _parse(body, header, name):
        if all(not cell or cell.isspace() for cell in cells):
            continue
        if cells == ["```"] and top[0].startswith("```"):  # pasted from a chat
            continue
        if cells == header.cells and header.filled > 1:  # files joined end to end
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{origin} has {len(cells)} cell(s), but the header has {len(names)}. "
                f"Complete or remove the row. {_QUOTING}"
            )
        record: dict[str, Any] = matcher.cells(dict(zip(names, cells, strict=False)), origin)
        has_warned = has_warned or _warn_of_damage(record, origin)
        yield origin, record


def _warn_of_damage(record: Mapping[str, str], origin: str) -> bool:
    """Whether a spreadsheet seems to have spoilt a cell, which nothing here can undo."""
    for field, cell in record.items():
        if len(cell) == _EXCEL_CELL_CHARS:
            sign = f"has {_EXCEL_CELL_CHARS:,} characters, where Excel cuts a cell off"
        elif cell[:1] == "#" and cell in EXCEL_ERRORS:
            sign = f"is {cell}, which a spreadsheet leaves where a formula fails"
        else:
            continue
        warn(
            f"{origin}: '{field.strip()}' {sign}. Check such cells against the original data.",
            "files that a spreadsheet may have spoilt",
        )
        return True
    return False


def _lines(chunks: Iterator[str], name: str) -> Iterator[str]:
    pending: list[str] = []
    number, size = 1, 0
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        # Only a line that began in an earlier chunk can be too long.
        if size + len(whole[0] if whole else rest) > source.ROW_CHARACTERS:
            raise source.too_long(f"{name}, line {number}", "Check that the file is a table.")
        for line in whole:
            yield "".join([*pending, line, "\n"])
            pending.clear()
        pending.append(rest)
        number, size = number + len(whole), len(rest) + (0 if whole else size)
    if last := "".join(pending):
        yield last


def _top(lines: Iterator[str]) -> list[str]:
    """The lines among which the header is sought."""
    top, size = [], 0
    for line in lines:
        top.append(line)
        size += len(line)
        if len(top) == HEADER_SEARCH_LINES or size > source.ROW_CHARACTERS:
            break
    return top


def _is_filled(line: str) -> bool:
    return bool(line.strip(_DELIMITERS + '" \n'))


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:_HEADER_MAX_CHARS].rstrip("\n")], delimiter=delimiter), [])
    # A space before the opening quote hides it from the parser.
    return [re.sub(r'^( +)"(.*)" *$', r"\1\2", cell) for cell in cells]


def _given_header(top: list[str], names: Sequence[str], delimiters: str) -> _Header:
    """With the delimiter that gives the most rows a cell for each name."""
    if top and (declared := _SEPARATOR_LINE.fullmatch(top[0])):
        return _Header(0, declared[1], list(names))

    def fitting(delimiter: str) -> int:
        rows = csv.reader(top, delimiter=delimiter)
        return sum(len(cells) >= len(names) and not any(cells[len(names) :]) for cells in rows)

    # In a tie: prose holds commas more often than it holds tabs.
    return _Header(-1, max(delimiters, key=lambda one: (fitting(one), one == "\t")), list(names))


def _find_header(top: list[str], matcher: ColumnMatcher, delimiters: str) -> _Header | None:
    """The line that names the most known columns; failing that, the likeliest one to report."""
    first = 0
    if top and (declared := _SEPARATOR_LINE.fullmatch(top[0])):
        delimiters, first = declared[1], 1
    filled = [line for line in range(first, len(top)) if _is_filled(top[line])]
    readings = [[_Header(line, d, _split(top[line], d)) for line in filled] for d in delimiters]
    # A table below shows that a lone word such as "Content" is a title, not a column.
    tables = [
        row
        for rows in readings
        for row, below in pairwise(rows[: _TITLE_LINES + 2])
        if 1 < row.width == below.width and all(map(_COLUMN_NAME.fullmatch, row.cells))
    ]
    best, best_rank = None, (0, 0, 0)
    for rows in readings:
        widest_above = 0
        for index, row in enumerate(rows):
            known = matcher.recognised(row.names)
            if len(row.cells) == 1:
                plausible = index <= _TITLE_LINES and not tables
            else:
                # Title rows are narrower than the table. Below a row as wide as itself, a line
                # that happens to hold a word like "article" is data.
                plausible = row.width > widest_above or known == row.filled
            rank = (known, row.width, len(row.cells))
            if known and plausible and rank > best_rank:
                best, best_rank = row, rank
            widest_above = max(widest_above, row.width)
            if top[row.line].count('"') % 2:  # the lines that follow are inside a cell
                break
    if best or not filled:
        return best
    return min(tables, key=lambda row: row.line, default=None) or max(
        (rows[0] for rows in readings), key=lambda row: row.width
    )


def _parse(lines: Iterator[str], header: _Header, name: str) -> Iterator[tuple[str, list[str]]]:
    """Each row's cells, numbered as a spreadsheet shows them."""
    consumed: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        for line in lines:
            size = len(line) + (size if consumed else 0)
            if size - line.endswith("\n") > source.ROW_CHARACTERS:
                raise source.too_long(origin, f"A quote may not be closed. {_QUOTING}")
            consumed.append(line)
            yield line

    width = len(header.cells)
    delimiter = header.delimiter if width > 1 else _NO_DELIMITER
    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=header.spaced, strict=True)
    row = line = header.line + 2
    while True:
        origin = f"{name}, row {row}" + (f" (line {line})" if line != row else "")
        # Many TSV files never quote: a line is a row, and a quote is just a character.
        try:
            cells = next(reader, None)
            broken = delimiter == "\t" and len(consumed) > 1 and _all_rows(consumed, width)
        except csv.Error as error:
            cells = consumed[0].rstrip("\n").split("\t")
            unquoted = delimiter == "\t" and len(consumed) == 1 and "end of data" not in str(error)
            broken = not unquoted
        if broken:
            raise InputError(f"{origin} has a quote that is not closed properly. {_QUOTING}")
        if cells is None:
            return
        yield origin, cells
        row, line = row + 1, line + len(consumed)
        consumed.clear()


def _all_rows(lines: list[str], width: int) -> bool:
    return all(line.count("\t") == width - 1 for line in lines)
