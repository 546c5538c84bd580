"""The driver's side of the monitor: starting it, and passing on what the workers tell it."""

import logging
import pickle
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evalray._util.terminal import format_count
from evalray.errors import EvalrayError, describe
from evalray.execution.monitor import Monitor
from evalray.execution.no_spare_nodes import no_spare_nodes
from evalray.execution.plan import Plan, role_of
from evalray.execution.recovery import Pass
from evalray.execution.shards import SHARDS_A_MINUTE
from evalray.execution.work import Work
from evalray.execution.worker import StageSpec

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_NEWS = 1
_SECONDS_BEFORE_WAITING_IS_TOLD, _SECONDS_BETWEEN_REPEATS = 10, 90


@contextmanager
def monitoring(
    work: Work, plan: Plan, todo: Pass, specs: Sequence[StageSpec]
) -> Iterator["Watcher"]:
    """Starts the monitor, ends it with all the workers, and turns Ray's errors into ours."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    # Every worker that waits holds one of the monitor's calls open.
    calls = 1000 + sum(spec.pool.max_size * spec.open_blocks[1] for spec in specs)
    actor: Any = ray.remote(Monitor).options(
        num_cpus=0, scheduling_strategy=here, max_concurrency=calls
    )
    with ExitStack() as stack:
        try:
            monitor = actor.remote(
                files=[path for spec in specs for path in spec.stage.files],
                roles=[role_of(stage) for stage in work.stages],
                is_proven=todo.is_proven,
                one_at_a_time=todo.one_at_a_time,
                unchecked_stages={s.index for s in specs if s.stage.models and plan.on_cluster},
                max_backlog=SHARDS_A_MINUTE * (plan.model or plan.metrics).max_size,
            )
            watcher = Watcher(monitor, work, todo, specs if plan.on_cluster else ())
            stack.callback(watcher.stop)
            if plan.on_cluster:
                # No node is asked for until Ray has shown that it can run evalray's code.
                ray.get(monitor.suspects.remote())
                stack.enter_context(no_spare_nodes())
            try:
                yield watcher
            except ray.exceptions.RayError:
                # A worker's own account of the failure is the better one.
                with watcher.up_to_date():
                    raise
        except ray.exceptions.RayError as error:
            raise _explained(error) from error


class Watcher:
    """Passes the monitor's news to the driver, and the driver's rows to the monitor."""

    def __init__(self, monitor: Any, work: Work, todo: Pass, awaited: Sequence[StageSpec]) -> None:
        self.monitor, self._work, self._todo, self._awaited = monitor, work, todo, awaited
        self._failure: Exception | None = None
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._next_notice = time.monotonic() + _SECONDS_BEFORE_WAITING_IS_TOLD
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @contextmanager
    def up_to_date(self) -> Iterator[None]:
        """Raises if the run has failed, so that no rows are saved before their facts are known."""
        with self._lock:
            if self._failure:
                raise self._failure
            news, failure = ray.get(self.monitor.news.remote())
            try:
                for warning in news.warnings:
                    logger.warning("%s", warning)
                if failure:
                    raise failure
                for facts in news.facts:
                    self._work.on_facts(facts)
                for block in news.wanted:
                    self.monitor.supply.remote(block, pickle.dumps(self._todo.rows(block)))
                if news.progress:
                    self._work.on_progress(news.progress)
            except Exception as error:
                self._failure = error
                raise
            yield

    def stop(self) -> None:
        """Ray Data would let the workers finish their blocks after Ctrl-C, and hold their GPUs."""
        self._stopped.set()
        with suppress(ray.exceptions.RayError):
            for handle in ray.get(self.monitor.handles.remote(), timeout=10):
                ray.kill(pickle.loads(handle))
        ray.kill(self.monitor)
        self._thread.join(timeout=10)

    def _watch(self) -> None:
        next_count = 0.0
        try:
            while not self._stopped.is_set():
                ray.get(self.monitor.wait.remote(_SECONDS_BETWEEN_NEWS))
                with self.up_to_date():
                    if (now := time.monotonic()) >= next_count:
                        self._tell_of_missing_workers()
                        next_count = now + _SECONDS_BETWEEN_NEWS
        except Exception as error:
            # The workers refuse their next block, which wakes the main thread.
            self.monitor.fail.remote(EvalrayError("The run has stopped."))
            if not self._stopped.wait(_SECONDS_BEFORE_WAITING_IS_TOLD):
                logger.warning("The run has failed, and waits for its workers to end: %s", error)

    def _tell_of_missing_workers(self) -> None:
        live = ray.get(self.monitor.live_workers.remote()) if self._awaited else {}
        if time.monotonic() < self._next_notice:
            return
        for spec in self._awaited:
            if (missing := spec.pool.min_size - live[spec.index]) > 0:
                workers = format_count(missing, f"{role_of(self._work.stages[spec.index])} worker")
                logger.info(
                    "Waiting for %s with %s. `ray status` shows whether a node is on its way.",
                    *(workers, spec.pool.needs),
                )
                self._next_notice = time.monotonic() + _SECONDS_BETWEEN_REPEATS


def _explained(error: Exception) -> EvalrayError:
    if "No module named" in (last := str(error).strip().rpartition("\n")[2]):
        return EvalrayError(
            f"A worker cannot start: {last}. Install evalray's dependencies on every node, and "
            "evalray too unless the job's working directory holds it."
        )
    return EvalrayError(f"Ray stopped the run: {describe(error)}")
