"""The code that runs in Ray's workers."""

import logging
import os
import pickle
import threading
import time
import traceback
from typing import Any, NoReturn

import cloudpickle
import pyarrow as pa
import ray

from evalray.errors import EvalrayError, describe
from evalray.execution.plan import Pool
from evalray.process import collect_garbage_rarely
from evalray.suites.base import Stage, Worker

SHARD = "_shard"
_SECONDS_BETWEEN_REPORTS = 1.0
_YIELDING = 5


class _ToDriver(logging.Handler):
    def __init__(self, exchange: Any) -> None:
        super().__init__(logging.WARNING)
        self._exchange = exchange

    def emit(self, record: logging.LogRecord) -> None:
        self._exchange.tell.remote("warning", record.getMessage())


class StageActor:
    """Tells the driver of a failure itself: Ray would bury the cause under its own tracebacks."""

    def __init__(self, pickled_stage: bytes, pool: Pool, exchange: Any, is_first: bool) -> None:
        self._exchange, self._is_first = exchange, is_first
        self._unreported, self._next_report = 0.0, 0.0
        self._lock = threading.Lock()
        collect_garbage_rarely()
        logging.getLogger("evalray").addHandler(_ToDriver(exchange))
        self._tell("started", ray.get_runtime_context().get_actor_id())
        if pool.yields and hasattr(os, "nice"):
            os.nice(_YIELDING)
        try:
            self._stage: Stage = cloudpickle.loads(pickled_stage)
            self._tell("loaded", self._stage.load(Worker(pool.device, pool.threads, self._advance)))
        except Exception as error:
            self._fail(error)

    def __call__(self, batch: pa.Table) -> pa.Table:
        shard = batch[SHARD][0].as_py()
        if self._is_first:
            rows = pickle.loads(ray.get(self._exchange.fetch.remote(shard)))
        else:
            rows = batch.drop_columns(SHARD)
        try:
            samples = self._stage(rows)
        except Exception as error:
            self._fail(error)
        return samples.append_column(SHARD, pa.repeat(shard, samples.num_rows))

    def _advance(self, amount: float) -> None:
        with self._lock:
            self._unreported += amount
            if time.monotonic() >= self._next_report:
                self._exchange.tell.remote("progress", self._unreported)
                self._unreported = 0.0
                self._next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS

    def _tell(self, kind: str, content: Any) -> None:
        ray.get(self._exchange.tell.remote(kind, content))

    def _fail(self, error: Exception) -> NoReturn:
        kind = type(error) if isinstance(error, EvalrayError) else EvalrayError
        ours = isinstance(error, EvalrayError)
        failure = kind(str(error) if ours else f"A worker failed: {describe(error)}")
        failure.add_note(traceback.format_exc())
        self._tell("failed", failure)
        raise failure from None
