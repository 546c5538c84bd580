"""What the places that keep a blocklist, a file or Redis, have in common."""

import glob
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from evalray.blocklist.manifest import BlocklistManifest
from evalray.blocklist.storage import REBUILD
from evalray.errors import InputError

RESTORE = "Run `evalray blocklist restore` on a machine that has a copy, such as a server's."


class Unavailable(InputError):
    """The store cannot give or take the blocklist now."""


class Unreachable(Unavailable):
    """It does not answer."""


class Lost(Unavailable):
    """It answers, but lacks the blocklist or a part of it."""


class UnknownDocument(InputError):
    """The blocklist has no such document."""


class Store(Protocol):
    """Holds files that never change, and one manifest that names them."""

    @property
    def label(self) -> Path | str:
        """Its location, safe to show."""

    def stamp(self) -> str | None:
        """Quick to get, and different after every commit. None where there is no blocklist."""

    def header(self) -> dict[str, Any]:
        """The manifest as it is stored, in whichever format."""

    def read(self) -> BlocklistManifest: ...

    def folder_to_open(self) -> Path | None:
        """Where the files can be used as they lie, without a copy in the cache."""

    def fetch(self, name: str, target: Path) -> None: ...

    def missing(self, manifest: BlocklistManifest) -> list[str]:
        """The files that it names and the store lacks."""

    def require_free(self, overwrite: bool) -> None:
        """Refuse to build where something is that must not be replaced."""

    def draft(self, resumable: bool = False) -> AbstractContextManager[Path]:
        """A folder in which to prepare files. See `draft_in` and `resumable_draft`."""

    def commit(
        self, stamp: str | None, manifest: BlocklistManifest, files: Mapping[str, Path]
    ) -> bool:
        """Take the files and the manifest in one step, unless another writer came after `stamp`.

        Files that the manifest does not name are deleted.
        """


def already_exists(label: Path | str) -> InputError:
    return InputError(
        f"The blocklist {label} exists. Pass --overwrite to replace it, or extend it with "
        "`evalray blocklist add`."
    )


def lost_file(label: Path | str, name: str) -> Lost:
    if isinstance(label, Path):
        return Lost(f"The blocklist {label} has lost or damaged its file {name}. {REBUILD}")
    return Lost(
        f"Redis has lost or damaged a part of the blocklist {label} ({name}). Set its "
        f"maxmemory-policy to noeviction. {RESTORE}"
    )


@contextmanager
def draft_in(parent: Path, prefix: str) -> Iterator[Path]:
    """A temporary folder. If this process is killed, the next writer deletes it."""
    with _writing_in(parent):
        with FileLock(parent / f"{prefix}.lock"):
            for other in parent.glob(f"{glob.escape(prefix)}-*"):
                with suppress(Timeout, OSError), FileLock(other / "owner.lock", blocking=False):
                    shutil.rmtree(other)
            folder = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=parent))
            owner = FileLock(folder / "owner.lock")
            owner.acquire()
        try:
            yield folder
        finally:
            owner.release()
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def resumable_draft(folder: Path) -> Iterator[Path]:
    """A build's folder. If the build stops, the segments that it has finished wait for the next."""
    with _writing_in(folder.parent), FileLock(folder.with_name(f"{folder.name}.lock")):
        folder.mkdir(exist_ok=True)
        for half_written in folder.glob(".*.tmp"):
            half_written.unlink()
        try:
            yield folder
        except BaseException:
            if not any(folder.glob("*.segment")):
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _writing_in(parent: Path) -> Iterator[None]:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write in {parent}: {error}. Choose a writable folder with free space."
        ) from error
