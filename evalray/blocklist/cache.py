"""Opening a blocklist, and the cached copy of it that all processes on a machine share."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from evalray._util.files import atomic_write, cache_folder, make_cache
from evalray._util.urls import RedisUrl, is_url
from evalray.blocklist import migration
from evalray.blocklist.filter import FILTER_FILE, NgramFilter, Tokenizing, header_of
from evalray.blocklist.index import QuoteIndex
from evalray.blocklist.manifest import BlocklistManifest, SegmentInfo
from evalray.blocklist.segment_files import (
    KINDS,
    Record,
    SavedTokenizer,
    Texts,
    compile_filter,
    read_records,
)
from evalray.blocklist.storage import is_in_use, place, resolve
from evalray.blocklist.stores import FileStore, Store, lost_file, require
from evalray.errors import InputError
from evalray.hashing import digest

_NAME_LENGTH = 32
# Other caches, whose files are named after the segment that they were made from.
_DERIVED = ("characters", "passages")
# The derived filters that this process has verified, each with its time of writing.
_whole: set[tuple[Path, int]] = set()


class CacheError(InputError):
    """The cache cannot be written."""


class CachedVersion:
    """One version of a blocklist, with all its files on this machine.

    Its filters and index are mapped at once, which keeps the cache from deleting its files.
    """

    def __init__(
        self, label: Path | str, manifest: BlocklistManifest, folder: Path, stamp: str | None = None
    ) -> None:
        self.label, self.manifest, self.folder, self.stamp = label, manifest, folder, stamp
        # Documents that a server on this machine has seen, and that nobody has removed.
        self.lacking = 0
        self.index = QuoteIndex(folder, manifest.index, verify=False)
        self.filter = self._filter(manifest)

    @property
    def tokenizer(self) -> SavedTokenizer:
        manifest = self.manifest
        path = self.folder / manifest.tokenizer_file if manifest.tokenizer_file else None
        return SavedTokenizer(manifest.tokenizer, manifest.tokenizer_fingerprint, path)

    @property
    def warning(self) -> str | None:
        return self.loss or self.index.warning

    @property
    def loss(self) -> str | None:
        if not self.lacking:
            return None
        return (
            f"The blocklist {self.label} has lost {self.lacking:,} of the documents that a server "
            "on this machine saw in it. `evalray blocklist restore` puts them back."
        )

    def texts(self, segment: SegmentInfo) -> Texts:
        self.require_text(segment, "Retrieving passages")
        return Texts(self.folder / segment.text_file, verify=False)

    def records(self, segment: SegmentInfo, purpose: str) -> Iterator[Record]:
        self.require_text(segment, purpose)
        return read_records(self.folder, self.manifest, segment)

    def require_text(self, segment: SegmentInfo, purpose: str) -> None:
        if not segment.has_text:
            raise InputError(
                f"{purpose} needs the documents' text, which an earlier evalray did not keep in "
                f"the blocklist {self.label} (n={self.manifest.n}, the tokenizer of "
                f"{self.manifest.tokenizer}). Build it again from its documents with "
                "`evalray blocklist build --overwrite`."
            )

    def filter_for(self, n: int, tokenizer: Tokenizing) -> NgramFilter:
        """Filters for another n or tokenizer are made from the text, and kept beside it."""
        if self.manifest.ngram_spec == (n, tokenizer.fingerprint):
            return self.filter
        derived = self.manifest.with_ngrams(n, tokenizer.name, tokenizer.fingerprint)
        for segment in derived.segments:
            self.require_text(segment, f"Blocking n={n} tokens of {tokenizer.name}")
        try:
            for segment in derived.segments:
                path = self.folder / derived.filter_file(segment)
                with FileLock(path.with_suffix(".lock")):
                    if not _is_whole(path):
                        compile_filter(self.folder, derived, segment, tokenizer)
        except OSError as error:
            raise InputError(
                f"Cannot write a filter to {self.folder}: {error.strerror}. "
                "Point EVALRAY_CACHE at a folder with room."
            ) from None
        return self._filter(derived)

    def lost_in(self, newer: "CachedVersion") -> Iterator[tuple[SegmentInfo, list[int]]]:
        """The numbers of the documents that `newer` lacks though nobody removed them."""
        old, new = self.manifest, newer.manifest
        names = {segment.name for segment in new.segments}
        pairs = zip(old.segments, self.index.segments, strict=True)
        gone = [(segment, indexed) for segment, indexed in pairs if segment.name not in names]
        if not gone or old.lineage in new.replaces:
            return
        removed = [key for key, when in new.withdrawn.items() if when > old.withdrawn.get(key, 0)]
        known = np.concatenate(
            [np.array(removed, np.uint64), *(indexed.keys for indexed in newer.index.segments)]
        )
        known.sort()
        for segment, indexed in gone:
            absent = known.searchsorted(indexed.keys) == known.searchsorted(indexed.keys, "right")
            if absent.any():
                yield segment, np.flatnonzero(absent).tolist()

    def with_lost(self, newer: "CachedVersion") -> tuple[BlocklistManifest, int]:
        """`newer`, plus the segments of this one with documents that it has lost; and how many."""
        lost = list(self.lost_in(newer))
        if not lost:
            return newer.manifest, 0
        both = newer.manifest.plus(*(segment for segment, _ in lost))
        if both.ngram_spec != self.manifest.ngram_spec:
            both = both.with_ngrams(both.n, "", "")
        # The removals that `newer` records must still count as news next time.
        return both.replace(withdrawn=self.manifest.withdrawn), sum(len(rows) for _, rows in lost)

    def _filter(self, manifest: BlocklistManifest) -> NgramFilter:
        files = [self.folder / name for name in manifest.filters]
        return NgramFilter(self.label, header_of(manifest), files)


def _is_whole(path: Path) -> bool:
    """Each file is read through once, not again for every new version."""
    if not path.exists():
        return False
    key = (path, path.stat().st_mtime_ns)
    if key not in _whole and FILTER_FILE.is_whole(path):
        _whole.add(key)
    return key in _whole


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
        """The store's newest version. With `keep`, as for a server, `kept` gives it from now on."""
        with self.locked():
            newest = _consistently(self._store, self._download)
            old = self._read_kept()
            kept = newest.manifest if keep else None
            if old:
                kept, newest.lacking = old.with_lost(newest)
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
            kept = migration.migrate(header, self._link, self.folder, self._store.label)
            self._keep(kept)
            return kept
        return None

    def _link(self, name: str, target: Path) -> None:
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
