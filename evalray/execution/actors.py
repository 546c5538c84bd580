"""The code that runs in Ray's workers."""

import logging
import os
import pickle
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

import pyarrow as pa
import ray

from evalray._util.process import collect_garbage_rarely
from evalray.errors import EvalrayError, describe
from evalray.execution.dispatch import Process
from evalray.execution.plan import Pool
from evalray.execution.shipping import SerializedStage
from evalray.models.openai_backend import server_facts
from evalray.suites.base import Worker

TICKET = "ticket"
_BLOCK = pa.schema([("piece", pa.int64()), ("samples", pa.large_binary())])
_SECONDS_BETWEEN_REPORTS = 1.0
_YIELDING = 5


def pack(piece: int | None, samples: pa.Table | None) -> pa.Table:
    """A block of one row, which Ray can neither split nor merge. Without a piece it is void."""
    return pa.table([[piece], [pickle.dumps(samples)]], schema=_BLOCK)


def unpack(block: pa.Table) -> tuple[int | None, pa.Table]:
    return block["piece"][0].as_py(), pickle.loads(block["samples"][0].as_buffer())


class _ToDriver(logging.Handler):
    def __init__(self, exchange: Any) -> None:
        super().__init__(logging.WARNING)
        self._exchange = exchange

    def emit(self, record: logging.LogRecord) -> None:
        self._exchange.tell.remote("warning", record.getMessage())


class _DriverFiles:
    def __init__(self, exchange: Any) -> None:
        self._exchange = exchange

    def hash_of(self, path: Path) -> str:
        return str(self._get(self._exchange.hash_of.remote(path), path))

    def read(self, path: Path, start: int, size: int) -> bytes:
        return bytes(self._get(self._exchange.read.remote(path, start, size), path))

    def _get(self, answer: Any, path: Path) -> Any:
        try:
            return ray.get(answer)
        except OSError:
            raise EvalrayError(
                f"A worker needs {path}, which has gone since the run began. Run the command again."
            ) from None


class PoolActor:
    """Computes the pieces that the dispatcher gives it.

    It tells the driver of a failure itself: Ray would bury the cause under its own tracebacks.
    """

    def __init__(
        self, parcel: SerializedStage, pool: Pool, exchange: Any, stage: int, driver_node: str
    ) -> None:
        self._exchange = exchange
        self._unreported, self._next_report = 0.0, 0.0
        self._lock = threading.Lock()
        collect_garbage_rarely()
        logging.getLogger("evalray").addHandler(_ToDriver(exchange))
        context, host = ray.get_runtime_context(), ray.util.get_node_ip_address()
        actor, node = str(context.get_actor_id()), context.get_node_id()
        self._process = Process(stage, actor, node, host, os.getpid())
        self._tell("started", self._process)
        _give_way(pool)
        try:
            if node != driver_node:
                parcel.check_models(host)
            self._ask("checked", stage)
            self._stage = parcel.open(_DriverFiles(exchange))
            facts = self._stage.load(Worker(pool.device, pool.threads, self._advance))
        except Exception as error:
            self._fail(error)
        self._tell("loaded", (self._process, facts))

    def __call__(self, block: pa.Table) -> pa.Table:
        if self._process.stage == 0:
            ticket = block[TICKET][0].as_py()
            piece, rows = self._ask("wanted", (self._process, ticket))
        else:
            ticket, (piece, rows) = None, unpack(block)
            if piece is not None:
                piece, _ = self._ask("got", (self._process, piece))
        if piece is None:
            return pack(None, None)
        try:
            result = pack(piece, self._stage(pickle.loads(rows) if ticket is not None else rows))
        except Exception as error:
            self._fail(error)
        if facts := server_facts():
            self._tell("learnt", facts)
        self._tell("computed", (self._process, piece, ticket))
        return result

    def _ask(self, kind: str, content: Any) -> Any:
        return ray.get(self._exchange.ask.remote(kind, content))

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


def _give_way(pool: Pool) -> None:
    if pool.yields and hasattr(os, "nice"):
        os.nice(_YIELDING)
