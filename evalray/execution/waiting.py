"""Saying what a run waits for, and giving up where it can never come."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from evalray._util.terminal import format_count
from evalray.errors import InputError
from evalray.execution.dispatch import Process
from evalray.execution.pipeline import Step
from evalray.execution.plan import role_of
from evalray.execution.survey import explain_wait
from evalray.suites.base import Stage

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 5
_SECONDS_BETWEEN_REPEATS = 90
# The autoscaler's first word on a request may be out of date.
_REFUSALS = 3


class Vigil:
    def __init__(self, stages: Sequence[Stage], steps: Sequence[Step], on_cluster: bool) -> None:
        self._stages, self._steps, self._on_cluster = stages, steps, on_cluster
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self._said: dict[str, float] = {}
        self._ever_staffed: set[int] = set()
        self._refusals: Counter[int] = Counter()

    def look(self, workers: Sequence[Process], silence: float) -> None:
        """`silence` is the seconds since any worker was last heard from."""
        staff = Counter(worker.stage for worker in workers)
        self._ever_staffed |= staff.keys()
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        missing = {
            index: step.pool.least - staff[index]
            for index, step in enumerate(self._steps)
            if self._on_cluster and staff[index] < step.pool.least
        }
        for index, count in missing.items():
            self._explain(index, count)
        if not missing and silence > _SECONDS_BETWEEN_REPEATS:
            self._say("Still waiting for the workers to start, load or answer.")

    def _explain(self, index: int, count: int) -> None:
        pool = self._steps[index].pool
        reason, refused = explain_wait(pool)
        workers = format_count(count, f"{role_of(self._stages[index])} worker")
        wanted = f"{workers} with {pool.needs}"
        self._refusals[index] = self._refusals[index] + 1 if refused else 0
        if self._refusals[index] >= _REFUSALS and index not in self._ever_staffed:
            raise InputError(
                f"The run needs {wanted}. {reason} Add such a node type to the cluster, or change "
                "--device, --gpus-per-worker or --accelerator-type."
            )
        self._say(f"Waiting for {wanted}. {reason}")

    def _say(self, message: str) -> None:
        if time.monotonic() >= self._said.get(message, 0):
            self._said[message] = time.monotonic() + _SECONDS_BETWEEN_REPEATS
            logger.info("%s", message)
