"""The one actor beside the pools. It counts attempts and progress, and never assigns work."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pyarrow as pa
import ray

from evalray._util.files import file_hash
from evalray.errors import EvalrayError
from evalray.execution.attempts import Attempts

_POLL_SECONDS = 0.1
# A stage that has begun no block for so long is not merely between two of them.
_IDLE_SECONDS = 5


@dataclass
class News:
    """What has happened since the driver last asked."""

    progress: float = 0.0
    warnings: list[str] = field(default_factory=list)
    facts: list[Mapping[str, str]] = field(default_factory=list)
    # The blocks whose rows a worker waits for.
    wanted: list[int] = field(default_factory=list)


class Monitor:
    """Runs on the driver's node, and passes its rows and files on to workers on other disks."""

    def __init__(
        self,
        files: Collection[Path],
        roles: Sequence[str],
        is_proven: bool,
        one_at_a_time: bool,
        unchecked_stages: set[int],
        max_backlog: int,
    ) -> None:
        self._files, self._hash, self._hashing = frozenset(files), cache(file_hash), asyncio.Lock()
        self._news, self._attempts = News(), Attempts(roles, is_proven, one_at_a_time, self._warn)
        self._roles, self._unchecked, self._max_backlog = roles, unchecked_stages, max_backlog
        # Workers' handles and blocks' rows stay pickled, since either would import all of Ray Data.
        self._handles: dict[str, bytes] = {}
        self._awaited: dict[int, asyncio.Future[bytes]] = {}
        self._is_urgent = asyncio.Event()
        self._failure: EvalrayError | None = None
        # The blocks that a model has computed, and that the stage after it has not begun.
        self._backlog: set[int] = set()
        self._said: set[str] = set()
        self._last_begun = [0.0] * len(roles)

    async def started(self, worker: str, handle: bytes, stage: int, node: str, host: str) -> None:
        self._handles[worker] = handle
        self._notice_losses()
        try:
            self._attempts.started(worker, stage, node, host)
        except EvalrayError as error:
            await self.fail(error)

    async def checked(self, stage: int) -> bool:
        """Waits until a worker of each stage has found its model folders. False after a failure."""
        self._unchecked.discard(stage)
        while self._unchecked and not self._failure:
            await asyncio.sleep(_POLL_SECONDS)
        return not self._failure

    async def loaded(self, worker: str, stage: int, facts: Mapping[str, str]) -> None:
        self._attempts.loaded(worker)
        self._last_begun[stage] = time.monotonic()
        self._news.facts.append(facts)

    async def begin(self, worker: str, stage: int, block: int) -> bool:
        """Whether to compute the block. The model waits here if the next stage is far behind."""
        while self._feeds_another(stage) and self._is_behind(stage + 1) and not self._failure:
            await asyncio.sleep(_POLL_SECONDS)
        if self._failure:
            raise self._failure
        self._backlog.discard(block)
        self._last_begun[stage] = time.monotonic()
        return self._attempts.begin(worker, block)

    async def end(self, worker: str, stage: int, block: int, facts: Mapping[str, str]) -> None:
        self._attempts.end(worker, block)
        self._news.facts += [facts] if facts else []
        if self._feeds_another(stage):
            self._backlog.add(block)

    async def advance(self, amount: float) -> None:
        self._news.progress += amount

    async def warn(self, message: str) -> None:
        # Every worker of a stage gives the same warnings as it loads its model.
        if message not in self._said:
            self._said.add(message)
            self._warn(message)

    async def fail(self, error: EvalrayError) -> None:
        self._failure = self._failure or error
        while self._awaited:
            self._awaited.popitem()[1].set_exception(self._failure)

    async def wait(self, seconds: float) -> None:
        """Returns early if a worker waits for rows."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_urgent.wait(), seconds)

    async def news(self) -> tuple[News, EvalrayError | None]:
        news, self._news = self._news, News()
        self._is_urgent.clear()
        return news, self._failure

    async def live_workers(self) -> Counter[int]:
        self._notice_losses()
        return self._attempts.live_workers()

    async def suspects(self) -> dict[int, int]:
        return self._attempts.suspects

    async def handles(self) -> list[bytes]:
        return list(self._handles.values())

    async def rows(self, block: int) -> bytes:
        """Only the driver can read the input, whose file has no name."""
        if self._failure:
            raise self._failure
        if block not in self._awaited:
            self._awaited[block] = asyncio.Future()
            self._news.wanted.append(block)
            self._is_urgent.set()
        return await self._awaited[block]

    async def supply(self, block: int, rows: bytes) -> None:
        if block in self._awaited:
            self._awaited.pop(block).set_result(rows)

    async def hash_of(self, path: Path) -> str:
        # All the workers ask at once, and the file is read for the first.
        async with self._hashing:
            return await asyncio.to_thread(self._hash, self._offered(path))

    async def read(self, path: Path, start: int, size: int) -> bytes:
        with pa.OSFile(str(self._offered(path))) as file:
            return bytes(await asyncio.to_thread(file.read_at, size, start))

    def _offered(self, path: Path) -> Path:
        if path not in self._files:
            raise FileNotFoundError(path)
        return path

    def _feeds_another(self, stage: int) -> bool:
        return self._roles[stage] == "model" and stage + 1 < len(self._roles)

    def _is_behind(self, stage: int) -> bool:
        """Ray Data's backpressure counts bytes, so it lets hours of a model's work wait unsaved.

        A stage that is idle holds nothing back: it may be waiting for a block that Ray has lost.
        """
        began_lately = time.monotonic() - self._last_begun[stage] < _IDLE_SECONDS
        is_idle = self._attempts.is_idle(stage) and not began_lately
        return len(self._backlog) > self._max_backlog and not is_idle

    def _notice_losses(self) -> None:
        self._attempts.notice_losses({node["NodeID"] for node in ray.nodes() if node["Alive"]})

    def _warn(self, message: str) -> None:
        self._news.warnings.append(message)
