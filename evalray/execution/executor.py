"""What an executor does, and the plain loop that does it without Ray."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from evalray._util.terminal import format_count
from evalray.errors import InputError
from evalray.execution.hardware import Hardware
from evalray.execution.plan import Plan, make_plan
from evalray.execution.session import RaySession
from evalray.models.backends import local_gpus
from evalray.models.openai_backend import server_facts
from evalray.settings import RunSettings
from evalray.suites.base import Stage, Worker


@dataclass(frozen=True)
class Work:
    stages: Sequence[Stage]
    shards: Sequence[int]
    fetch: Callable[[int], pa.Table]
    commit: Callable[[int, pa.Table], None]
    # Gets the facts for the manifest: those of each stage that loads, and later those of servers.
    on_loaded: Callable[[Mapping[str, str]], None]
    on_progress: Callable[[float], None]
    # What stands for rows that kill their worker, given the error. Without it, they end the run.
    failed_samples: Callable[[pa.Table, str], pa.Table] | None = None


class Executor(Protocol):
    @property
    def plan(self) -> Plan: ...

    def describe(self, stages: Sequence[Stage], shards: int) -> str:
        """The plan, in a line."""

    def run(self, work: Work) -> None:
        """Pass each shard through the stages and commit it, in any order."""


@dataclass(frozen=True)
class InlineExecutor:
    plan: Plan
    threads: int

    def describe(self, stages: Sequence[Stage], shards: int) -> str:
        model = self.plan.model
        gpus = f" and {model.needs}" if model and self.plan.accelerated else ""
        return f"a plain loop in this process, with {format_count(self.threads, 'CPU')}{gpus}"

    def run(self, work: Work) -> None:
        with ExitStack() as loaded:
            for stage in work.stages:
                device = self.plan.pool_for(stage).device
                work.on_loaded(stage.load(Worker(device, self.threads, work.on_progress)))
                loaded.callback(stage.close)
            for shard in work.shards:
                batch = work.fetch(shard)
                for stage in work.stages:
                    batch = stage(batch)
                if facts := server_facts():
                    work.on_loaded(facts)
                work.commit(shard, batch)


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
    from evalray.execution.pools import RayExecutor

    with nullcontext(session) if session else RaySession(settings.address) as opened:
        yield RayExecutor(opened, make_plan(settings, opened.hardware() or local_hardware()))


def local_hardware() -> Hardware:
    gpus = local_gpus()
    return Hardware((_usable_cores(),), (gpus,), gpus)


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
