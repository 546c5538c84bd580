"""Files of the driver's that a worker needs, and the one copy of them on a node that lacks them."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from evalray._util.files import WorkerFile, atomic_write, cached, file_hash
from evalray.errors import EvalrayError, InputError
from evalray.hashing import digest

CHUNK_BYTES = 2**23


class DriverFiles(Protocol):
    def hash_of(self, path: Path) -> str: ...

    def read(self, path: Path, start: int, size: int) -> bytes: ...


@dataclass(frozen=True)
class _File:
    path: Path
    size: int
    modified: int

    def is_here(self, driver: DriverFiles) -> bool:
        with suppress(OSError):
            status = self.path.stat()
            return status.st_size == self.size and (
                status.st_mtime_ns == self.modified
                or file_hash(self.path) == driver.hash_of(self.path)
            )
        return False

    def copy_to(self, target: Path, driver: DriverFiles) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        # The caller holds the lock, so any draft is from a worker that died.
        for stale in target.parent.glob(".*.tmp"):
            stale.unlink()
        content = hashlib.sha256()
        with atomic_write(target) as draft, draft.open("wb") as file:
            for start in range(0, self.size, CHUNK_BYTES):
                chunk = driver.read(self.path, start, CHUNK_BYTES)
                content.update(chunk)
                file.write(chunk)
            if file.tell() != self.size or content.hexdigest() != driver.hash_of(self.path):
                raise EvalrayError(
                    f"{self.path} changed on its way to a worker. Run the command again."
                )


@dataclass(frozen=True)
class FileSnapshot:
    """A file, or some files of a folder, as they were when the run began."""

    path: Path
    files: tuple[_File, ...]

    @classmethod
    def of(cls, carried: WorkerFile) -> "FileSnapshot":
        path = Path(carried.path).absolute()
        paths = [path / name for name in carried.names] or [path]
        if paths == [path] and path.is_dir():
            paths = sorted(filter(Path.is_file, path.rglob("*")))
        try:
            statuses = {one: one.stat() for one in paths}
        except OSError as error:
            raise InputError(
                f"The workers need {error.filename}, which cannot be read: {error.strerror}."
            ) from None
        return cls(
            path, tuple(_File(at, it.st_size, it.st_mtime_ns) for at, it in statuses.items())
        )

    def obtain(self, driver: DriverFiles) -> Path:
        """The original where this node sees it as the driver does, and otherwise a copy."""
        if all(file.is_here(driver) for file in self.files):
            return self.path
        files = {file.path.relative_to(self.path.parent): file for file in self.files}
        name = digest([(str(at), driver.hash_of(file.path)) for at, file in files.items()])
        with cached("carried", name) as folder:
            for at, file in files.items():
                copy = folder / at
                if not copy.is_file() or file_hash(copy) != driver.hash_of(file.path):
                    file.copy_to(copy, driver)
            return folder / self.path.name
