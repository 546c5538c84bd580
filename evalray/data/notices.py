"""Warnings about the input, for the log and for the notes of the run that reads it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

# The key of a run's warnings in its manifest's `input`.
NOTICES = "notices"
_MOST_OF_A_KIND = 10


class Notices:
    def __init__(self) -> None:
        # The messages of each kind, in order and without repeats.
        self.kinds: dict[str, dict[str, None]] = {}

    def notes(self) -> list[str]:
        notes = []
        for kind, messages in self.kinds.items():
            notes += list(messages)[:_MOST_OF_A_KIND]
            if (more := len(messages) - _MOST_OF_A_KIND) > 0:
                notes.append(f"And {more:,} more {kind}.")
        return notes


_current: ContextVar[Notices | None] = ContextVar("notices", default=None)
_held: ContextVar[list[tuple[str, str]] | None] = ContextVar("held", default=None)


@contextmanager
def holding() -> Iterator[list[tuple[str, str]]]:
    """Keep back the block's warnings, as the arguments of `warn`, while a file is only tried."""
    held: list[tuple[str, str]] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


@contextmanager
def collecting() -> Iterator[Notices]:
    """Collect the block's warnings, after those that an enclosing block has collected."""
    notices, outer = Notices(), _current.get()
    if outer:
        notices.kinds = {kind: dict(messages) for kind, messages in outer.kinds.items()}
    token = _current.set(notices)
    try:
        yield notices
    finally:
        _current.reset(token)


def warn(message: str, kind: str = "") -> None:
    """Warn once. Warnings of one `kind` are listed up to ten, and then as "And 12 more KIND"."""
    if (held := _held.get()) is not None:
        held.append((message, kind))
        return
    if notices := _current.get():
        messages = notices.kinds.setdefault(kind or message, {})
        messages[message] = None
        if len(messages) > _MOST_OF_A_KIND:
            message = f"There are more {kind}, which are not listed."
    _log_once(message)


@lru_cache(maxsize=1024)
def _log_once(message: str) -> None:
    """A run reads its source several times, but should say each thing once."""
    logging.getLogger("evalray.data").warning(message)
