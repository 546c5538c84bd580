"""Each stage as a Ray Data actor pool, with the driver committing what comes out."""

import logging
import pickle
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, Full, Queue
from typing import Any

import cloudpickle
import pyarrow as pa

from evalray.errors import EvalrayError, describe
from evalray.execution.exchange import Exchange
from evalray.execution.executor import Work
from evalray.execution.plan import Plan
from evalray.execution.session import RaySession

logger = logging.getLogger(__name__)

# While one shard's last rows finish, the next shard fills the batch.
_SHARDS_PER_MODEL = 2
_MOST_STARTS_WITHOUT_A_SHARD = 3
_PATIENCE_SECONDS = 90


@dataclass(frozen=True)
class RayExecutor:
    session: RaySession
    plan: Plan

    def run(self, work: Work) -> None:
        model = self.plan.model
        self.session.start(cpus=len(work.stages), gpus=model.most * model.gpus if model else 0)
        execution = _Execution(work, self.plan)
        try:
            execution.follow()
        finally:
            execution.stop()


class _Execution:
    """Two threads block on Ray and pass on what they get, so the main one can hear Ctrl-C."""

    def __init__(self, work: Work, plan: Plan) -> None:
        import ray

        self._work, self._plan = work, plan
        self._events: Queue[tuple[str, Any]] = Queue(maxsize=16)
        self._stopped = threading.Event()
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        self._exchange: Any = (
            ray.remote(Exchange).options(num_cpus=0, scheduling_strategy=here).remote()
        )
        self._dataset: Any = None
        self._threads: list[threading.Thread] = []
        # Ray Data lets a quick stage run far ahead of a slow one, and an interruption would lose
        # all that. So a worker gets a new shard only while few are unsaved.
        self._unsaved: set[int] = set()
        self._wanted: deque[int] = deque()
        self._most_unsaved = 2 * sum(plan.pool_for(stage).most for stage in work.stages) + 1

    def follow(self) -> None:
        self._dataset = self._pipeline()
        self._in_background(self._listen)
        self._in_background(self._collect)
        starts: Counter[str] = Counter()
        while True:
            match self._next_event():
                case "started", actor:
                    starts[actor] += 1
                    if starts[actor] > _MOST_STARTS_WITHOUT_A_SHARD:
                        raise EvalrayError(
                            "A worker keeps dying, most likely for want of memory. Lower "
                            "--batch-size or --workers, or see the cause with --executor inline."
                        )
                case "wanted", shard if shard in self._unsaved:
                    self._deliver(shard)
                case "wanted", shard if shard not in self._wanted:
                    self._wanted.append(shard)
                case "loaded", facts:
                    self._work.on_loaded(facts)
                case "warning", text:
                    logger.warning("%s", text)
                case "progress", amount:
                    self._work.on_progress(amount)
                case "finished", (shard, samples):
                    self._work.commit(shard, samples)
                    self._unsaved.discard(shard)
                    starts.clear()
                case "failed", error:
                    raise error
                case "end", _:
                    return
            while self._wanted and len(self._unsaved) < self._most_unsaved:
                self._deliver(self._wanted.popleft())

    def _deliver(self, shard: int) -> None:
        self._unsaved.add(shard)
        self._exchange.deliver.remote(shard, pickle.dumps(self._work.fetch(shard)))

    def stop(self) -> None:
        import ray

        self._stopped.set()
        # Ray Data has no public way to cancel, and on a shared cluster its actors would work on.
        if executor := getattr(self._dataset, "_current_executor", None):
            with suppress(Exception):
                executor.shutdown(force=True)
        ray.kill(self._exchange)
        for thread in self._threads:
            thread.join(timeout=10)

    def _pipeline(self) -> Any:
        import ray.data

        from evalray.execution.actors import SHARD, StageActor

        for name in ("ray", "ray.data"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        dataset = ray.data.from_blocks([pa.table({SHARD: [shard]}) for shard in self._work.shards])
        context = dataset.context
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        # A large model on CPUs may take longer over one shard than Ray's limit.
        context.execution_no_progress_timeout_s = -1
        for index, stage in enumerate(self._work.stages):
            pool = self._plan.pool_for(stage)
            at_once = _SHARDS_PER_MODEL if stage.runs_model else 1
            most = min(pool.most, len(self._work.shards))
            dataset = dataset.map_batches(
                StageActor,
                fn_constructor_args=(cloudpickle.dumps(stage), pool, self._exchange, index == 0),
                # One shard per call and one block per result: a retry can then lose no rows.
                batch_size=1 if index == 0 else None,
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(
                    min_size=min(pool.least, most),
                    max_size=most,
                    max_tasks_in_flight_per_actor=at_once,
                    max_concurrent_calls_per_actor=at_once,
                    enable_true_multi_threading=True,
                ),
                num_cpus=pool.cpus,
                num_gpus=pool.gpus or None,
            )
        return dataset

    def _next_event(self) -> tuple[str, Any]:
        while True:
            try:
                return self._events.get(timeout=_PATIENCE_SECONDS)
            except Empty:
                if self._wanted:
                    # Ray may need that waiting worker to compute a lost shard again.
                    self._deliver(self._wanted.popleft())
                pool = self._plan.model or self._plan.metrics
                logger.info(
                    "Still waiting for a worker (%g CPUs, %d GPUs) to start, load or answer.",
                    pool.cpus or pool.threads,
                    pool.gpus,
                )

    def _listen(self) -> None:
        import ray

        while True:
            for kind, content in ray.get(self._exchange.listen.remote()):
                self._pass_on(kind, content)

    def _collect(self) -> None:
        from evalray.execution.actors import SHARD

        options = {"batch_size": None, "batch_format": "pyarrow", "prefetch_batches": 0}
        for batch in self._dataset.iter_batches(**options):
            self._pass_on("finished", (batch[SHARD][0].as_py(), batch.drop_columns(SHARD)))
        self._pass_on("end", None)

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
                failure = EvalrayError(f"Ray stopped the run: {describe(error)}")
                failure.__cause__ = error
                self._pass_on("failed", failure)

        self._threads.append(threading.Thread(target=guarded, daemon=True))
        self._threads[-1].start()
