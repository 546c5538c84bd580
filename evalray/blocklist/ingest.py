"""Making segments of the documents that a build or an add is given."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from evalray.blocklist.cache import CachedVersion
from evalray.blocklist.dedup import NO_TEXT, Deduplicator, DocumentRegistry
from evalray.blocklist.filter import Tokenizing
from evalray.blocklist.manifest import BlocklistManifest
from evalray.blocklist.parts import (
    Compiler,
    Record,
    SavedTokenizer,
    Texts,
    compile_parts,
    count_ids,
    unfinished,
    write_text,
)
from evalray.blocklist.segment import Segment, batches
from evalray.data import Document
from evalray.data.notices import warn
from evalray.errors import InputError
from evalray.text.letters import words_in

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ingestion:
    """What became of the documents of one build or add."""

    added: int
    repeated: int  # Their text was there already.
    too_short: int  # Added, but with fewer than n tokens or, without a token filter, n words.
    names: tuple[str, ...] = ()  # What the first thousand are called in the blocklist.
    size: int = 0  # Of the text that was added, in bytes.


def _has_text(document: Document) -> bool:
    if not (has_text := bool(document.text.strip())):
        warn(f"The document {document.id[:80]!r} has no text to protect.", "empty documents")
    return has_text


class NewDocuments:
    """Documents made into segments that can follow those of `base`."""

    def __init__(
        self,
        folder: Path,
        base: BlocklistManifest,
        stored: Sequence[Segment],
        documents: Iterable[Document],
        tokenizer: Tokenizing | None,
        compiler: Compiler = compile_parts,
        segment_bytes: int | None = None,
    ) -> None:
        self.base, self._folder = base, folder
        grown, self._few_words = base, 0
        with closing(Deduplicator(stored, len(base.withdrawn))) as deduplicator:
            records = map(self._record, deduplicator.new_ones(filter(_has_text, documents)))
            for batch in batches(records, segment_bytes):
                segment = write_text(folder, base, batch, grown.next_rate)
                grown = grown.with_segments([*grown.segments, segment])
        self._names, self._repeated = deduplicator.names, deduplicator.repeated
        # In case the documents must be admitted anew.
        self._given = deduplicator.given
        self.segments = grown.segments[len(base.segments) :]
        if not self.segments and not self._repeated:
            raise InputError(NO_TEXT)
        left = unfinished(folder, base, self.segments)
        if done := len(self.segments) - len(left):
            logger.info("Resuming: %d of %d segments are built already.", done, len(self.segments))
        if left:
            compiler(folder, base, left, tokenizer or SavedTokenizer("", "", None))

    @property
    def ingestion(self) -> Ingestion:
        added = sum(segment.documents for segment in self.segments)
        size = sum(segment.size for segment in self.segments)
        return Ingestion(added, self._repeated, self._too_short(), tuple(self._names), size)

    def fit(self, version: CachedVersion) -> bool:
        """Whether the segments can follow a version that another writer has made meanwhile."""
        manifest = version.manifest
        if manifest.ngram_spec != self.base.ngram_spec:
            return False
        if sum(segment.rate for segment in self.segments) > 0.9 * manifest.spare_rate:
            return False
        registry = DocumentRegistry(version.index.segments)
        return not any(
            registry.find_text(text_hash) or registry.find_name(name)
            for segment in self.segments
            for name, text_hash in Segment(
                self._folder / segment.index_file, False
            ).names_and_hashes()
        )

    def redone(self, version: CachedVersion, tokenizer: Tokenizing) -> "NewDocuments":
        documents = (
            Document(self._given.get(document.id, document.id), document.text)
            for segment in self.segments
            for document in Texts(self._folder / segment.text_file).documents()
        )
        stored = version.index.segments
        again = NewDocuments(self._folder, version.manifest, stored, documents, tokenizer)
        renamed = dict(zip(self._first_added(), again._names, strict=False))
        again._names = [renamed.get(name, name) for name in self._names]
        again._repeated += self._repeated
        return again

    def _too_short(self) -> int:
        base = self.base
        if not base.tokenizer_fingerprint:
            return self._few_words
        counts = (count_ids(self._folder / base.ids_file(segment)) for segment in self.segments)
        return sum(int((tokens < base.n).sum()) for tokens in counts)

    def _record(self, document: Document) -> Record:
        base = self.base
        # Only short texts are counted, so that a library is not folded twice.
        if not base.tokenizer_fingerprint and len(document.text) < 100 * base.n:
            self._few_words += words_in(document.text) < base.n
        return Record(document.id, document.text)

    def _first_added(self) -> Iterator[str]:
        for segment in self.segments:
            yield from (d.id for d in Texts(self._folder / segment.text_file, False).documents())
