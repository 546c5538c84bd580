"""The actor through which workers and the driver talk. It imports little, to start quickly."""

import asyncio
from collections.abc import Collection
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from evalray._util.files import file_hash

Event = tuple[str, Any]


class Exchange:
    """The line between workers and the driver: rows and files go one way, news the other.

    Ray Data itself carries only tickets to the first stage. The rows are fetched when a worker is
    ready for them, so the input is never held whole and workers need no shared disk.
    It runs on the driver's node, and reads the driver's files.
    """

    def __init__(self, files: Collection[Path] = ()) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._requests = count()
        self._files = frozenset(files)
        self._hashing = asyncio.Lock()
        self._hash = cache(file_hash)

    async def tell(self, kind: str, content: Any) -> None:
        self._events.put_nowait((kind, content))

    async def ask(self, kind: str, content: Any) -> Any:
        request = next(self._requests)
        answer = self._waiting[request] = asyncio.Future()
        await self.tell(kind, (request, content))
        return await answer

    async def answer(self, request: int, content: Any) -> None:
        self._waiting.pop(request).set_result(content)

    async def listen(self) -> list[Event]:
        first = await self._events.get()
        return [first, *(self._events.get_nowait() for _ in range(self._events.qsize()))]

    async def hash_of(self, path: Path) -> str:
        # All the workers ask at once, and the file is read for the first.
        async with self._hashing:
            return await asyncio.to_thread(self._hash, self._offered(path))

    async def read(self, path: Path, start: int, size: int) -> bytes:
        def chunk() -> bytes:
            with self._offered(path).open("rb") as file:
                file.seek(start)
                return file.read(size)

        return await asyncio.to_thread(chunk)

    def _offered(self, path: Path) -> Path:
        if path not in self._files:
            raise FileNotFoundError(path)
        return path
