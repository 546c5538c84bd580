"""One version of a blocklist, with all its files on this machine."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from evalray.blocklist.filter import FILTER_FILE, NgramFilter, Tokenizing, header_of
from evalray.blocklist.index import QuoteIndex
from evalray.blocklist.manifest import BlocklistManifest, SegmentInfo
from evalray.blocklist.parts import Record, Texts, compile_filter, read_records
from evalray.blocklist.saved_tokenizer import SavedTokenizer
from evalray.errors import InputError


class CachedVersion:
    """Maps its filters and its index at once. In the cache, that keeps all its files in place."""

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

    def texts(self, part: SegmentInfo) -> Texts:
        self.require_text(part, "Retrieving passages")
        return Texts(self.folder / part.text_file, verify=False)

    def records(self, part: SegmentInfo, purpose: str) -> Iterator[Record]:
        self.require_text(part, purpose)
        return read_records(self.folder, self.manifest, part)

    def require_text(self, part: SegmentInfo, purpose: str) -> None:
        if not part.has_text:
            raise InputError(
                f"{purpose} needs the documents' text, which an earlier evalray did not keep in "
                f"the blocklist {self.label} (n={self.manifest.n}, the tokenizer of "
                f"{self.manifest.tokenizer}). Build it again from its documents with "
                "`evalray blocklist build --overwrite`."
            )

    def filter_for(self, n: int, tokenizer: Tokenizing) -> NgramFilter:
        """Filters for another n or tokenizer are made from the text, and kept beside it."""
        if self.manifest.cut == (n, tokenizer.fingerprint):
            return self.filter
        recut = self.manifest.recut(n, tokenizer.name, tokenizer.fingerprint)
        for part in recut.parts:
            self.require_text(part, f"Blocking n={n} tokens of {tokenizer.name}")
        try:
            for part in recut.parts:
                path = self.folder / recut.filter_file(part)
                with FileLock(path.with_suffix(".lock")):
                    if not _is_whole(path):
                        compile_filter(self.folder, recut, part, tokenizer)
        except OSError as error:
            raise InputError(
                f"Cannot write a filter to {self.folder}: {error.strerror}. "
                "Point EVALRAY_CACHE at a folder with room."
            ) from None
        return self._filter(recut)

    def lost_in(self, newer: "CachedVersion") -> Iterator[tuple[SegmentInfo, list[int]]]:
        """The numbers of the documents that `newer` lacks though nobody removed them."""
        old, new = self.manifest, newer.manifest
        names = {part.name for part in new.parts}
        pairs = zip(old.parts, self.index.segments, strict=True)
        gone = [(part, segment) for part, segment in pairs if part.name not in names]
        if not gone or old.lineage in new.replaces:
            return
        removed = [key for key, when in new.withdrawn.items() if when > old.withdrawn.get(key, 0)]
        known = np.concatenate(
            [np.array(removed, np.uint64), *(segment.keys for segment in newer.index.segments)]
        )
        known.sort()
        for part, segment in gone:
            absent = known.searchsorted(segment.keys) == known.searchsorted(segment.keys, "right")
            if absent.any():
                yield part, np.flatnonzero(absent).tolist()

    def covering(self, newer: "CachedVersion") -> tuple[BlocklistManifest, int]:
        """`newer`, plus the segments of this one with documents that it has lost; and how many."""
        lost = list(self.lost_in(newer))
        if not lost:
            return newer.manifest, 0
        both = newer.manifest.with_parts([*newer.manifest.parts, *(part for part, _ in lost)])
        if both.cut != self.manifest.cut:
            both = both.recut(both.n, "", "")
        # The removals that `newer` records must still count as news next time.
        return both.but(withdrawn=self.manifest.withdrawn), sum(len(rows) for _, rows in lost)

    def _filter(self, manifest: BlocklistManifest) -> NgramFilter:
        files = [self.folder / name for name in manifest.filters]
        return NgramFilter(self.label, header_of(manifest), files)


_whole: set[tuple[Path, int]] = set()


def _is_whole(path: Path) -> bool:
    """Each file is read through once, not again for every new version."""
    if not path.exists():
        return False
    key = (path, path.stat().st_mtime_ns)
    if key not in _whole and FILTER_FILE.is_whole(path):
        _whole.add(key)
    return key in _whole
