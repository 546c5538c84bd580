"""What a run depends on that may change while its fingerprint stays the same.

That is a server's model, a user's code, and a file that is hashed at one time and read at another.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from evalray.errors import InputError


class Stamp(NamedTuple):
    """Differs once a file is written or replaced, even if its content and date are restored."""

    size: int
    modified: int
    changed: int
    inode: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


@dataclass
class Provenance:
    # Servers and users' code, in words. They can change while the fingerprint stays the same.
    unpinned: list[str] = field(default_factory=list)
    # Files that are hashed at one time and read at another.
    files: dict[Path, Stamp] = field(default_factory=dict)

    def check_files(self) -> None:
        for path, stamp in self.files.items():
            with suppress(OSError):
                if Stamp.of(path) == stamp:
                    continue
            raise changed_meanwhile(str(path))


_current: ContextVar[Provenance] = ContextVar("provenance")


@contextmanager
def tracing() -> Iterator[Provenance]:
    """Collects what `note_unpinned` and `watch` are told while a run is prepared."""
    token = _current.set(provenance := Provenance())
    try:
        yield provenance
    finally:
        _current.reset(token)


def note_unpinned(what: str) -> None:
    if (provenance := _current.get(None)) and what not in provenance.unpinned:
        provenance.unpinned.append(what)


def watch(path: Path) -> Stamp:
    stamp = Stamp.of(path)
    if provenance := _current.get(None):
        provenance.files.setdefault(path, stamp)
    return stamp


def changed_meanwhile(what: str) -> InputError:
    return InputError(
        f"{what} changed while it was being read. Run the command again once nothing writes to it."
    )
