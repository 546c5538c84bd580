"""Making segments of new documents. Each text is stored once, under a name of its own."""

import logging
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evalray._util.jit import kernel
from evalray.blocklist.filter import Tokenizing
from evalray.blocklist.manifest import BlocklistManifest
from evalray.blocklist.segment import Segment, batches, hash_text
from evalray.blocklist.segment_files import (
    NO_TOKENIZER,
    Compiler,
    Record,
    Texts,
    compile_segments,
    count_ids,
    write_text,
)
from evalray.blocklist.storage import decode, encode, pack, unpack
from evalray.data import Document
from evalray.data.notices import warn
from evalray.errors import InputError
from evalray.text.letters import Bytes, words_in
from evalray.text.search import Longs

logger = logging.getLogger(__name__)

_MOST_NAMES = 1000

Keys = NDArray[np.uint64]
# A segment's number, and a document's number in it.
Position = tuple[int, int]


@dataclass(frozen=True)
class Ingestion:
    """What became of the documents of one build or add."""

    added: int
    repeated: int  # Their text was there already.
    too_short: int  # Added, but with fewer than n tokens or, without a token filter, n words.
    names: tuple[str, ...]  # What the first thousand are called in the blocklist.
    size: int  # Of the text that was added, in bytes.


class NewSegments:
    """Segments in `folder` that can follow those of `base`, whose indexes are `stored`."""

    def __init__(
        self,
        folder: Path,
        base: BlocklistManifest,
        stored: Sequence[Segment],
        documents: Iterable[Document],
        tokenizer: Tokenizing = NO_TOKENIZER,
        compiler: Compiler = compile_segments,
        segment_bytes: int | None = None,
    ) -> None:
        self.base, self._folder = base, folder
        self._repeated = self._few_words = 0
        # The names of the first documents, and the ids that the new ones among them came with.
        self._names: list[str] = []
        self._given_ids: dict[str, str] = {}
        grown = base
        with closing(_Deduplicator(stored, len(base.withdrawn))) as seen:
            for batch in batches(self._new_records(documents, seen), segment_bytes):
                grown = grown.plus(write_text(folder, base, batch, grown.next_rate))
        self.segments = grown.segments[len(base.segments) :]
        if not self.segments and not self._repeated:
            raise InputError(
                "There is no text to protect: the documents are missing or blank. Check the data "
                "and its text column (--column text=NAME)."
            )
        # A file that a stopped build has left is whole, and its name says what it holds.
        left = [
            segment
            for segment in self.segments
            if not all((folder / name).exists() for name in base.files_of(segment))
        ]
        if done := len(self.segments) - len(left):
            logger.info("Resuming: %d of %d segments are built already.", done, len(self.segments))
        if left:
            compiler(folder, base, left, tokenizer)

    @property
    def ingestion(self) -> Ingestion:
        base, too_short = self.base, self._few_words
        if base.tokenizer_fingerprint:
            counts = (count_ids(self._folder / base.ids_file(one)) for one in self.segments)
            too_short = sum(int((tokens < base.n).sum()) for tokens in counts)
        added = sum(segment.documents for segment in self.segments)
        size = sum(segment.size for segment in self.segments)
        return Ingestion(added, self._repeated, too_short, tuple(self._names), size)

    def can_follow(self, manifest: BlocklistManifest, stored: Sequence[Segment]) -> bool:
        """Whether they also suit a version that another writer has made meanwhile."""
        if manifest.ngram_spec != self.base.ngram_spec:
            return False
        if sum(segment.rate for segment in self.segments) > 0.9 * manifest.spare_rate:
            return False
        registry = DocumentRegistry(stored)
        return not any(
            registry.find_text(text_hash) or registry.find_name(name)
            for one in self.segments
            for name, text_hash in Segment(self._folder / one.index_file, False).names_and_hashes()
        )

    def rebased(
        self, manifest: BlocklistManifest, stored: Sequence[Segment], tokenizer: Tokenizing
    ) -> "NewSegments":
        """The same documents, made into segments that can follow this other version."""
        documents = (
            Document(self._given_ids.get(document.id, document.id), document.text)
            for segment in self.segments
            for document in Texts(self._folder / segment.text_file).documents()
        )
        again = NewSegments(self._folder, manifest, stored, documents, tokenizer)
        renamed = dict(zip(self._given_ids, again._names, strict=False))
        again._names = [renamed.get(name, name) for name in self._names]
        again._repeated += self._repeated
        return again

    def _new_records(
        self, documents: Iterable[Document], seen: "_Deduplicator"
    ) -> Iterator[Record]:
        n, has_tokens = self.base.n, bool(self.base.tokenizer_fingerprint)
        for document in documents:
            text = document.text
            if not text.strip():
                problem = f"The document {document.id[:80]!r} has no text to protect."
                warn(problem, "empty documents")
                continue
            name, is_new = seen.register(document.id, text)
            if len(self._names) < _MOST_NAMES:
                self._names.append(name)
                if is_new:
                    self._given_ids[name] = document.id
            self._repeated += not is_new
            if is_new:
                # Only short texts are counted, so that a library is not folded twice.
                self._few_words += not has_tokens and len(text) < 100 * n and words_in(text) < n
                yield Record(name, text)


class _Deduplicator:
    def __init__(self, stored: Sequence[Segment], removed: int) -> None:
        self._stored = DocumentRegistry(stored) if stored else None
        self._number = removed + sum(segment.documents for segment in stored)
        # A nameless database spills to disk, so memory does not grow with the number of documents.
        self._new = sqlite3.connect("")
        self._new.execute("CREATE TABLE seen (hash BLOB PRIMARY KEY, name BLOB UNIQUE)")

    def register(self, name: str, text: str) -> tuple[str, bool]:
        """The name that the text has from now on, and whether the text is new."""
        text_hash, stored = hash_text(text), self._stored
        if stored and (position := stored.find_text(text_hash)):
            return stored.name_at(position), False
        if row := self._new.execute("SELECT name FROM seen WHERE hash = ?", [text_hash]).fetchone():
            return decode(row[0]), False
        self._number += 1
        while (stored and stored.find_name(name)) or not self._claim(name, text_hash):
            name = f"{name}#{self._number}"
        return name, True

    def close(self) -> None:
        self._new.close()

    def _claim(self, name: str, text_hash: bytes) -> bool:
        statement = "INSERT OR IGNORE INTO seen VALUES (?, ?)"
        return bool(self._new.execute(statement, (text_hash, encode(name))).rowcount)


class DocumentRegistry:
    """Finds a stored document by its text or its name, without reading the others."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments
        self._texts = _SortedKeys([segment.keys for segment in segments])
        self._names = _SortedKeys([_hash_each(*segment.names) for segment in segments])

    def find_text(self, text_hash: bytes) -> Position | None:
        for number, row in self._texts.find(np.frombuffer(text_hash, "<u8")[0]):
            if self._segments[number].hashes[row].tobytes() == text_hash:
                return number, row
        return None

    def find_name(self, name: str) -> Position | None:
        candidates = self._names.find(_hash_each(*pack([name]))[0])
        return next((one for one in candidates if self.name_at(one) == name), None)

    def name_at(self, position: Position) -> str:
        return unpack(*self._segments[position[0]].names, position[1])


class _SortedKeys:
    def __init__(self, keys: Sequence[Keys]) -> None:
        joined = np.concatenate([np.empty(0, np.uint64), *keys])
        self._order = np.argsort(joined)
        self._sorted = joined[self._order]
        self._starts = np.array([0, *accumulate(map(len, keys))])

    def find(self, key: np.uint64) -> list[Position]:
        first, end = self._sorted.searchsorted(key), self._sorted.searchsorted(key, "right")
        found = self._order[first:end]
        segments = self._starts.searchsorted(found, "right") - 1
        return list(zip(segments.tolist(), (found - self._starts[segments]).tolist(), strict=True))


@kernel
def _hash_each(data: Bytes, offsets: Longs) -> Keys:
    """FNV-1a."""
    keys = np.full(len(offsets) - 1, 0xCBF29CE484222325, np.uint64)
    for number in range(len(keys)):
        for place in range(offsets[number], offsets[number + 1]):
            keys[number] = (keys[number] ^ np.uint64(data[place])) * np.uint64(0x100000001B3)
    return keys
