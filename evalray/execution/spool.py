"""The input, read once into a temporary file, so that any shard can be fetched in flat memory."""

import hashlib
import json
import tempfile
import threading
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, Self

import pyarrow as pa

from evalray.errors import EvalrayError

_CHUNK = 64


class StagedInput:
    def __init__(self, rows: Iterable[Mapping[str, Any]], schema: pa.Schema) -> None:
        self.rows = 0
        # It has no name, so not even `kill -9` leaves it behind.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        content, remaining = hashlib.sha256(), iter(rows)
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        try:
            with pa.ipc.new_file(self._file, schema, options=options) as writer:
                while chunk := list(islice(remaining, _CHUNK)):
                    content.update(json.dumps(chunk, sort_keys=True).encode())
                    writer.write_batch(pa.RecordBatch.from_pylist(chunk, schema))
                    self.rows += len(chunk)
        except BaseException as error:
            self._file.close()
            if isinstance(error, OSError):
                raise EvalrayError(
                    f"Cannot copy the input to {tempfile.gettempdir()}: {error.strerror or error}. "
                    "Point TMPDIR at a folder with room."
                ) from None
            raise
        self.digest = content.hexdigest()[:16]
        self._reader = pa.ipc.open_file(
            self._file, options=pa.ipc.IpcReadOptions(use_threads=False)
        )

    def shard(self, index: int, size: int) -> pa.Table:
        start, end = index * size, min((index + 1) * size, self.rows)
        with self._lock:
            chunks = [
                self._reader.get_batch(at) for at in range(start // _CHUNK, -(-end // _CHUNK))
            ]
        # `take` copies; a slice would carry its whole chunk to the worker.
        first = start % _CHUNK
        return pa.Table.from_batches(chunks).take(pa.array(range(first, first + end - start)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
