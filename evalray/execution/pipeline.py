"""One Ray Data pipeline, an actor pool for each stage, seen as a stream of events."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, Full, Queue
from typing import Any

import pyarrow as pa
import ray
import ray.data

from evalray.errors import EvalrayError, describe
from evalray.execution.actors import TICKET, PoolActor, unpack
from evalray.execution.exchange import Event, Exchange
from evalray.execution.plan import Pool
from evalray.execution.shipping import SerializedStage


@dataclass(frozen=True)
class Step:
    parcel: SerializedStage
    pool: Pool
    # The pieces that one actor computes at a time.
    at_once: int

    @property
    def in_flight(self) -> int:
        """Ray Data takes 0.2 s to give an actor its next block, so some wait at the actor."""
        return self.at_once + 7


class Pipeline:
    """Two threads block on Ray and pass on what they get, so the main one can hear Ctrl-C.

    The input is tickets, each good for whichever piece is next. Ray tries a task again only on its
    own actor, so a block that named its shard would wait for ever for a node that never returns.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._events: Queue[Event] = Queue(maxsize=16)
        self._stopped = threading.Event()
        self._node = ray.get_runtime_context().get_node_id()
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(self._node, soft=False)
        files = [path for step in steps for path in step.parcel.files]
        # Every waiting worker holds one of its calls open.
        calls = 1000 + sum(step.pool.most * step.at_once for step in steps)
        options = {"num_cpus": 0, "scheduling_strategy": here, "max_concurrency": calls}
        self._exchange: Any = ray.remote(Exchange).options(**options).remote(files)
        self._dataset: Any = None
        self._executor: Any = None
        self._is_frugal = False
        self._threads: list[threading.Thread] = []

    def start(self, tickets: int) -> None:
        self._dataset = self._build(tickets)
        # The data set would hand over its executor only with the first result.
        self._executor = executor = self._dataset._create_executor()
        self._dataset._create_executor = lambda: executor
        self._in_background(self._listen)
        self._in_background(self._collect)

    def next_event(self, seconds: float) -> Event | None:
        if not self._is_frugal:
            self._ask_for_no_spare_nodes()
        with suppress(Empty):
            return self._events.get(timeout=seconds)
        return None

    def answer(self, request: int, content: Any) -> None:
        self._exchange.answer.remote(request, content)

    def stop(self) -> None:
        self._stopped.set()
        # Ray Data has no public way to cancel, and on a shared cluster its actors would work on.
        if self._executor is not None:
            with suppress(Exception):
                self._executor.shutdown(force=True)
        ray.kill(self._exchange)
        for thread in self._threads:
            thread.join(timeout=10)

    def _ask_for_no_spare_nodes(self) -> None:
        """Ray Data asks for more than its actors hold, which would start a GPU node to sit idle.

        No setting stops that. Its first request comes ten seconds after it starts.
        """
        scaler: Any = getattr(self._executor, "_cluster_autoscaler", None)
        if send := getattr(scaler, "_send_resource_request", None):
            # What the actors hold comes first in the list.
            actors = sum(step.pool.most for step in self._steps)
            scaler._send_resource_request = lambda bundles: send(bundles[:actors])
            self._is_frugal = True

    def _build(self, tickets: int) -> Any:
        for name in ("ray", "ray.data"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        dataset = ray.data.from_blocks([pa.table({TICKET: [at]}) for at in range(tickets)])
        context = dataset.context
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        # The least busy actor, not the nearest: a block is small beside its work.
        context.execution_options._actor_locality_enabled = False
        # A large model on CPUs may take longer over one shard than Ray's limit.
        context.execution_no_progress_timeout_s = -1
        # A node may go while its workers load.
        context.max_consecutive_actor_init_deaths = 2 * max(step.pool.most for step in self._steps)
        for index, step in enumerate(self._steps):
            pool = step.pool
            dataset = dataset.map_batches(
                PoolActor,
                fn_constructor_args=(step.parcel, pool, self._exchange, index, self._node),
                batch_size=1,
                batch_format="pyarrow",
                # All the work is known, so all the actors are asked for at once. Those that wait
                # for room make the autoscaler add nodes, and work begins with the first.
                compute=ray.data.ActorPoolStrategy(
                    size=step.pool.most,
                    max_tasks_in_flight_per_actor=step.in_flight,
                    max_concurrent_calls_per_actor=step.at_once,
                    enable_true_multi_threading=True,
                ),
                num_cpus=pool.cpus,
                num_gpus=pool.gpus or None,
                memory=pool.memory or None,
                accelerator_type=pool.accelerator,
                label_selector=dict(pool.labels) or None,
            )
        return dataset

    def _listen(self) -> None:
        while True:
            for kind, content in ray.get(self._exchange.listen.remote()):
                self._pass_on(kind, content)

    def _collect(self) -> None:
        options = {"batch_size": None, "batch_format": "pyarrow", "prefetch_batches": 0}
        for block in self._dataset.iter_batches(**options):
            self._pass_on("arrived", unpack(block))
        self._pass_on("stuck", None)

    def _pass_on(self, kind: str, content: Any) -> None:
        while not self._stopped.is_set():
            with suppress(Full):
                return self._events.put((kind, content), timeout=0.2)
        return None

    def _in_background(self, task: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                task()
            except Exception as error:
                # A worker's own account of the failure is on its way, and is the better one.
                self._stopped.wait(1)
                if isinstance(error, ray.exceptions.ObjectLostError):
                    self._pass_on("stuck", None)
                else:
                    self._pass_on("failed", _explained(error))

        self._threads.append(threading.Thread(target=guarded, daemon=True))
        self._threads[-1].start()


def _explained(error: Exception) -> EvalrayError:
    if "No module named" in (last := str(error).strip().rpartition("\n")[2]):
        failure = EvalrayError(
            f"A worker cannot start: {last}. Install evalray's dependencies on every node, and "
            "evalray too unless the job's working directory holds it."
        )
    else:
        failure = EvalrayError(f"Ray stopped the run: {describe(error)}")
    failure.__cause__ = error
    return failure
