"""One immutable file of a quote index: whole documents and the automaton of their words."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from evalray.blocklist import automaton
from evalray.blocklist.storage import Arrays, FileKind, encode, pack, unpack

SUFFIX = ".segment"
TEXT_HASH_BYTES = 16

Packed = tuple[automaton.Bytes, automaton.Longs]

_TYPES = {
    **dict.fromkeys(("symbols", "states", "edges"), np.int32),
    **dict.fromkeys(("document_ends", "vocabulary_offsets", "name_offsets"), np.int64),
    **dict.fromkeys(("text_hashes", "vocabulary", "names"), np.uint8),
}


def _is_sound(header: dict[str, Any], arrays: Arrays) -> bool:
    documents = len(arrays["document_ends"])
    return (
        type(header["size"]) is int
        and all(arrays[name].dtype == kind for name, kind in _TYPES.items())
        and len(arrays["states"]) % 4 == len(arrays["edges"]) % 2 == 0
        and len(arrays["text_hashes"]) == documents * TEXT_HASH_BYTES
        and len(arrays["name_offsets"]) == documents + 1
        and int(arrays["vocabulary_offsets"][-1]) == len(arrays["vocabulary"])
    )


SEGMENT_FILE = FileKind(b"evalray.quotes\r\n", "quote index segment", is_sound=_is_sound)


class Entry(NamedTuple):
    """A document as the index keeps it."""

    name: str
    text_hash: bytes
    words: str  # Normalised, with single spaces between them.

    @property
    def size(self) -> int:
        """Words and an end mark; bounded below by length, for scripts written without spaces."""
        return max(self.words.count(" ") + 2, (len(self.words) + len(self.name)) // 16)

    @property
    def identity(self) -> bytes:
        return hashlib.sha256(self.text_hash + encode(self.name)).digest()


def hash_text(text: str) -> bytes:
    return hashlib.sha256(encode(text)).digest()[:TEXT_HASH_BYTES]


def name_of(entries: Iterable[Entry]) -> str:
    """A segment is named after its content, so that no name ever comes to mean other documents."""
    return hashlib.sha256(b"".join(entry.identity for entry in entries)).hexdigest()[:32]


class Segment:
    def __init__(self, path: Path, verify: bool) -> None:
        header, arrays = SEGMENT_FILE.read(path, verify)
        self.path = path
        self.size: int = header["size"]
        self._symbols, self._ends = arrays["symbols"], arrays["document_ends"]
        self._states, self._edges = arrays["states"].reshape(-1, 4), arrays["edges"].reshape(-1, 2)
        self._vocabulary = (arrays["vocabulary"], arrays["vocabulary_offsets"])
        self.names = (arrays["names"], arrays["name_offsets"])
        self.hashes = arrays["text_hashes"].reshape(-1, TEXT_HASH_BYTES)
        self.documents = len(self._ends)
        self.words = len(self._symbols) - self.documents

    @classmethod
    def write(cls, folder: Path, entries: Sequence[Entry]) -> "Segment":
        vocabulary, symbols, ends = _number_words(entries)
        states, edges = automaton.build(symbols)
        arrays: dict[str, NDArray[Any]] = {
            "symbols": symbols,
            "document_ends": ends,
            "states": states.ravel(),
            "edges": edges.ravel(),
            "text_hashes": np.frombuffer(b"".join(entry.text_hash for entry in entries), np.uint8),
        }
        arrays["vocabulary"], arrays["vocabulary_offsets"] = vocabulary
        arrays["names"], arrays["name_offsets"] = pack([entry.name for entry in entries])
        path = folder / f"{name_of(entries)}{SUFFIX}"
        SEGMENT_FILE.write(path, {"size": sum(entry.size for entry in entries)}, arrays)
        return cls(path, verify=False)

    def match(self, text: automaton.Bytes, base: int, runs: automaton.Longs) -> None:
        automaton.match(self._states, self._edges, *self._vocabulary, text, base, runs)

    def document_at(self, position: int) -> str:
        return unpack(*self.names, int(self._ends.searchsorted(position)))

    @property
    def keys(self) -> NDArray[np.uint64]:
        """The first 64 bits of each document's hash."""
        return self.hashes.view("<u8")[:, 0]

    def names_and_hashes(self) -> Iterator[tuple[str, bytes]]:
        for number, text_hash in enumerate(self.hashes):
            yield unpack(*self.names, number), text_hash.tobytes()

    def entries(self) -> Iterator[Entry]:
        size = len(self._vocabulary[1]) - 1
        vocabulary = [unpack(*self._vocabulary, number) for number in range(size)]
        start = 0
        for (name, text_hash), end in zip(self.names_and_hashes(), self._ends, strict=True):
            symbols = self._symbols[start:end].tolist()
            yield Entry(name, text_hash, " ".join(map(vocabulary.__getitem__, symbols)))
            start = end + 1


def _number_words(entries: Sequence[Entry]) -> tuple[Packed, automaton.Ints, automaton.Longs]:
    """The sorted vocabulary, the words as places in it, and the place of each document's end."""
    # The empty word ends each document. No text holds it, so no run crosses it.
    data, offsets = pack([f"{entry.words} " if entry.words else "" for entry in entries])
    # Going by way of buffers keeps Arrow from importing pandas.
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    split = pc.split_pattern(pa.Array.from_buffers(pa.large_binary(), len(entries), buffers), " ")
    numbered = pc.dictionary_encode(split.values)
    order = pc.array_sort_indices(numbered.dictionary)
    vocabulary = numbered.dictionary.take(order)
    places = np.argsort(_values(order, np.uint64)).astype(np.int32)
    starts = np.frombuffer(vocabulary.buffers()[1], np.int64, len(vocabulary) + 1)
    letters = np.frombuffer(vocabulary.buffers()[2] or b"", np.uint8, starts[-1])
    ends = _values(split.offsets, np.int32)[1:].astype(np.int64) - 1
    return (letters, starts), places[_values(numbered.indices, np.int32)], ends


def _values(array: pa.Array, kind: type[np.integer]) -> NDArray[Any]:
    return np.frombuffer(array.buffers()[1], kind, len(array))
