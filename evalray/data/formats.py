"""Opening one file and handing it to the reader of its format."""

import gzip
import re
import zlib
from collections.abc import Iterator
from itertools import chain

from evalray.data import locations
from evalray.data.decoding import decode, refuse_other_formats
from evalray.data.delimited import read_delimited, starts_with_header
from evalray.data.json_records import read_json
from evalray.data.layouts import ID, TEXT, ColumnMatcher, Records
from evalray.data.locations import DataFile
from evalray.data.parquet import read_parquet
from evalray.data.plain_text import joined
from evalray.data.source import Source
from evalray.data.unpacking import open_unpacked
from evalray.errors import InputError, describe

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
    refuse_other_formats(magic, file.name)
    if suffix in locations.UNREADABLE_SUFFIXES:
        raise InputError(f"{file.name}: {suffix} files cannot be read. Save it as CSV or text.")

    if suffix in locations.PARQUET_SUFFIXES or magic.startswith(b"PAR1\x15"):
        records = read_parquet(file, matcher)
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
    text = joined(chunks, name, "A text file is one document: split it into a folder of files.")
    fields = matcher.choose([TEXT.name], f"{name}, a text file,")
    cells: dict[str, object] = dict.fromkeys(fields, text)
    if not matcher.numbers_rows:
        cells[ID.name] = name
    yield name, cells
