"""Tables that list works: finding them, and reading their lines."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from evalray.data.cells import further_cells, scalar_text, without_zero_decimals
from evalray.data.delimited import EXCEL_ERRORS
from evalray.data.formats import read_tables
from evalray.data.layouts import ID, ColumnMatcher, Field, Further, Records, columns_called, listed
from evalray.data.locations import (
    WORKBOOK_SUFFIXES,
    DataFile,
    find_files,
    is_local,
    suffix_of,
    tables_in,
    tell_unread,
)
from evalray.data.notices import holding, warn
from evalray.data.paths import Folder, names_of, parts_of
from evalray.data.source import Source
from evalray.errors import InputError

FILE = Field("file", ("file_name", "filename", "path", "file_path", "filepath"))
NO_TEXT = "beside the texts, with no column of text"
_ID = replace(ID, required=True)
_LIKELY_NAME = re.compile(r"title|catalog|metadata|works|books|index|list", re.IGNORECASE)
# What lies near the data is tried only within these bounds, so that passing over it is quick.
_FOLDERS_ABOVE = 2
_MOST_TRIED = 12
_MOST_BYTES = 4 << 20
_MOST_SLOW_BYTES = 1 << 20


@dataclass(frozen=True)
class Line:
    key: str
    """The path or id that it names."""
    origin: str
    cells: dict[str, str]


@dataclass(frozen=True)
class Listing:
    table: DataFile
    columns: frozenset[str]
    lines: list[Line]


def lists(read: Callable[[ColumnMatcher], Records], texts: Sequence[DataFile]) -> bool:
    """Whether a table has a column of files that names one of the texts."""
    names = {name for file in texts for name in names_of(file.name)}
    with suppress(InputError):
        records = read(ColumnMatcher([(FILE,)], {}))
        return any(_name_in(str(cells[FILE.name])) in names for _, cells in records)
    return False


def named_listing(location: str, source: Source, further: Further, *, by_id: bool) -> Listing:
    """The table that --titles names."""
    advice = "Give --titles one CSV, Excel, JSON or Parquet file."
    if not is_local(location) and "://" not in location:
        raise InputError(f"There is no file {location}. {advice}")
    table = find_files(location)[0]
    if not table.alone:
        raise InputError(f"{location} is not one file. {advice}")
    if by_id:
        # The table may call its ids as the data does, or plainly `id`.
        column = source.columns.get(ID.name)
        matcher = ColumnMatcher([(_ID,)], {ID.name: column} if column else {}, further)
        with holding():
            if column and not matcher.fits(partial(read_tables, table, _reading(table, source))):
                matcher = ColumnMatcher([(_ID,)], {}, further)
    else:
        matcher = _file_matcher(source, further, (_ID,))
    lines = list(_lines(table, source, matcher))
    if lines and not _describes(matcher):
        raise InputError(
            f"{table.name} has no column {source.columns.get('title') or 'title'!r}. Its columns "
            f"are: {listed(sorted(matcher.columns))}. Name one with --column title=NAME."
        )
    return Listing(table, matcher.columns, lines)


def found_listings(folder: Folder, source: Source, further: Further) -> list[Listing]:
    """The tables in or beside the data that describe one of its files; the nearest only."""
    names = {name for file in folder.texts for name in names_of(file.name)}
    listings, unread, nearest = [], [], _FOLDERS_ABOVE
    for table, distance in _candidates(folder):
        if distance > nearest:
            break
        matcher = _file_matcher(source, further)
        try:
            with holding() as held:
                lines = list(_lines(table, source, matcher))
        except InputError as error:
            lines = []
            if matcher.columns or "title" in table.name.lower():
                warn(f"No titles are taken from {table.name}. {error}", "tables that are not used")
        if distance > 1:  # so far away, a bare name may be anybody's
            lines = [line for line in lines if len(parts_of(line.key)) > 1]
        is_related = any(_name_in(line.key) in names for line in lines)
        if is_related and _describes(matcher):
            listings.append(Listing(table, matcher.columns, lines))
            nearest = distance
            for notice in held:
                warn(*notice)
        elif not table.alone:
            unread.append(table)
    tell_unread(unread, NO_TEXT)
    return listings


def _describes(matcher: ColumnMatcher) -> bool:
    return any(columns_called(names, list(matcher.columns)) for names in matcher.further.values())


def _candidates(folder: Folder) -> Iterator[tuple[DataFile, int]]:
    yield from ((table, 0) for table in folder.tables)
    if not folder.is_local:
        return
    inside = {os.path.realpath(table.path) for table in folder.tables}
    root = Path(folder.root)
    for distance, place in enumerate([root, *root.parents[:_FOLDERS_ABOVE]]):
        tables = sorted(tables_in(place), key=lambda table: not _LIKELY_NAME.search(table.name))
        for table in tables[:_MOST_TRIED]:
            if os.path.realpath(table.path) not in inside and _is_small(table):
                yield replace(table, name="../" * distance + table.name), distance


def _is_small(table: DataFile) -> bool:
    suffix = suffix_of(table.name)
    # A .json file is read to its end before its columns are known.
    is_slow = suffix in {*WORKBOOK_SUFFIXES, ".json"} or not table.name.lower().endswith(suffix)
    with suppress(OSError):
        if Path(table.path).stat().st_size <= (_MOST_SLOW_BYTES if is_slow else _MOST_BYTES):
            return True
    if "title" in table.name.lower():
        warn(f"{table.name} is too large to be tried unasked. To use it, pass it as --titles.")
    return False


def _file_matcher(source: Source, further: Further, *others: tuple[Field]) -> ColumnMatcher:
    named = {FILE.name: column} if (column := source.columns.get(FILE.name)) else {}
    return ColumnMatcher([(FILE,), *others], named, further)


def _reading(table: DataFile, source: Source) -> Source:
    """The flags that choose a part of the data do not describe this table."""
    return Source(table.path, encoding=source.encoding)


def _lines(table: DataFile, source: Source, matcher: ColumnMatcher) -> Iterator[Line]:
    for origin, cells in read_tables(table, _reading(table, source), matcher):
        key = without_zero_decimals(scalar_text(cells.get(FILE.name, cells.get(ID.name))))
        texts = further_cells(cells, matcher.further, origin)
        texts = {name: text for name, text in texts.items() if text not in EXCEL_ERRORS}
        if key:
            yield Line(key, origin, texts)
        elif texts:
            warn(f"{origin} does not say which work it is about.", "lines that name no work")


def _name_in(path: str) -> str:
    return "".join(parts_of(path)[-1:])
