"""The two executors: Ray Data's actor pools, and a loop in this process."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from evalray._util.terminal import format_count
from evalray.errors import InputError
from evalray.execution.hardware import Hardware, per_gpu
from evalray.execution.plan import Plan, make_plan
from evalray.execution.recovery import Recovery
from evalray.execution.session import RaySession
from evalray.execution.work import ShardWindow, Work
from evalray.models.backends import local_gpus
from evalray.models.openai_backend import server_facts
from evalray.settings import RunSettings
from evalray.suites.base import Stage, Worker

Shard = tuple[int, pa.Table]


class Executor(Protocol):
    @property
    def plan(self) -> Plan: ...

    def describe(self, stages: Sequence[Stage], shards: int) -> str:
        """The plan, in a line."""

    def run(self, work: Work) -> None:
        """Pass each shard through the stages and commit it, in any order."""


@contextmanager
def open_executor(settings: RunSettings, session: RaySession | None = None) -> Iterator[Executor]:
    """A `session` that is given stays open, for further runs."""
    if settings.executor == "inline":
        if settings.address:
            raise InputError("--executor inline runs in this process. Drop it, or drop --address.")
        hardware = local_hardware()
        yield InlineExecutor(make_plan(settings, hardware), hardware.cpus)
        return
    if not find_spec("ray"):
        raise InputError("Ray is missing. Run `pip install 'ray[data]'`, or use --executor inline.")
    with nullcontext(session) if session else RaySession(settings.address) as opened:
        yield RayExecutor(opened, make_plan(settings, opened.hardware() or local_hardware()))


@dataclass(frozen=True)
class RayExecutor:
    session: RaySession
    plan: Plan

    def describe(self, stages: Sequence[Stage], shards: int) -> str:
        return self.plan.describe(stages, shards)

    def run(self, work: Work) -> None:
        self.session.start(cpus=len(work.stages), gpus=self._whole_gpus())
        # Only now, since Ray reads the session's variables when it is imported.
        from evalray.execution.pipeline import run_pipeline

        Recovery(work, partial(run_pipeline, work, self.plan)).run()

    def _whole_gpus(self) -> int:
        model = self.plan.model
        if model and 0 < model.gpus < 1:
            return math.ceil(model.max_size / per_gpu(model.gpus))
        return int(model.max_size * model.gpus) if model else 0


@dataclass(frozen=True)
class InlineExecutor:
    plan: Plan
    threads: int

    def describe(self, stages: Sequence[Stage], shards: int) -> str:
        model = self.plan.model
        gpus = f" and {model.needs}" if model and self.plan.accelerated else ""
        return f"a plain loop in this process, with {format_count(self.threads, 'CPU')}{gpus}"

    def run(self, work: Work) -> None:
        shards: Iterator[Shard] = ((shard, work.fetch(shard)) for shard in work.shards)
        with ExitStack() as stack:
            for stage in work.stages:
                shards = self._through(stage, shards, work, stack)
            for shard, samples in shards:
                if facts := server_facts():
                    work.on_facts(facts)
                work.commit(shard, samples)

    def _through(
        self, stage: Stage, shards: Iterator[Shard], work: Work, stack: ExitStack
    ) -> Iterator[Shard]:
        fewest, most = work.open_shards(stage)
        # On the way out the stage closes first, which ends the calls that the threads are in.
        threads = stack.enter_context(ThreadPoolExecutor(most))
        facts = stage.load(Worker(self.plan.pool_for(stage).device, self.threads, work.on_progress))
        stack.callback(stage.close)
        work.on_facts(facts)
        if most == 1:
            return ((shard, stage(rows)) for shard, rows in shards)
        window = ShardWindow(fewest, most)
        stack.callback(window.close)

        def compute(shard: Shard) -> Shard:
            with window.turn():
                return shard[0], stage(shard[1])

        return _as_completed((threads.submit(compute, shard) for shard in shards), most)


def _as_completed(futures: Iterator[Future[Shard]], most: int) -> Iterator[Shard]:
    """Starts at most so many at once. Those that have succeeded come before any that has failed."""
    running = list(islice(futures, most))
    while running:
        done, _ = wait(running, return_when=FIRST_COMPLETED)
        first = min(done, key=lambda one: (one.exception() is not None, running.index(one)))
        running.remove(first)
        yield first.result()
        running += islice(futures, 1)


def local_hardware(with_gpus: bool = True) -> Hardware:
    """Counting the GPUs may import torch."""
    gpus = local_gpus() if with_gpus else 0
    return Hardware.of_machine(_usable_cores(), gpus)


def _usable_cores() -> int:
    """Physical cores, within this process's affinity, its container's quota and OMP_NUM_THREADS."""
    import psutil

    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(quota // period)
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(1, min(limits))
