"""Opening what earlier releases stored. No other module knows formats 1 and 2.

Their files are turned into today's in the cache, and the store is left as it is until somebody
changes the blocklist. Format 2 has all that a build needs. Format 1 has a token filter, which is
kept, and the documents' lower-cased words, which are indexed in place of their text.
"""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from evalray._util.files import cache_folder, cached, cached_bytes
from evalray.blocklist.filter import FILTER_FILE
from evalray.blocklist.manifest import BlocklistManifest, FileName, Name, SegmentInfo, index_of
from evalray.blocklist.segment import (
    SEGMENT_FILE,
    TEXT_HASH_BYTES,
    IndexedDocument,
    Segment,
    batches,
)
from evalray.blocklist.segment_files import KINDS, Record, write_segment
from evalray.blocklist.storage import MISSHAPEN, REBUILD, FileKind, place, unpack
from evalray.blocklist.stores import Store
from evalray.errors import InputError
from evalray.hashing import digest

logger = logging.getLogger(__name__)

_WORDS_FILE = FileKind(b"evalray.quotes\r\n", "quote index segment")
_TEXT_FILE = FileKind(b"evalray.text\0\0\r\n", "blocklist's text")
_IDS_FILE = FileKind(b"evalray.ids\0\0\0\r\n", "blocklist's tokens")
_SETTINGS = ("n", "error_rate", "tokenizer", "tokenizer_fingerprint")
FOLDER = "migrated"

# Puts the old file of this name at this path.
Fetch = Callable[[str, Path], None]


class _OldSegment(BaseModel):
    name: Name
    rate: float = Field(ge=0, le=1)
    # Set where the segment is of format 1.
    shared_filter: FileName | None = None


class MigratingStore:
    """A store that reads as today's format, whichever it has."""

    def __init__(self, store: Store) -> None:
        self._store, self.label = store, store.label
        self._migrated = f"mirrors/{digest(str(store.label))}"
        self._files = cache_folder() / self._migrated / FOLDER

    def stamp(self) -> str | None:
        return self._store.stamp()

    def header(self) -> dict[str, Any]:
        return self._store.header()

    def read(self) -> BlocklistManifest:
        stamp, header = self.stamp(), self.header()
        if not is_old(header):
            shutil.rmtree(self._files, ignore_errors=True)
            return self._store.read()
        with cached(self._migrated, FOLDER) as folder:

            def make() -> bytes:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                logger.info("Indexing %s anew in the cache, since its format is older.", self.label)
                manifest = migrate(header, self._fetch_old, folder, self.label)
                return manifest.model_dump_json().encode()

            record = partial(cached_bytes, self._migrated, f"{digest(header)}.json", make)
            try:
                manifest = BlocklistManifest.model_validate_json(record())
                if all((folder / name).exists() for name in manifest.files):
                    return manifest
                return BlocklistManifest.model_validate_json(record(afresh=True))
            except InputError:
                if self.stamp() == stamp:
                    raise
        return self.read()

    def folder_to_open(self) -> Path | None:
        folder = self._store.folder_to_open()
        return None if folder is None or is_old(self.header()) else folder

    def fetch(self, name: str, target: Path) -> None:
        if (migrated := self._files / name).exists():
            if not KINDS[migrated.suffix].is_whole(migrated):
                migrated.unlink()
                self.read()
            return place(migrated, target)
        return self._store.fetch(name, target)

    def missing(self, manifest: BlocklistManifest) -> list[str]:
        return [name for name in self._store.missing(manifest) if not (self._files / name).exists()]

    def require_free(self, overwrite: bool) -> None:
        self._store.require_free(overwrite)

    def lineages(self) -> tuple[str, ...]:
        """Those that `build --overwrite` ends. It need not index what it is about to replace."""
        with suppress(InputError, *MISSHAPEN):
            header = self.header()
            return (*header.get("replaces", ()), header.get("lineage") or header["digest"][:16])
        return ()

    def draft(self, resumable: bool = False) -> AbstractContextManager[Path]:
        return self._store.draft(resumable)

    def commit(
        self, stamp: str | None, manifest: BlocklistManifest, files: Mapping[str, Path]
    ) -> bool:
        migrated = {n: self._files / n for n in manifest.files if (self._files / n).exists()}
        return self._store.commit(stamp, manifest, {**migrated, **files})

    def _fetch_old(self, name: str, target: Path) -> None:
        # In format 1 the blocklist's own file is its filter.
        if isinstance(self.label, Path) and name == _own_filter(self.header()):
            return place(self.label, target)
        return self._store.fetch(name, target)


def is_old(header: Mapping[str, Any]) -> bool:
    return "format" not in header


def migrate(
    header: Mapping[str, Any], fetch: Fetch, folder: Path, label: Path | str
) -> BlocklistManifest:
    """Write today's files for an old manifest into `folder`."""
    try:
        return _migrate(header if "parts" in header else _as_format_2(header), fetch, folder)
    except MISSHAPEN:
        raise InputError(f"The blocklist {label} is damaged. {REBUILD}") from None


def current_index(path: Path, manifest: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    """The folder and manifest of a quote index that is opened without its blocklist."""
    if not is_old(manifest):
        return path, manifest

    def has_text(name: str) -> bool:
        return (path / name).with_suffix(".text").exists()

    def entries(name: str) -> Iterator[IndexedDocument]:
        if not has_text(name):
            return _words(path / name)
        return (IndexedDocument.of(*pair) for pair in _texts((path / name).with_suffix(".text")))

    def make() -> bytes:
        folder.mkdir(exist_ok=True)
        names = [
            Segment.write(folder, batch, is_exact).path.name
            for is_exact, old in groupby(manifest["segments"], has_text)
            for batch in batches(chain.from_iterable(map(entries, old)))
        ]
        return " ".join(names).encode()

    folder = cache_folder() / FOLDER / digest(manifest, *map(has_text, manifest["segments"]))
    record = partial(cached_bytes, FOLDER, f"{folder.name}.names", make)
    names = record().decode().split()
    if not all(SEGMENT_FILE.is_whole(folder / name) for name in names):
        record(afresh=True)
    return folder, index_of(names)


def _own_filter(header: Mapping[str, Any]) -> str | None:
    return None if "parts" in header else f"{header['digest'][:32]}.filter"


def _as_format_2(header: Mapping[str, Any]) -> dict[str, Any]:
    if header["unit"] != "token":
        raise ValueError("format 1 knew no other unit")
    names = [name.removesuffix(".segment") for name in header["index"]["segments"]]
    shared = {
        "rate": header["current_error_rate"] / len(names),
        "shared_filter": _own_filter(header),
    }
    return {
        **{key: header[key] for key in _SETTINGS},
        "parts": [{"name": name, **shared} for name in names],
        "lineage": header["digest"][:16],
    }


def _migrate(header: Mapping[str, Any], fetch: Fetch, folder: Path) -> BlocklistManifest:
    manifest = BlocklistManifest.model_validate({**header, "parts": ()})
    if manifest.tokenizer_file:
        fetch(manifest.tokenizer_file, folder / manifest.tokenizer_file)

    def fetched(names: Iterable[str]) -> Iterator[Path]:
        # One at a time, so the disk need not hold the old blocklist twice.
        for name in names:
            fetch(name, path := folder / f"old-{name}")
            yield path
            path.unlink()

    def records(segment: _OldSegment) -> Iterator[Record]:
        ids_files = [f"{segment.name}-{digest(manifest.tokenizer_fingerprint)}.ids"]
        ids = [
            own
            for path in fetched(ids_files * bool(manifest.tokenizer_fingerprint))
            for own in _ids(path)
        ]
        for path in fetched([f"{segment.name}.text"]):
            for number, (name, text) in enumerate(_texts(path)):
                yield Record(name, text, ids[number] if ids else None)

    old_segments = map(_OldSegment.model_validate, header["parts"])
    for shared, some in groupby(old_segments, lambda segment: segment.shared_filter):
        old = list(some)
        if shared is None:
            for batch in batches(chain.from_iterable(map(records, old))):
                manifest = manifest.plus(write_segment(folder, manifest, batch, manifest.next_rate))
            continue
        fetch(shared, folder / shared)
        if not FILTER_FILE.read(folder / shared)[0]["digest"].startswith(shared[:32]):
            raise ValueError("the filter is another blocklist's")
        entries = chain.from_iterable(map(_words, fetched(f"{p.name}.segment" for p in old)))
        written = [Segment.write(folder, batch, is_exact=False) for batch in batches(entries)]
        rate = sum(segment.rate for segment in old) / len(written)
        for one in written:
            name, count = one.path.stem, one.documents
            segment = SegmentInfo(name=name, rate=rate, documents=count, shared_filter=shared)
            manifest = manifest.plus(segment)
    return manifest


def _texts(path: Path) -> Iterator[tuple[str, str]]:
    _, arrays = _TEXT_FILE.read(path)
    for number in range(len(arrays["name_offsets"]) - 1):
        name = unpack(arrays["names"], arrays["name_offsets"], number)
        yield name, unpack(arrays["texts"], arrays["text_offsets"], number)


def _ids(path: Path) -> list[Any]:
    _, arrays = _IDS_FILE.read(path)
    return np.split(arrays["ids"].copy(), arrays["lengths"].cumsum()[:-1])


def _words(path: Path) -> Iterator[IndexedDocument]:
    _, arrays = _WORDS_FILE.read(path)
    packed = (arrays["vocabulary"], arrays["vocabulary_offsets"])
    vocabulary = [unpack(*packed, number) for number in range(len(packed[1]) - 1)]
    hashes, start = arrays["text_hashes"].reshape(-1, TEXT_HASH_BYTES), 0
    for number, end in enumerate(arrays["document_ends"].tolist()):
        words = " ".join(map(vocabulary.__getitem__, arrays["symbols"][start:end].tolist()))
        name = unpack(arrays["names"], arrays["name_offsets"], number)
        yield IndexedDocument(name, hashes[number].tobytes(), words)
        start = end + 1
