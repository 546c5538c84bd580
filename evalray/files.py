"""Files that a crash leaves whole, that are cached, and that travel to workers."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from evalray.errors import InputError


@dataclass(frozen=True)
class Carried:
    """In a `__reduce__`: an unchanging file, or these files of a folder, that a worker needs.

    It unpickles as a path. The Ray executor makes that a copy where the original is out of sight.
    """

    path: Path
    names: Sequence[str] = ()

    def __reduce__(self) -> tuple[type[Path], tuple[str]]:
        return Path, (str(self.path),)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "evalray")
    return Path(os.environ.get("EVALRAY_CACHE") or default).expanduser().absolute()


@contextmanager
def cached(kind: str, name: str) -> Iterator[Path]:
    """Yield a place in the cache, to one process at a time, so that it is filled only once."""
    folder = cache_folder() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{name}.lock"):
            yield folder / name
    except OSError as error:
        raise InputError(
            f"Cannot write to the cache {folder}: {error.strerror}. "
            "Point EVALRAY_CACHE at a folder with room."
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once it is safely on disk."""
    # Parquet readers pass over names that start with a dot.
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
