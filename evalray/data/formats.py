"""Opening one file and handing it to the reader of its format."""

import gzip
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

from evalray.data import limits, locations
from evalray.data.decoding import decode
from evalray.data.delimited import read_delimited, starts_with_header
from evalray.data.json_records import read_json
from evalray.data.layouts import ID, TEXT, ColumnMatcher, Records
from evalray.data.locations import DataFile
from evalray.data.source import Source
from evalray.data.unpacking import open_unpacked
from evalray.errors import InputError, describe

_PARQUET_BATCH_ROWS = 64  # a row may be a whole book
_UNREADABLE = {
    b"%PDF-": "a PDF. Extract its text to a .txt file",
    b"PK\x03\x04": "an Excel, Word or zip file. Save it as CSV or plain text, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or plain text",
    b"{\\rtf": "a rich-text file. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run 'git lfs pull'",
}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_WEB_PAGE_START = re.compile(r"\s*<(!doctype html|html)", re.IGNORECASE)


def read_file(file: DataFile, source: Source, matcher: ColumnMatcher) -> Records:
    try:
        yield from _read(file, source, matcher)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(
            f"{file.name} is a gzip file that is cut short or damaged. Copy or download it again."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read {file.name}: {error.strerror or describe(error)}") from error


def _read(file: DataFile, source: Source, matcher: ColumnMatcher) -> Records:
    def chunks() -> Iterator[str]:
        with open_unpacked(file) as stream:
            yield from decode(stream, file.name, source.encoding)

    suffix = locations.suffix_of(file.name)
    with open_unpacked(file) as stream:
        magic = stream.read(32)
    for signature, problem in _UNREADABLE.items():
        if magic.startswith(signature):
            raise InputError(f"{file.name} is {problem}.")
    if suffix in locations.UNREADABLE_SUFFIXES:
        raise InputError(f"{file.name}: {suffix} files cannot be read. Save it as CSV or text.")

    if suffix in locations.PARQUET_SUFFIXES or magic.startswith(b"PAR1\x15"):
        records = _read_parquet(file, matcher)
    else:
        rest = chunks()
        start = next(rest, "")
        text = chain([start], rest)
        is_delimited = suffix in locations.DELIMITED_SUFFIXES
        if (is_delimited or suffix in locations.JSON_SUFFIXES) and _WEB_PAGE_START.match(start):
            raise InputError(f"{file.name} is a web page, not data. Download the raw file.")
        if suffix in locations.JSON_SUFFIXES or (file.alone and _JSON_START.match(start)):
            may_wrap = suffix not in locations.JSON_LINES_SUFFIXES
            yield from read_json(chunks, file.name, matcher, source.split, may_wrap=may_wrap)
            return
        # Excel saves tab-separated tables as .txt.
        if is_delimited or source.header or (file.alone and starts_with_header(start, matcher)):
            records = read_delimited(text, file.name, matcher, source.header)
        else:
            records = _read_text(text, file.name, matcher)
    if source.split is not None:
        raise InputError(f"{file.name} has no splits. Leave out --split.")
    yield from records


def _read_text(chunks: Iterator[str], name: str, matcher: ColumnMatcher) -> Records:
    parts, size = [], 0
    for chunk in chunks:
        parts.append(chunk)
        if (size := size + len(chunk)) > limits.TEXT_FILE_CHARACTERS:
            raise InputError(
                f"{name} is longer than the limit of {limits.TEXT_FILE_CHARACTERS:,} characters. "
                "A text file is one document: split it into a folder of files."
            )
    text = "".join(parts)
    parts.clear()
    fields = matcher.choose([TEXT.name], f"{name}, a text file,")
    cells: dict[str, object] = dict.fromkeys(fields, text)
    if not matcher.numbers_rows:
        cells[ID.name] = name
    yield name, cells


def _read_parquet(file: DataFile, matcher: ColumnMatcher) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_unpacked(file) as stream:
        try:
            table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            chosen = matcher.choose(table.schema_arrow.names, file.name)
            _check_unpacked(table.metadata, chosen.values(), file.name)
            batches = table.iter_batches(
                _PARQUET_BATCH_ROWS, columns=sorted(set(chosen.values())), use_threads=False
            )
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                origin = f"{file.name}, row {number}"
                cells = {field: record[column] for field, column in chosen.items()}
                for field, cell in cells.items():
                    if isinstance(cell, str | bytes) and len(cell) > limits.ROW_CHARACTERS:
                        raise limits.too_long(f"{origin}: '{field}'", "Split it into several rows.")
                yield origin, cells
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise InputError(
                f"{file.name} is not a whole Parquet file. Copy or download it again. "
                f"({describe(error)})"
            ) from error


def _check_unpacked(metadata: Any, columns: Collection[str], name: str) -> None:
    """Arrow unpacks a page whole, so the footer has to tell beforehand."""
    paths = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    used = [i for i, path in enumerate(paths) if path in columns or path.split(".")[0] in columns]
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for part in map(group.column, used):
            if part.total_uncompressed_size > limits.most_unpacked(part.total_compressed_size):
                what = f"The column {part.path_in_schema!r} of {name}"
                raise limits.unpacks_too_far(what, "save it without compression")
