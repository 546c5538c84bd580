"""What an executor is given to do, and how much of it a worker takes on at once."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from evalray.errors import EvalrayError
from evalray.execution.shards import SHARDS_A_MINUTE
from evalray.suites.base import Stage

_QUICK_SECONDS, _SLOW_SECONDS = 30, 60


@dataclass(frozen=True)
class Work:
    stages: Sequence[Stage]
    shards: Sequence[int]
    fetch: Callable[[int], pa.Table]
    commit: Callable[[int, pa.Table], None]
    on_progress: Callable[[float], None]
    # Gets the facts for the manifest: those of each stage that loads, and later those of servers.
    on_facts: Callable[[Mapping[str, str]], None] = lambda facts: None
    # What stands for rows that kill their worker, given the error. Without it, they end the run.
    failed_samples: Callable[[pa.Table, str], pa.Table] | None = None
    # The fewest shards that a model works on at once. While one ends, another fills the batch.
    min_open_shards: int = 2
    # Whether an earlier start has saved some rows, which shows that not every row kills a worker.
    is_resumed: bool = False

    def open_shards(self, stage: Stage) -> tuple[int, int]:
        """The fewest and the most shards that one worker of the stage computes at once."""
        fewest = self.min_open_shards
        return (fewest, max(fewest, SHARDS_A_MINUTE)) if stage.runs_model else (1, 1)


class ShardWindow:
    """Limits how many shards a worker computes at once, so that each ends within a minute.

    Shards that share a model's batch also end together, and an interruption loses them all. So the
    window starts small, widens while shards end quickly, and narrows when they do not.
    """

    def __init__(self, min_size: int, max_size: int) -> None:
        self.size, self._min_size, self._max_size = min_size, min_size, max_size
        self._arrived = self._left = 0
        self._is_closed = False
        self._changed = threading.Condition()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for room, in the order of arrival."""
        with self._changed:
            place, self._arrived = self._arrived, self._arrived + 1
            self._changed.wait_for(lambda: self._is_closed or place < self._left + self.size)
            if self._is_closed:
                raise EvalrayError("The run has stopped.")
        start = time.monotonic()
        try:
            yield
        finally:
            seconds = time.monotonic() - start
            with self._changed:
                size = self.size + (seconds < _QUICK_SECONDS) - (seconds > _SLOW_SECONDS)
                self.size = max(self._min_size, min(size, self._max_size))
                self._left += 1
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
