"""Opening one file and handing it to the reader of its format."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import BinaryIO

from evalray.data import locations
from evalray.data.decoding import decode, refuse_other_formats
from evalray.data.delimited import HEADER_SEARCH_LINES, read_delimited, starts_with_header
from evalray.data.json_records import read_json
from evalray.data.layouts import ID, TEXT, ColumnMatcher, Records, further_key
from evalray.data.locations import DataFile
from evalray.data.markup import docx_text, epub_text, html_text
from evalray.data.metadata import Metadata, book_metadata, html_metadata, own_metadata
from evalray.data.parquet import read_parquet
from evalray.data.pdf import pdf_text
from evalray.data.plain_text import joined
from evalray.data.source import Source
from evalray.data.unpacking import check_archive, open_seekable, open_unpacked
from evalray.data.workbook import first_rows, load_sheets, read_sheet
from evalray.errors import InputError, describe

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_WEB_PAGE_START = re.compile(r"\s*<(!doctype html|html)", re.IGNORECASE)
_BOOKS = {".pdf": pdf_text, ".epub": epub_text, ".docx": docx_text}
_ZIP = b"PK\x03\x04"
_ONE_DOCUMENT = "A text file is one document: split it into a folder of files."


def read_file(file: DataFile, source: Source, matcher: ColumnMatcher) -> Records:
    with _explained(file):
        yield from _read(file, source, matcher)


def read_tables(file: DataFile, source: Source, matcher: ColumnMatcher) -> Records:
    """Like `read_file`, but with every sheet that fits, and quick to give up if none does."""
    suffix = locations.suffix_of(file.name)
    if suffix not in locations.WORKBOOK_SUFFIXES:
        yield from read_file(file, source, matcher)
        return
    with _explained(file), _opened(file, suffix) as stream:
        tops = {k: v for k, v in first_rows(stream, HEADER_SEARCH_LINES).items() if any(v)}
        parts = [replace(source, split=title) for title in tops]
        parts = [one for one in parts if matcher.fits(partial(read_sheet, tops, file.name, one))]
        sheets = load_sheets(stream, file.name) if parts else tops
    for part in parts or [source]:
        yield from read_sheet(sheets, file.name, part, matcher)


@contextmanager
def _explained(file: DataFile) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {file.name}: {error.strerror or describe(error)}") from error


def _read(file: DataFile, source: Source, matcher: ColumnMatcher) -> Records:
    suffix = locations.suffix_of(file.name)
    is_html = suffix in locations.HTML_SUFFIXES

    def chunks() -> Iterator[str]:
        with open_unpacked(file) as stream:
            yield from decode(stream, file.name, source.encoding, is_html=is_html)

    with open_unpacked(file) as stream:
        magic = stream.read(32)
    if magic.startswith(b"%PDF-"):
        suffix = ".pdf"
    elif not magic.startswith(_ZIP) or suffix not in {*_BOOKS, *locations.WORKBOOK_SUFFIXES}:
        refuse_other_formats(magic, file.name)
    if suffix in locations.UNREADABLE_SUFFIXES:
        raise InputError(f"{file.name}: {suffix} files cannot be read. Save it as CSV or text.")

    if suffix in locations.WORKBOOK_SUFFIXES:
        with _opened(file, suffix) as stream:
            sheets = load_sheets(stream, file.name)
        yield from read_sheet(sheets, file.name, source, matcher)
        return
    if suffix in _BOOKS:
        stated = partial(_book_metadata, file, suffix)
        records = _document(_book_text(file, suffix), file.name, matcher, stated)
    elif suffix in locations.PARQUET_SUFFIXES or magic.startswith(b"PAR1\x15"):
        records = read_parquet(file, matcher)
    else:
        rest = chunks()
        start = next(rest, "")
        text = chain([start], rest)
        is_delimited = suffix in locations.DELIMITED_SUFFIXES
        may_be_table = file.alone and not is_html and not locations.is_code(suffix)
        if (is_delimited or suffix in locations.JSON_SUFFIXES) and _WEB_PAGE_START.match(start):
            raise InputError(f"{file.name} is a web page, not data. Download the raw file.")
        if suffix in locations.JSON_SUFFIXES or (may_be_table and _JSON_START.match(start)):
            may_wrap = suffix not in locations.JSON_LINES_SUFFIXES
            yield from read_json(chunks, file.name, matcher, source.split, may_wrap=may_wrap)
            return
        # Excel saves tab-separated tables as .txt.
        if is_delimited or source.header or (may_be_table and starts_with_header(start, matcher)):
            records = read_delimited(text, file.name, matcher, source.header)
        else:
            whole = joined(text, file.name, _ONE_DOCUMENT)
            shown = html_text(whole, file.name) if is_html else whole
            stated = partial(html_metadata, whole) if is_html else partial(dict)
            records = _document(shown, file.name, matcher, stated)
    if source.split is not None:
        raise InputError(f"{file.name} has no splits. Leave out --split.")
    yield from records


@contextmanager
def _opened(file: DataFile, suffix: str) -> Iterator[BinaryIO]:
    with open_seekable(file) as stream:
        try:
            if suffix != ".pdf":
                check_archive(stream, file.name)
            yield stream
        except InputError:
            raise
        except Exception as error:  # each library has its own, and raises those of what it calls
            raise InputError(
                f"{file.name} is not a whole {suffix} file. Copy or save it again. "
                f"({describe(error)})"
            ) from error


def _book_text(file: DataFile, suffix: str) -> str:
    with _opened(file, suffix) as stream:
        text = joined(_BOOKS[suffix](stream, file.name), file.name, _ONE_DOCUMENT).strip()
    if not text:
        raise InputError(f"{file.name} has no text. If its pages are pictures, run OCR on them.")
    return text


def _book_metadata(file: DataFile, suffix: str) -> Metadata:
    with open_seekable(file) as stream:
        return book_metadata(stream, suffix)


def _document(
    text: str, name: str, matcher: ColumnMatcher, stated: Callable[[], Metadata]
) -> Records:
    fields = matcher.choose([TEXT.name], f"{name}, a text file,")
    cells: dict[str, object] = dict.fromkeys(fields, text)
    if not matcher.numbers_rows:
        cells[ID.name] = name
    if matcher.further:
        own = own_metadata(text, stated(), name)
        cells |= {further_key(key): own[key] for key in own if matcher.further.get(key)}
    yield name, cells
