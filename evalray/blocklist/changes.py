"""Changes to a blocklist. Each is prepared without a lock, and redone if another comes first."""

import logging
import random
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from evalray._util.urls import shown
from evalray.blocklist.cache import CachedVersion, open_version
from evalray.blocklist.filter import Tokenizing
from evalray.blocklist.ingest import DocumentRegistry, Ingestion, NewSegments
from evalray.blocklist.manifest import BlocklistManifest, SegmentInfo
from evalray.blocklist.segment import SEGMENT_BYTES, Segment, hash_text
from evalray.blocklist.segment_files import Record, save_tokenizer, write_segment
from evalray.blocklist.storage import unpack
from evalray.blocklist.stores import Store, UnknownDocument
from evalray.data import Document
from evalray.errors import InputError

logger = logging.getLogger(__name__)

# A merge may always be this large, or else so many times the add that leads to it. So the small add
# of a takedown never makes the servers fetch much, or derive filters from much.
MERGED_BYTES = 1 << 20
_MERGED_PER_ADDED = 64
_FEWEST_MERGED = 4


def add(store: Store, documents: Iterable[Document], tokenizer: Tokenizing | None) -> Ingestion:
    # A wrong path is refused before a lock file is left beside it.
    first = open_version(store, verify=False)
    own = _checked(first, tokenizer)
    with store.draft() as folder:
        new = NewSegments(folder, first.manifest, first.index.segments, documents, own)

        def change(version: CachedVersion) -> BlocklistManifest | None:
            nonlocal new
            manifest, stored = version.manifest, version.index.segments
            if new.segments and manifest != new.base and not new.can_follow(manifest, stored):
                new = new.rebased(manifest, stored, _checked(version, tokenizer))
            if not new.segments:
                return None
            if tokenizer and manifest.tokenizer_fingerprint and not manifest.tokenizer_file:
                manifest = manifest.replace(tokenizer_file=save_tokenizer(tokenizer, folder))
            return manifest.plus(*new.segments)

        _commit(store, folder, change)
        return new.ingestion


def remove(store: Store, names: Sequence[str], texts: Sequence[str]) -> list[str]:
    """Rebuild the segments that hold these documents without them. Returns their names."""
    open_version(store, verify=False)
    removed: list[str] = []
    # A large segment takes long, so it is not rebuilt again because an add came in between.
    rebuilt: dict[tuple[SegmentInfo, frozenset[int]], SegmentInfo] = {}

    def change(version: CachedVersion) -> BlocklistManifest | None:
        manifest, rows_to_remove = version.manifest, _find(version, names, texts)
        withdrawn, segments = dict(manifest.withdrawn), []
        removed.clear()
        for number, segment in enumerate(manifest.segments):
            if number not in rows_to_remove:
                segments.append(segment)
                continue
            version.require_text(segment, "Removing a document")
            indexed, rows = version.index.segments[number], frozenset(rows_to_remove[number])
            for row in sorted(rows):
                removed.append(unpack(*indexed.names, row))
                key = int(indexed.keys[row])
                withdrawn[key] = max(time.time_ns(), withdrawn.get(key, 0) + 1)
            if len(rows) == segment.documents:
                continue
            if (segment, rows) not in rebuilt:
                records = enumerate(version.records(segment, "Removing a document"))
                left = (record for row, record in records if row not in rows)
                rebuilt[segment, rows] = rebuild(folder, version, left, segment.rate)
            segments.append(rebuilt[segment, rows])
        return manifest.with_segments(segments).replace(withdrawn=withdrawn) if removed else None

    with store.draft() as folder:
        _commit(store, folder, change)
    return removed


def merge(store: Store, added: int) -> None:
    """Join the newest segments of like size, which keeps their number logarithmic in the adds.

    It follows an add of `added` bytes, which stands whatever becomes of the merge.
    """
    try:
        _merge(store, added)
    except InputError as error:
        logger.warning("Small segments were not merged. %s", error)


def _merge(store: Store, added: int) -> None:
    limit = min(max(MERGED_BYTES, _MERGED_PER_ADDED * added), SEGMENT_BYTES)
    if not (run := _mergeable(store.read().segments, limit)):
        return
    merged: list[SegmentInfo] = []

    def change(version: CachedVersion) -> BlocklistManifest | None:
        segments = version.manifest.segments
        at = segments.index(run[0]) if run[0] in segments else 0
        # Whoever has changed them meanwhile will merge in turn.
        if segments[at : at + len(run)] != run:
            return None
        if not merged:
            records = (record for segment in run for record in version.records(segment, "Merging"))
            merged.append(rebuild(folder, version, records, max(segment.rate for segment in run)))
        return version.manifest.with_segments([*segments[:at], *merged, *segments[at + len(run) :]])

    with store.draft() as folder:
        _commit(store, folder, change)


def rebuild(
    folder: Path, version: CachedVersion, records: Iterable[Record], rate: float
) -> SegmentInfo:
    return write_segment(folder, version.manifest, records, rate, version.tokenizer)


def _commit(
    store: Store, folder: Path, change: Callable[[CachedVersion], BlocklistManifest | None]
) -> None:
    """Apply `change`, which puts its new files in `folder`, to whatever version is the newest."""
    for attempt in count():
        version = open_version(store, verify=False)
        try:
            if (manifest := change(version)) is None:
                return
            # A file that the store has lost goes back, if this machine still has it.
            lost = {name: version.folder / name for name in store.missing(manifest)}
            new = {name: folder / name for name in manifest.files}
            files = {
                name: path for own in (lost, new) for name, path in own.items() if path.exists()
            }
            if store.commit(version.stamp, manifest, files):
                return
        except InputError as error:
            # The files being read may have been deleted by the writer of a newer version.
            if isinstance(error, UnknownDocument) or store.stamp() == version.stamp:
                raise
        time.sleep(random.uniform(0, 0.005 * min(attempt + 1, 20)))


@cache
def warm_up() -> None:
    """Compile the kernels that an add uses, which can take many times as long as the add."""
    manifest = BlocklistManifest(n=1, error_rate=0.1, tokenizer_fingerprint="any")
    with TemporaryDirectory() as name:
        record = Record("a", "a", np.zeros(1, np.int32))
        segment = write_segment(Path(name), manifest, [record], 0.1)
        DocumentRegistry([Segment(Path(name, segment.index_file), verify=False)]).find_name("a")


def _checked(version: CachedVersion, tokenizer: Tokenizing | None) -> Tokenizing:
    if tokenizer is None or not version.manifest.tokenizer_fingerprint:
        return version.tokenizer
    version.filter.require(tokenizer, version.manifest.n)
    return tokenizer


def _find(
    version: CachedVersion, names: Sequence[str], texts: Sequence[str]
) -> dict[int, set[int]]:
    registry = DocumentRegistry(version.index.segments)
    wanted = [(f"named {shown(name)[:80]!r}", registry.find_name(name)) for name in names]
    for text in texts:
        wanted.append(
            (f"with just the text {shown(text)[:80]!r}", registry.find_text(hash_text(text)))
        )
    found: dict[int, set[int]] = {}
    for description, position in wanted:
        if position is None:
            raise UnknownDocument(
                f"The blocklist {version.label} has no document {description}, so nothing was "
                "removed. `evalray blocklist check` names the document that a quote comes from."
            )
        found.setdefault(position[0], set()).add(position[1])
    return found


def _mergeable(segments: tuple[SegmentInfo, ...], limit: int) -> tuple[SegmentInfo, ...]:
    size = taken = 0
    for segment in reversed(segments):
        is_larger = taken and segment.size > 2 * size
        if is_larger or not segment.has_text or size + segment.size > limit:
            break
        size, taken = size + segment.size, taken + 1
    return segments[-taken:] if taken >= _FEWEST_MERGED else ()
