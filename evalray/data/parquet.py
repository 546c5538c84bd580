"""Parquet, read a few rows at a time."""

from collections.abc import Collection, Iterator
from typing import Any

from evalray.data import source
from evalray.data.layouts import ColumnMatcher, Records
from evalray.data.locations import DataFile
from evalray.data.unpacking import open_seekable
from evalray.errors import InputError, describe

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
