"""Opening one file and handing it to the reader of its format."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, BinaryIO

from evalray.data import locations, source
from evalray.data.decoding import decode, refuse_other_formats
from evalray.data.delimited import read_delimited, starts_with_header
from evalray.data.json_records import read_json
from evalray.data.layouts import ID, TEXT, ColumnMatcher, Records
from evalray.data.locations import DataFile
from evalray.data.markup import docx_text, epub_text, html_text
from evalray.data.pdf import pdf_text
from evalray.data.plain_text import joined
from evalray.data.source import Source
from evalray.data.unpacking import check_archive, open_seekable, open_unpacked
from evalray.data.workbook import load_sheets, read_sheet
from evalray.errors import InputError, describe

# Parquet, a few rows at a time.

_BATCH_ROWS = 64  # a row may be a whole book
_BYTES_PER_ITEM = 8


def read_parquet(file: DataFile, matcher: ColumnMatcher) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_seekable(file) as stream:
        try:
            table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            matcher.choose(table.schema_arrow.names, file.name)
            columns, unread = sorted(matcher.used), dict.fromkeys(table.schema_arrow.names)
            largest = max(_unpacked_sizes(table.metadata, columns, file.name), default=0)
            # A file holds a repeated cell once, and a batch holds it once for each row.
            rows = _BATCH_ROWS if largest <= source.ROW_CHARACTERS else 1
            batches = table.iter_batches(rows, columns=columns, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                origin = f"{file.name}, row {number}"
                cells = matcher.cells(unread | record, origin)
                for field, cell in cells.items():
                    if isinstance(cell, str | bytes) and len(cell) > source.ROW_CHARACTERS:
                        raise source.too_long(f"{origin}: '{field}'", "Split it into several rows.")
                yield origin, cells
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise InputError(
                f"{file.name} is not a whole Parquet file. Copy or download it again. "
                f"({describe(error)})"
            ) from error


def _unpacked_sizes(metadata: Any, columns: Collection[str], name: str) -> Iterator[int]:
    """Of each column in each row group. Arrow unpacks a page whole, so the footer has to tell."""
    paths = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    used = [i for i, path in enumerate(paths) if path in columns or path.split(".")[0] in columns]
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for part in map(group.column, used):
            # The equal items of a list take no room until they are read.
            items = part.num_values - group.num_rows
            size = max(part.total_uncompressed_size, _BYTES_PER_ITEM * items)
            if size > source.most_unpacked(part.total_compressed_size):
                what = f"The column {part.path_in_schema!r} of {name}"
                raise source.unpacks_too_far(what, "save it without compression")
            yield size


_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_WEB_PAGE_START = re.compile(r"\s*<(!doctype html|html)", re.IGNORECASE)
_BOOKS = {".pdf": pdf_text, ".epub": epub_text, ".docx": docx_text}
_ZIP = b"PK\x03\x04"
_ONE_DOCUMENT = "A text file is one document: split it into a folder of files."


def read_file(file: DataFile, source: Source, matcher: ColumnMatcher) -> Records:
    try:
        yield from _read(file, source, matcher)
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
        records = _document(_book_text(file, suffix), file.name, matcher)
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
            records = _document(
                html_text(whole, file.name) if is_html else whole, file.name, matcher
            )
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


def _document(text: str, name: str, matcher: ColumnMatcher) -> Records:
    fields = matcher.choose([TEXT.name], f"{name}, a text file,")
    cells: dict[str, object] = dict.fromkeys(fields, text)
    if not matcher.numbers_rows:
        cells[ID.name] = name
    yield name, cells
