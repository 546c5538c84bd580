"""Files that a crash leaves whole, that are cached, and that travel to workers."""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from evalray.errors import InputError

# The cache's folders. EVALRAY_CACHE may name a place that holds a user's other things too.
_KINDS = (
    *("blocklists", "carried", "characters", "corpora", "drafts", "lm-eval"),
    *("migrated", "mirrors", "pages", "passages", "weights"),
)
_PRIVATE = 0o700


@dataclass(frozen=True)
class WorkerFile:
    """Marks, in a `__reduce__`, a file or some files of a folder that a worker needs unchanged.

    It unpickles as a path. The Ray executor sends a copy to a worker that cannot see the original.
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


def cache_contents() -> list[Path]:
    """List what evalray keeps in the cache: the whole folder, unless other things lie in it."""
    root = cache_folder()
    found = sorted(root.iterdir()) if root.is_dir() else []
    own = [path for path in found if path.name in _KINDS]
    return [root] if own == found else own


def make_cache(kind: str) -> Path:
    """A folder of the cache that only its owner can enter, since it may hold protected text."""
    folder = cache_folder() / kind
    folder.mkdir(parents=True, exist_ok=True)
    (cache_folder() / kind.partition("/")[0]).chmod(_PRIVATE)
    for other in cache_contents():
        # A mounted volume is often another user's.
        with suppress(OSError):
            other.chmod(_PRIVATE)
    return folder


@contextmanager
def cached(kind: str, name: str) -> Iterator[Path]:
    """Yield a place in the cache, to one process at a time, so that it is filled only once."""
    folder = cache_folder() / kind
    try:
        with FileLock(make_cache(kind) / f".{name}.lock"):
            yield folder / name
    except OSError as error:
        raise InputError(
            f"Cannot write to the cache {folder}: {error.strerror}. "
            "Point EVALRAY_CACHE at a folder with room."
        ) from None


def cached_bytes(kind: str, name: str, make: Callable[[], bytes], afresh: bool = False) -> bytes:
    """Return the cached result of `make`, and call it if there is none or that is damaged."""
    with cached(kind, name) as path:
        if not afresh and path.is_file():
            checksum, _, content = path.read_bytes().partition(b"\n")
            if checksum == _checksum(content):
                return content
        content = make()
        with atomic_write(path) as draft:
            draft.write_bytes(_checksum(content) + b"\n" + content)
        return content


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once it is safely on disk."""
    # Parquet readers pass over names that start with a dot. The number is random because
    # containers that share a disk often have the same process id.
    draft = path.with_name(f".{path.name}.{secrets.randbits(48)}.tmp")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
