"""The actor through which workers and the driver talk. It imports little, to start quickly."""

import asyncio
from collections import defaultdict
from typing import Any

Event = tuple[str, Any]


class Exchange:
    """The line between workers and the driver: shards go one way, news the other.

    Ray Data itself carries only shard numbers to the first stage. The rows are fetched when a
    worker is ready for them, so the input is never held whole and workers need no shared disk.
    """

    def __init__(self) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._wanted: dict[int, list[asyncio.Future[bytes]]] = defaultdict(list)

    async def tell(self, kind: str, content: Any) -> None:
        self._events.put_nowait((kind, content))

    async def fetch(self, shard: int) -> bytes:
        rows: asyncio.Future[bytes] = asyncio.Future()
        self._wanted[shard].append(rows)
        await self.tell("wanted", shard)
        return await rows

    async def deliver(self, shard: int, rows: bytes) -> None:
        for waiting in self._wanted.pop(shard, []):
            waiting.set_result(rows)

    async def listen(self) -> list[Event]:
        first = await self._events.get()
        return [first, *(self._events.get_nowait() for _ in range(self._events.qsize()))]
