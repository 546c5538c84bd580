"""A replica's queues. Touched only on the event loop."""

from collections import Counter
from contextlib import ExitStack

from evalray.serve.refusal import ApiError

REPLIES = "replies"


class RequestLimiter:
    def __init__(self, per_queue: int) -> None:
        self._per_queue = per_queue
        self._taken: Counter[str] = Counter()

    def take(self, queue: str, cleanup: ExitStack, count: int = 1) -> None:
        """All of them until `cleanup` closes, or none."""
        if self._taken[queue] + count > self._per_queue:
            raise ApiError(429, "The server is full. Try again shortly.", "queue_full")
        self._taken[queue] += count
        cleanup.callback(self._taken.subtract, {queue: count})
