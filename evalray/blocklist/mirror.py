"""Opening a blocklist, and the copy of it that all processes on a machine share."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from evalray.blocklist import migration
from evalray.blocklist.file_store import FileStore, require
from evalray.blocklist.manifest import BlocklistManifest
from evalray.blocklist.parts import KINDS
from evalray.blocklist.storage import is_in_use, place, resolve
from evalray.blocklist.stores import Store, lost_file
from evalray.blocklist.version import CachedVersion
from evalray.errors import InputError
from evalray.files import atomic_write, cache_folder, make_cache
from evalray.hashing import digest
from evalray.redis_urls import RedisUrl, is_url

_NAME_LENGTH = 32
# Other caches, whose files are named after the segment that they were made from.
_DERIVED = ("characters", "passages")


class CacheError(InputError):
    """The cache cannot be written."""


def open_store(location: str | Path) -> migration.MigratingStore:
    if not is_url(location):
        return migration.MigratingStore(FileStore(resolve(location)))
    from evalray.blocklist.redis_store import RedisStore

    return migration.MigratingStore(RedisStore(RedisUrl(str(location))))


def open_version(store: Store, verify: bool = True) -> CachedVersion:
    """The newest version: a file's where it lies, and that of Redis through the cache."""
    if (folder := store.folder_to_open()) is None:
        return BlocklistCache(store, verify).open()
    verified: set[str] = set()

    def in_place(stamp: str | None, manifest: BlocklistManifest) -> CachedVersion:
        for name in manifest.files:
            require(folder, name)
            if verify and name not in verified:
                KINDS[Path(name).suffix].read(folder / name)
                verified.add(name)
        return CachedVersion(store.label, manifest, folder, stamp)

    return _consistently(store, in_place)


def _consistently(
    store: Store, attempt: Callable[[str | None, BlocklistManifest], CachedVersion]
) -> CachedVersion:
    while True:
        stamp = store.stamp()
        try:
            return attempt(stamp, store.read())
        except InputError:
            # A writer may have committed, and deleted files, since the manifest was read.
            if store.stamp() == stamp:
                raise


class BlocklistCache:
    """Holds the newest version, and older ones for as long as some process has them open."""

    def __init__(self, store: Store, verify: bool = True) -> None:
        self.folder = cache_folder() / "mirrors" / digest(str(store.label))
        self._store, self._verify = store, verify
        self._verified: set[str] = set()
        # What this machine's servers protect, for when they start while Redis is away.
        self._kept = self.folder / "kept.json"

    def open(self, keep: bool = False) -> CachedVersion:
        """The store's newest version. `keep` begins the record that `kept` reads."""
        with self.locked():
            newest = _consistently(self._store, self._download)
            old = self._read_kept()
            kept = newest.manifest if keep else None
            if old:
                kept, newest.lacking = old.covering(newest)
            if kept and (not old or kept != old.manifest):
                self._keep(kept)
            del old
            self._sweep(newest, kept)
        if isinstance(self._store.label, Path):
            self._forget_deleted_files()
        return newest

    def kept(self) -> CachedVersion | None:
        """The last version that a server here saw, with anything that the store has since lost."""
        with self.locked():
            return self._read_kept()

    @property
    def kept_since(self) -> float:
        return self._kept.stat().st_mtime

    def tidy(self, newest: CachedVersion) -> None:
        """Delete the files of earlier versions that have been closed since."""
        with self.locked():
            self._sweep(newest, self._kept_manifest())

    def is_whole(self, name: str) -> bool:
        path = self.folder / name
        if name in self._verified or not self._verify:
            return path.exists()
        if KINDS[path.suffix].is_whole(path):
            self._verified.add(name)
        return name in self._verified

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            make_cache(f"mirrors/{self.folder.name}")
            with FileLock(self.folder / ".lock"):
                yield
        except OSError as error:
            raise CacheError(
                f"Cannot write to the cache {self.folder}: {error.strerror}. "
                "Point EVALRAY_CACHE at a folder with room."
            ) from None

    def _download(self, stamp: str | None, manifest: BlocklistManifest) -> CachedVersion:
        for name in manifest.files:
            if not self.is_whole(name):
                self._fetch(name)
        return CachedVersion(self._store.label, manifest, self.folder, stamp)

    def _fetch(self, name: str) -> None:
        path = self.folder / name
        try:
            self._store.fetch(name, path)
        except FileNotFoundError:
            raise lost_file(self._store.label, name) from None
        if not KINDS[path.suffix].is_whole(path):
            path.unlink()
            raise lost_file(self._store.label, name)
        self._verified.add(name)

    def _read_kept(self) -> CachedVersion | None:
        manifest = self._kept_manifest()
        if manifest and all(map(self.is_whole, manifest.files)):
            return CachedVersion(self._store.label, manifest, self.folder)
        return None

    def _kept_manifest(self) -> BlocklistManifest | None:
        with suppress(OSError, ValueError, InputError):
            header = json.loads(self._kept.read_bytes())
            if not migration.is_old(header):
                return BlocklistManifest.stored(header)
            kept = migration.migrate(header, self._place, self.folder, self._store.label)
            self._keep(kept)
            return kept
        return None

    def _place(self, name: str, target: Path) -> None:
        place(self.folder / name, target)

    def _keep(self, manifest: BlocklistManifest) -> None:
        with atomic_write(self._kept) as draft:
            draft.write_text(manifest.model_dump_json())

    def _sweep(self, newest: CachedVersion, kept: BlocklistManifest | None) -> None:
        needed = [*newest.manifest.files, *(kept.files if kept else ())]
        _sweep(self.folder, {name[:_NAME_LENGTH] for name in needed})
        self._verified.intersection_update(needed)

    def _forget_deleted_files(self) -> None:
        """The links in a copy would keep the space of a deleted blocklist taken."""
        with suppress(OSError):
            (self.folder / "origin").symlink_to(self._store.label)
        for origin in self.folder.parent.glob("*/"):
            if (origin / "origin").is_symlink() and not os.path.exists(origin / "origin"):  # noqa: PTH110
                with suppress(OSError), FileLock(origin / ".lock", blocking=False):
                    _sweep(origin, set())
                    shutil.rmtree(origin / migration.FOLDER)


def _sweep(folder: Path, needed: set[str]) -> None:
    """Delete all files of each segment that is not needed, once none of them is mapped."""
    unneeded: dict[str, list[Path]] = {}
    for path in folder.iterdir():
        # A dot marks a draft, which a killed process may have left.
        name = path.name.lstrip(".")[:_NAME_LENGTH]
        if len(name) == _NAME_LENGTH and name not in needed:
            unneeded.setdefault(name, []).append(path)
    for name, paths in unneeded.items():
        for kind in _DERIVED:
            paths += (cache_folder() / kind).glob(f"{name}-*")
        if not any(map(is_in_use, paths)):
            for path in paths:
                with suppress(OSError):
                    path.unlink()
