"""Waiting out a server's rate limit, for all open requests together."""

import asyncio
import logging
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

logger = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30
# Gemini says it in the body alone, as a field and in words.
_WAIT_IN_BODY = re.compile(r"(?:retryDelay\W+|try (?:again )?in )(\d+(?:\.\d+)?) ?s", re.I)


class RateLimit:
    """For one event loop. It gives up only when no request has got through for `patience` s."""

    def __init__(self, patience: float) -> None:
        self._patience, self._pause = patience, FIRST_PAUSE
        self._until = 0.0
        self._since: float | None = None

    async def wait(self) -> None:
        while (left := self._until - time.monotonic()) > 0:
            await asyncio.sleep(left)

    def passed(self) -> None:
        self._since, self._pause = None, FIRST_PAUSE

    def hit(self, wait: float) -> bool:
        """Hold every request back for `wait` seconds or more. Returns whether to try again."""
        now = time.monotonic()
        self._since = self._since or now
        if now - self._since >= self._patience:
            return False
        if not self._until:
            logger.warning("The server limits the rate of requests, so the run waits for it.")
        # The other open requests bring the same news, which is no reason to wait longer.
        if now >= self._until:
            wait, self._pause = max(wait, self._pause), min(2 * self._pause, LONGEST_PAUSE)
        self._until = max(self._until, now + wait)
        return True


def asked_wait(headers: Mapping[str, str], body: str) -> float:
    """The seconds that a server asks for, or 0."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(value):
            return max(0.0, mktime_tz(date) - time.time())
    return max(map(float, _WAIT_IN_BODY.findall(body)), default=0.0)
