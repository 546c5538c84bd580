"""Listing the protected documents in the order in which they were added, a page at a time."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from evalray.blocklist.cache import CachedVersion
from evalray.blocklist.index import QuoteIndex
from evalray.blocklist.ingest import DocumentRegistry
from evalray.blocklist.segment import Segment, hash_text
from evalray.blocklist.storage import unpack
from evalray.blocklist.stores import UnknownDocument
from evalray.data import Document
from evalray.errors import InputError
from evalray.text.folding import word_spans

_EXCERPT_WORDS, _EXCERPT_CHARACTERS = 60, 1000

# Given a segment's number and a document's number in it, the texts from there on.
_Texts = Callable[[int, int], Iterable[str]]


class Entry(NamedTuple):
    id: str
    words: int
    # The document's opening, or None where its text is not kept.
    excerpt: str | None


class Page(NamedTuple):
    entries: list[Entry]
    has_more: bool
    total: int

    def as_json(self, version: str) -> dict[str, Any]:
        """What `evalray blocklist list` and the server both say."""
        return {
            "object": "list",
            "data": [entry._asdict() for entry in self.entries],
            "has_more": self.has_more,
            "last_id": self.entries[-1].id if self.entries else None,
            "total": self.total,
            "version": version,
        }


class Listing:
    """Text can only be read in order, so the reading that made one page stays open for the next.

    Any other page costs at most a pass over one segment's text, or over a corpus.
    """

    def __init__(self, index: QuoteIndex, texts: _Texts) -> None:
        self._index, self._texts = index, texts
        self._lock = threading.Lock()
        # The last page's last id, the entry after it, and the rest.
        self._open: tuple[str, Entry, Iterator[Entry]] | None = None

    @classmethod
    def of_blocklist(cls, version: CachedVersion) -> "Listing":
        def texts(number: int, first: int) -> Iterable[str]:
            segment = version.manifest.segments[number]
            documents = version.texts(segment).documents(first) if segment.has_text else ()
            return (document.text for document in documents)

        return cls(version.index, texts)

    @classmethod
    def of_corpus(cls, index: QuoteIndex, read: Callable[[], Iterable[Document]]) -> "Listing":
        """The index keeps no text, so it is read again. What has gone since has no excerpt."""
        return cls(index, lambda number, first: _matching(index.segments[number], first, read))

    def page(self, limit: int, after: str | None = None) -> Page:
        """Raises `UnknownDocument` if no document has the id `after`."""
        with self._lock:
            earlier, self._open = self._open, None
        if earlier and earlier[0] == after:
            entries, rest = [earlier[1]], earlier[2]
        else:
            entries, rest = [], self.entries(after)
        entries += islice(rest, limit + 1 - len(entries))
        if has_more := len(entries) > limit:
            self._open = (entries[-2].id, entries.pop(), rest)
        return Page(entries, has_more, self._index.documents)

    def entries(self, after: str | None = None) -> Iterator[Entry]:
        start = (0, -1) if after is None else self._registry.find_name(after)
        if start is None:
            raise UnknownDocument(
                f"No protected document has the id {str(after)[:80]!r}. If it has been removed "
                "since the last page, go on from an earlier id, or start again."
            )
        return self._from(start[0], start[1] + 1)

    @cached_property
    def _registry(self) -> DocumentRegistry:
        return DocumentRegistry(self._index.segments)

    def _from(self, number: int, first: int) -> Iterator[Entry]:
        for segment in self._index.segments[number:]:
            texts = chain(map(_opening, self._texts(number, first)), repeat(None))
            for row, excerpt in zip(range(first, segment.documents), texts, strict=False):
                yield Entry(unpack(*segment.names, row), segment.words_of(row), excerpt)
            number, first = number + 1, 0


def _matching(segment: Segment, row: int, read: Callable[[], Iterable[Document]]) -> Iterator[str]:
    with suppress(InputError):
        for document in read():
            if hash_text(document.text) == segment.hashes[row].tobytes():
                yield document.text
                row += 1


def _opening(text: str) -> str:
    start = text.lstrip()[:_EXCERPT_CHARACTERS]
    return start[: max((end for _, end in islice(word_spans(start), _EXCERPT_WORDS)), default=0)]
