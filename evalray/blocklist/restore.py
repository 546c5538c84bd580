"""Finding what Redis has lost of a blocklist, and putting it back from a server's copy."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from evalray.blocklist import changes
from evalray.blocklist.cache import BlocklistCache, CachedVersion, open_store, open_version
from evalray.blocklist.manifest import BlocklistManifest
from evalray.blocklist.segment_files import KINDS, Record
from evalray.blocklist.stores import Lost, Store, Unavailable, lost_file
from evalray.data import Document
from evalray.errors import InputError


def _damaged_files(store: Store, manifest: BlocklistManifest) -> list[str]:
    """Those that the store lacks or has spoilt. It reads them all, and trusts no copy."""
    damaged = []
    with store.draft() as folder:
        for name in manifest.files:
            with suppress(Lost):
                store.fetch(name, folder / name)
            if not KINDS[Path(name).suffix].is_whole(folder / name):
                damaged.append(name)
            (folder / name).unlink(missing_ok=True)
    return damaged


def verified_version(store: Store) -> CachedVersion:
    """The newest version, once the store itself, and not just the cache, is known to be whole."""
    while True:
        version = open_version(store)
        damaged = [] if isinstance(store.label, Path) else _damaged_files(store, version.manifest)
        if not damaged:
            return version
        if store.stamp() == version.stamp:
            raise lost_file(store.label, damaged[0])


def restore_blocklist(location: str | Path) -> int:
    """Put back, from this machine's copy, what Redis has lost. Returns how many documents."""
    store = open_store(location)
    if isinstance(store.label, Path):
        raise InputError("Only a blocklist in Redis is restored. Copy a file from its backup.")
    if (kept := BlocklistCache(store).kept()) is None:
        raise InputError(
            f"This machine has no copy of {store.label}. Run this where a server has followed it, "
            "with the same EVALRAY_CACHE, or build it again."
        )
    return restore(store, kept)


def restore(store: Store, kept: CachedVersion) -> int:
    while True:
        stamp = store.stamp()
        try:
            manifest, restored = store.read(), 0
        except Lost:
            manifest, restored = kept.manifest, kept.index.documents
        damaged = _damaged_files(store, manifest)
        files = {name: kept.folder / name for name in damaged if (kept.folder / name).exists()}
        if len(files) < len(damaged) and store.stamp() == stamp:
            # What cannot be mended is given up only by an explicit `build --overwrite`.
            raise Unavailable(
                f"Redis has lost a part of {store.label} that this machine's copy lacks too. "
                "Restore it from another machine, or build it again with --overwrite."
            )
        with store.draft():
            if not (files or restored) or store.commit(stamp, manifest, files):
                break
    newest, lost = open_version(store, verify=False), []
    for segment, rows in kept.lost_in(newest):
        records = list(kept.records(segment, "Restoring"))
        lost += [records[row] for row in rows]
    if not lost:
        return restored
    known = (
        _KnownIds(kept.manifest, lost)
        if kept.manifest.ngram_spec == newest.manifest.ngram_spec
        else None
    )
    documents = (Document(record.name, record.text) for record in lost)
    return restored + changes.add(store, documents, known).added


class _KnownIds:
    """Stands in for the tokenizer, for documents whose ids are known."""

    def __init__(self, manifest: BlocklistManifest, records: Sequence[Record]) -> None:
        self.name, self.fingerprint = manifest.tokenizer, manifest.tokenizer_fingerprint
        self._ids = {record.text: record.ids for record in records if record.ids is not None}

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._ids[text].tolist() for text in texts]
