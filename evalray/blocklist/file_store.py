"""A blocklist on disk: the manifest in FILE, the segments' files in FILE.index."""

import glob
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from evalray.blocklist import index_folder
from evalray.blocklist.manifest import LIST_FILE, BlocklistManifest
from evalray.blocklist.storage import MISSHAPEN, REBUILD, place
from evalray.blocklist.stores import Lost, already_exists, draft_in, resumable_draft
from evalray.errors import InputError

_PREAMBLE_BYTES = 28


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
            index_folder.require_free(self.folder, overwrite)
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
        with index_folder.locked(self.folder):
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
            index_folder.publish(self.folder, manifest.index, manifest.files)
            return True

    def _clean_up(self) -> None:
        """Do what a writer that was killed just after its commit has left undone."""
        if self.stamp() is None:
            return
        with suppress(InputError), index_folder.locked(self.folder):
            if not self.missing(manifest := self.read()):
                index_folder.publish(self.folder, manifest.index, manifest.files)


def require(folder: Path, name: str) -> None:
    if not (folder / name).is_file():
        raise Lost(
            f"The folder {folder} is missing, incomplete or holds other documents. A blocklist is "
            f"its file and this folder together. {REBUILD}"
        )
