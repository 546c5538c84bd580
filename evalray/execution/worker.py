"""The actor of a Ray Data pool: it loads one stage, and maps a block to a block."""

import logging
import os
import pickle
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from evalray._util.process import collect_garbage_rarely
from evalray.errors import EvalrayError, describe
from evalray.execution.plan import Pool
from evalray.execution.shipping import SerializedStage
from evalray.execution.work import ShardWindow
from evalray.models.openai_backend import server_facts
from evalray.suites.base import Worker

# The column that says which block of the pass a row belongs to.
BLOCK = "__block"
_SECONDS_BETWEEN_REPORTS = 1.0
_LOW_PRIORITY = 5


@dataclass(frozen=True)
class StageSpec:
    index: int
    name: str
    stage: SerializedStage
    pool: Pool
    # The fewest and the most blocks that one worker computes at once.
    open_blocks: tuple[int, int]
    # Ray Data gives a GPU pool a fixed number of rows, so a block for one must be a single row.
    feeds_gpus: bool


class StageWorker:
    """Tells the monitor of a failure, since Ray would bury the cause under its own tracebacks."""

    def __init__(self, spec: StageSpec, monitor: Any, driver_node: str) -> None:
        self._spec, self._monitor, self._window = spec, monitor, ShardWindow(*spec.open_blocks)
        self._unreported, self._next_report, self._reporting = 0.0, 0.0, threading.Lock()
        collect_garbage_rarely()
        logging.getLogger("evalray").addHandler(_ToDriver(monitor))
        context, host = ray.get_runtime_context(), ray.util.get_node_ip_address()
        self._id, node = context.get_actor_id(), context.get_node_id()
        handle = pickle.dumps(context.current_actor)
        ray.get(monitor.started.remote(self._id, handle, spec.index, node, host))
        if spec.pool.low_priority and hasattr(os, "nice"):
            os.nice(_LOW_PRIORITY)
        # Ray would start a failed constructor again. The first block raises the error instead.
        try:
            if node != driver_node:
                spec.stage.check_models(host)
            if ray.get(monitor.checked.remote(spec.index)):
                self._stage = spec.stage.open(_DriverFiles(monitor))
                facts = self._stage.load(Worker(spec.pool.device, spec.pool.threads, self._advance))
                ray.get(monitor.loaded.remote(self._id, spec.index, facts))
        except Exception as error:
            self._report(error)

    def __call__(self, batch: pa.Table) -> pa.Table:
        monitor, spec, block = self._monitor, self._spec, batch[BLOCK][0].as_py()
        with self._window.turn():
            if not ray.get(monitor.begin.remote(self._id, spec.index, block)):
                return pa.table({})
            try:
                samples = self._stage(self._rows_of(batch, block))
            except Exception as error:
                self._report(error)
                raise
            ray.get(monitor.end.remote(self._id, spec.index, block, server_facts()))
        if spec.feeds_gpus:
            rows = samples.to_struct_array().combine_chunks()
            samples = pa.table({"rows": pa.ListArray.from_arrays([0, len(rows)], rows)})
        return samples.append_column(BLOCK, pa.repeat(block, samples.num_rows))

    def _rows_of(self, batch: pa.Table, block: int) -> pa.Table:
        if self._spec.index == 0:
            return pickle.loads(ray.get(self._monitor.rows.remote(block)))
        if self._spec.pool.gpus:
            return pa.Table.from_struct_array(batch["rows"][0].values)
        return batch.drop_columns(BLOCK)

    def _advance(self, amount: float) -> None:
        with self._reporting:
            self._unreported += amount
            if (now := time.monotonic()) >= self._next_report:
                self._monitor.advance.remote(self._unreported)
                self._unreported, self._next_report = 0.0, now + _SECONDS_BETWEEN_REPORTS

    def _report(self, error: Exception) -> None:
        if isinstance(error, EvalrayError):
            failure = type(error)(str(error))
        else:
            failure = EvalrayError(f"A worker failed: {describe(error)}")
        failure.add_note(traceback.format_exc())
        ray.get(self._monitor.fail.remote(failure))


class _ToDriver(logging.Handler):
    def __init__(self, monitor: Any) -> None:
        super().__init__(logging.WARNING)
        self._monitor = monitor

    def emit(self, record: logging.LogRecord) -> None:
        self._monitor.warn.remote(record.getMessage())


@dataclass(frozen=True)
class _DriverFiles:
    monitor: Any

    def hash_of(self, path: Path) -> str:
        return str(self._get(self.monitor.hash_of.remote(path), path))

    def read(self, path: Path, start: int, size: int) -> bytes:
        return bytes(self._get(self.monitor.read.remote(path, start, size), path))

    def _get(self, answer: Any, path: Path) -> Any:
        try:
            return ray.get(answer)
        except OSError:
            raise EvalrayError(
                f"A worker needs {path}, which has gone since the run began. Run the command again."
            ) from None
