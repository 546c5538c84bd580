"""Cutting the input into shards, and the driver's record of which ones are saved."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import IO, Any, Self

import pyarrow as pa

from evalray.errors import EvalrayError, InputError
from evalray.runs import RunWriter
from evalray.suites.base import Suite

logger = logging.getLogger(__name__)

# A suite estimates a minute's work, which is cut into so many shards. On a slower machine fewer of
# them share the model's batch, so that little is ever unsaved: see `ShardWindow`.
SHARDS_A_MINUTE = 8
# A small run is still cut up, so that several workers can share it.
_FEWEST_ROWS, _ENOUGH_SHARDS = 32, 8
_CHUNK = 64
# The key, in a shard's metadata, of how many of its samples were taken from each earlier run.
_REUSED = b"evalray.reused"
Key = tuple[str, str]


def choose_shard_size(rows: int, rows_a_minute: int) -> int:
    most = max(1, rows_a_minute // SHARDS_A_MINUTE)
    size = min(most, max(_FEWEST_ROWS, -(-rows // _ENOUGH_SHARDS)))
    # Shards of even size.
    return -(-rows // -(-rows // size))


def _write_tables(file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write a temporary Arrow file with a record batch for each table."""
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    try:
        with pa.ipc.new_file(file, schema, options=options) as writer:
            for table in tables:
                writer.write_table(table.combine_chunks())
    except OSError as error:
        raise EvalrayError(
            f"Cannot copy the input to {tempfile.gettempdir()}: {error.strerror or error}. "
            "Point TMPDIR at a folder with room."
        ) from None


class StagedInput:
    """The input, read once into a temporary file, so that any shard can be fetched from disk."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], schema: pa.Schema) -> None:
        self.rows, content, remaining = 0, hashlib.sha256(), iter(rows)

        def chunks() -> Iterator[pa.Table]:
            while chunk := list(islice(remaining, _CHUNK)):
                content.update(json.dumps(chunk, sort_keys=True).encode())
                self.rows += len(chunk)
                yield pa.Table.from_pylist(chunk, schema)

        # It has no name, so not even `kill -9` leaves it behind.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            _write_tables(self._file, schema, chunks())
        except BaseException:
            self._file.close()
            raise
        self.digest = content.hexdigest()[:16]
        options = pa.ipc.IpcReadOptions(use_threads=False)
        self._reader = pa.ipc.open_file(self._file, options=options)

    def shard(self, index: int, size: int) -> pa.Table:
        start, end = index * size, min((index + 1) * size, self.rows)
        chunks = map(self._reader.get_batch, range(start // _CHUNK, -(-end // _CHUNK)))
        # `take` copies; a slice would carry its whole chunk along.
        first = start % _CHUNK
        return pa.Table.from_batches(chunks).take(pa.array(range(first, first + end - start)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


class Shards:
    """Which shards are left to compute. Each is saved only if it has the right ids."""

    def __init__(
        self, suite: Suite[Any], staged: StagedInput, writer: RunWriter, retry_failed: bool
    ) -> None:
        self._suite, self._staged, self._writer = suite, staged, writer
        self.saved_samples = 0
        # Counted afresh, since a run that was killed has saved shards after its manifest.
        self._reused = writer.manifest.reused = dict.fromkeys(writer.manifest.reused, 0)
        # For a shard that is computed again in part, the input rows that are.
        self._retried: dict[int, list[int]] = {}
        whole = {shard for shard in writer.folder.saved_shards() if self._keep(shard, retry_failed)}
        self.pending = [shard for shard in range(writer.manifest.shards) if shard not in whole]
        self._open = set(self.pending)
        if self.pending and self.saved_samples:
            logger.info("Resuming: %s samples are saved already.", f"{self.saved_samples:,}")

    def fetch(self, shard: int) -> pa.Table:
        rows = self._rows(shard)
        return rows.take(self._retried[shard]) if shard in self._retried else rows

    def is_retried(self, shard: int) -> bool:
        return shard in self._retried

    def commit(self, shard: int, samples: pa.Table, reused: Mapping[str, int] = {}) -> int:
        """Returns the number of samples that were newly saved."""
        planned = self._suite.planned(samples)
        if shard not in self._open or _keys(planned) != self._expected(self.fetch(shard)):
            raise EvalrayError(
                f"Shard {shard} came back with the wrong rows. Run the command again."
            )
        self._open.remove(shard)
        whole = samples.cast(self._suite.schema)
        if shard in self._retried:
            saved = self._writer.folder.read_shard(shard)
            whole = _replace(saved, whole).replace_schema_metadata(saved.schema.metadata)
        elif reused:
            whole = whole.replace_schema_metadata({_REUSED: json.dumps(reused)})
        self._writer.commit(shard, whole)
        self._count(reused)
        self.saved_samples += planned.num_rows
        return int(planned.num_rows)

    def failed_samples(self, rows: pa.Table, error: str) -> pa.Table:
        """The samples that the rows owe, with their input and the error but no results."""
        failure = {"error": error, "finish_reason": "error"}
        samples = [
            {**self._suite.known_columns(row, name), "id": name, "group": group, **failure}
            for row in rows.to_pylist()
            for name, group in self._suite.sample_keys(row)
        ]
        return pa.Table.from_pylist(samples, self._suite.schema)

    def check_complete(self) -> None:
        if self._open:
            raise EvalrayError(f"{len(self._open)} shards never came back. Run the command again.")

    def _keep(self, shard: int, retry_failed: bool) -> bool:
        """Whether a saved shard needs no more work."""
        folder = self._writer.folder
        if shard >= self._writer.manifest.shards:
            raise InputError(f"{folder.shard_path(shard)} is not from this run. Remove it.")
        rows = self._rows(shard)
        try:
            saved = folder.read_shard(shard)
        except InputError:
            saved = None
        if saved is None or _keys(self._suite.planned(saved)) != (expected := self._expected(rows)):
            logger.warning("%s is damaged, and is computed again.", folder.shard_path(shard))
            folder.shard_path(shard).unlink()
            return False
        if saved.schema.names != self._suite.schema.names:
            # An earlier evalray saved it, and one run's shards must have the same columns.
            self._writer.commit(shard, pa.Table.from_pylist(saved.to_pylist(), self._suite.schema))
        is_whole = not retry_failed or saved["error"].null_count == saved.num_rows
        # Added samples have no fixed place, so such a shard is computed again as a whole.
        if not is_whole and self._suite.adds_samples:
            return False
        self.saved_samples += len(expected)
        self._count(json.loads((saved.schema.metadata or {}).get(_REUSED, "{}")))
        if is_whole:
            return True
        failed = set(_keys(saved.filter(saved["error"].is_valid())))
        keys = map(self._suite.sample_keys, rows.to_pylist())
        self._retried[shard] = [index for index, own in enumerate(keys) if failed & set(own)]
        self.saved_samples -= len(self._expected(self.fetch(shard)))
        return False

    def _count(self, reused: Mapping[str, int]) -> None:
        for name, count in reused.items():
            self._reused[name] = self._reused.get(name, 0) + count

    def _rows(self, shard: int) -> pa.Table:
        return self._staged.shard(shard, self._writer.manifest.shard_size)

    def _expected(self, rows: pa.Table) -> list[Key]:
        return [key for row in rows.to_pylist() for key in self._suite.sample_keys(row)]


def _keys(samples: pa.Table) -> list[Key]:
    columns: Iterable[list[str]] = (samples[name].to_pylist() for name in ("id", "group"))
    return list(zip(*columns, strict=True))


def _replace(saved: pa.Table, fresh: pa.Table) -> pa.Table:
    """`saved` with its failed samples replaced. Those that succeeded stay as they were."""
    places = {key: saved.num_rows + index for index, key in enumerate(_keys(fresh))}
    failed = saved["error"].is_valid().to_pylist()
    order = [places[key] if failed[index] else index for index, key in enumerate(_keys(saved))]
    return pa.concat_tables([saved.cast(fresh.schema), fresh]).take(order)
