"""Which texts and names a blocklist has, without reading every document for one new one."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from evalray._util.jit import kernel
from evalray.blocklist.segment import Segment, hash_text
from evalray.blocklist.storage import decode, encode, pack, unpack
from evalray.data import Document
from evalray.text.letters import Bytes
from evalray.text.search import Longs

NO_TEXT = (
    "There is no text to protect: the documents are missing or blank. Check the data and its text "
    "column (--column text=NAME)."
)
_MOST_NAMES = 1000

Keys = NDArray[np.uint64]
# A segment's number, and a document's number in it.
Place = tuple[int, int]


class _Lookup:
    def __init__(self, keys: Sequence[Keys]) -> None:
        joined = np.concatenate([np.empty(0, np.uint64), *keys])
        self._order = np.argsort(joined)
        self._sorted = joined[self._order]
        self._starts = np.array([0, *accumulate(map(len, keys))])

    def candidates(self, key: np.uint64) -> list[Place]:
        found = self._order[
            self._sorted.searchsorted(key) : self._sorted.searchsorted(key, "right")
        ]
        segments = self._starts.searchsorted(found, "right") - 1
        return list(zip(segments.tolist(), (found - self._starts[segments]).tolist(), strict=True))


class DocumentRegistry:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments
        self._texts = _Lookup([segment.keys for segment in segments])
        self._names = _Lookup([_hash_each(*segment.names) for segment in segments])

    def find_text(self, text_hash: bytes) -> Place | None:
        for number, row in self._texts.candidates(np.frombuffer(text_hash, "<u8")[0]):
            if self._segments[number].hashes[row].tobytes() == text_hash:
                return number, row
        return None

    def find_name(self, name: str) -> Place | None:
        places = self._names.candidates(_hash_each(*pack([name]))[0])
        return next((place for place in places if self.name_at(place) == name), None)

    def name_at(self, place: Place) -> str:
        return unpack(*self._segments[place[0]].names, place[1])


class Deduplicator:
    """Lets each text in once, under a name that no other document has."""

    def __init__(self, segments: Sequence[Segment], removed: int) -> None:
        self._stored = DocumentRegistry(segments) if segments else None
        self._number = removed + sum(segment.documents for segment in segments)
        # A nameless database spills to disk, so memory does not grow with the number of documents.
        self._new = sqlite3.connect("")
        self._new.execute("CREATE TABLE seen (hash BLOB PRIMARY KEY, name BLOB UNIQUE)")
        self.repeated = 0
        # What the first thousand are called, and the ids that the new ones among those came with.
        self.names: list[str] = []
        self.given: dict[str, str] = {}

    def new_ones(self, documents: Iterable[Document]) -> Iterator[Document]:
        for document in documents:
            if not document.text.strip():
                continue
            name, is_new = self._admit(document.id, document.text)
            if len(self.names) < _MOST_NAMES:
                self.names.append(name)
                if is_new:
                    self.given[name] = document.id
            self.repeated += not is_new
            if is_new:
                yield Document(name, document.text)

    def _admit(self, name: str, text: str) -> tuple[str, bool]:
        """The name that the text has from now on, and whether it is new."""
        text_hash, stored = hash_text(text), self._stored
        if stored and (place := stored.find_text(text_hash)):
            return stored.name_at(place), False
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


def key_of(text: str) -> int:
    """As in `Segment.keys`."""
    return int.from_bytes(hash_text(text)[:8], "little")


@kernel
def _hash_each(data: Bytes, offsets: Longs) -> Keys:
    """FNV-1a."""
    keys = np.full(len(offsets) - 1, 0xCBF29CE484222325, np.uint64)
    for number in range(len(keys)):
        for place in range(offsets[number], offsets[number + 1]):
            keys[number] = (keys[number] ^ np.uint64(data[place])) * np.uint64(0x100000001B3)
    return keys
