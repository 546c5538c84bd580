"""What a blocklist needs of the place that keeps it, and the store in a file.

On disk the manifest is FILE, and the segments' files lie in FILE.index. That folder has a manifest
of its own, so that it also opens as a quote index alone.
"""

import glob
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from evalray.blocklist.manifest import FILE_NAME, FORMAT, LIST_FILE, BlocklistManifest
from evalray.blocklist.storage import MISSHAPEN, REBUILD, Arrays, FileKind, place
from evalray.errors import InputError

RESTORE = "Run `evalray blocklist restore` on a machine that has a copy, such as a server's."
MANIFEST = "manifest"
_SEGMENT_OR_DRAFT = re.compile(rf"{FILE_NAME}|\.({FILE_NAME}|{MANIFEST})\.\d+\.tmp")
_PREAMBLE_BYTES = 28


def _is_sound(manifest: dict[str, Any], _: Arrays) -> bool:
    names = manifest["segments"]
    are_files = isinstance(names, list) and all(re.fullmatch(FILE_NAME, name) for name in names)
    return are_files and isinstance(manifest["digest"], str)


MANIFEST_FILE = FileKind(b"evalray.index\0\r\n", "quote index", FORMAT, is_sound=_is_sound)


class Unavailable(InputError):
    """The store cannot give or take the blocklist now."""


class Unreachable(Unavailable):
    """The store does not answer."""


class Lost(Unavailable):
    """The store answers, but lacks the blocklist or a part of it."""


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


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait to be the only writer of an index and of the filter beside it."""
    with _writing_in(folder.parent), FileLock(folder.with_name(f".{folder.name}.lock")):
        yield


def require_free(folder: Path, overwrite: bool) -> None:
    """Refuse a place that holds someone's files, or an index that is not to be replaced."""
    if MANIFEST_FILE.matches(folder / MANIFEST):
        if not overwrite:
            raise InputError(f"The quote index {folder} exists. Pass --overwrite to replace it.")
    elif folder.exists() and not (
        folder.is_dir() and all(_SEGMENT_OR_DRAFT.fullmatch(p.name) for p in folder.iterdir())
    ):
        raise InputError(
            f"{folder} exists and is not a quote index, so it is never overwritten. Move it, or "
            "choose another path."
        )


def publish(folder: Path, manifest: dict[str, Any], others: Sequence[str] = ()) -> None:
    """Make these segments the index, and delete the rest. Readers keep what they have mapped."""
    MANIFEST_FILE.write(folder / MANIFEST, manifest, {})
    for name in {path.name for path in folder.iterdir()} - {*manifest["segments"], *others}:
        if _SEGMENT_OR_DRAFT.fullmatch(name):
            (folder / name).unlink()


class FileStore:
    def __init__(self, path: Path) -> None:
        self.label = self.path = path
        self.folder = path.with_name(f"{path.name}.index") if path.name else path

    def stamp(self) -> str | None:
        try:
            with self.path.open("rb") as file:
                # The preamble has the header's length and checksum.
                return f"{file.read(_PREAMBLE_BYTES).hex()}-{self.path.stat().st_mtime_ns}"
        except OSError:
            return None

    def header(self) -> dict[str, Any]:
        return LIST_FILE.read(self.path, verify=False)[0]

    def read(self) -> BlocklistManifest:
        try:
            return BlocklistManifest.stored(self.header())
        except MISSHAPEN:
            raise InputError(f"The blocklist {self.path} is damaged. {REBUILD}") from None

    def folder_to_open(self) -> Path:
        return self.folder

    def fetch(self, name: str, target: Path) -> None:
        require(self.folder, name)
        place(self.folder / name, target)

    def missing(self, manifest: BlocklistManifest) -> list[str]:
        return [name for name in manifest.files if not (self.folder / name).is_file()]

    def require_free(self, overwrite: bool) -> None:
        path = self.path
        try:
            if path.exists() and not LIST_FILE.matches(path):
                raise InputError(
                    f"{path} exists and is not a blocklist, so it is never overwritten. Move it, "
                    "or choose another path."
                )
            if path.exists() and not overwrite:
                raise already_exists(path)
            require_free(self.folder, overwrite)
        except OSError as error:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Choose another path."
            ) from None

    def draft(self, resumable: bool = False) -> AbstractContextManager[Path]:
        self._clean_up()
        if resumable:
            return resumable_draft(self.path.with_name(f".{self.path.name}.build"))
        return draft_in(self.path.parent, f".{self.path.name}.draft")

    def commit(
        self, stamp: str | None, manifest: BlocklistManifest, files: Mapping[str, Path]
    ) -> bool:
        with locked(self.folder):
            if self.stamp() != stamp:
                return False
            self.folder.mkdir(exist_ok=True)
            for name in manifest.files:
                if name in files:
                    place(files[name], self.folder / name)
                require(self.folder, name)
            for abandoned in self.path.parent.glob(f".{glob.escape(self.path.name)}.*.tmp"):
                if abandoned.name[len(self.path.name) + 2 : -len(".tmp")].isdigit():
                    abandoned.unlink()
            LIST_FILE.write(self.path, manifest.model_dump(mode="json"), {})
            publish(self.folder, manifest.index, manifest.files)
            return True

    def _clean_up(self) -> None:
        """Do what a writer that was killed just after its commit has left undone."""
        if self.stamp() is None:
            return
        with suppress(InputError), locked(self.folder):
            if not self.missing(manifest := self.read()):
                publish(self.folder, manifest.index, manifest.files)


def require(folder: Path, name: str) -> None:
    if not (folder / name).is_file():
        raise Lost(
            f"The folder {folder} is missing, incomplete or holds other documents. A blocklist is "
            f"its file and this folder together. {REBUILD}"
        )
