"""One immutable file of a quote index: whole documents' letters, and their suffix array."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from evalray.blocklist.storage import Arrays, FileKind, encode, pack, unpack
from evalray.errors import InputError
from evalray.text.letters import PADDING, Letters, count_words, letters_of
from evalray.text.passages import words_between
from evalray.text.search import BLOCK, SuffixArray, suffix_array

SUFFIX = ".segment"
TEXT_HASH_BYTES = 16
# Of text. A look-up asks every segment, so they are large; this bounds the memory of a build.
SEGMENT_BYTES = 500_000_000

_TYPES = {
    **dict.fromkeys(("codes", "starts", "agreement", "minima", "text_hashes", "names"), np.uint8),
    **dict.fromkeys(("document_ends", "name_offsets"), np.int64),
    "suffixes": np.uint32,
}


def _is_sound(header: dict[str, Any], arrays: Arrays) -> bool:
    size = {name: len(arrays[name]) for name in _TYPES}
    return (
        (type(header["words"]), type(header["is_exact"])) == (int, bool)
        and all(arrays[name].dtype == kind for name, kind in _TYPES.items())
        and size["codes"] == int(arrays["document_ends"][-1]) + 1 + PADDING
        and size["starts"] == size["codes"] // 4 + 1
        and size["agreement"] == size["suffixes"] + 1
        and size["minima"] == size["suffixes"] // BLOCK + 1
        and size["text_hashes"] == size["document_ends"] * TEXT_HASH_BYTES
        and size["name_offsets"] == size["document_ends"] + 1
    )


SEGMENT_FILE = FileKind(b"evalray.suffix\r\n", "quote index segment", is_sound=_is_sound)


class _HasText(Protocol):
    @property
    def text(self) -> str: ...


T = TypeVar("T", bound=_HasText)


class IndexedDocument(NamedTuple):
    name: str
    text_hash: bytes
    text: str

    @classmethod
    def of(cls, name: str, text: str) -> "IndexedDocument":
        return cls(name, hash_text(text), text)


def hash_text(text: str) -> bytes:
    return hashlib.sha256(encode(text)).digest()[:TEXT_HASH_BYTES]


def key_of(text: str) -> int:
    """As in `Segment.keys`."""
    return int.from_bytes(hash_text(text)[:8], "little")


def name_of(names: Iterable[str], hashes: Iterable[bytes], is_exact: bool = True) -> str:
    """A segment is named after its content, so that no name ever comes to mean other bytes."""
    running = hashlib.sha256(SEGMENT_FILE.magic + bytes([is_exact]))
    for name, text_hash in zip(names, hashes, strict=True):
        running.update(hashlib.sha256(text_hash + encode(name)).digest())
    return running.hexdigest()[:32]


def batches(documents: Iterable[T], segment_bytes: int | None = None) -> Iterator[Iterator[T]]:
    """The documents of each segment, as they come. One that is larger has a segment to itself."""
    number = size = 0

    def segment_of(document: T) -> int:
        nonlocal number, size
        own = len(encode(document.text))
        if size + own > (segment_bytes or SEGMENT_BYTES):
            number, size = number + 1, 0
        size += own
        return number

    return (batch for _, batch in groupby(documents, segment_of))


class Segment:
    def __init__(self, path: Path, verify: bool) -> None:
        header, arrays = SEGMENT_FILE.read(path, verify)
        self.path = path
        self.words: int = header["words"]
        # Whether it was made from the documents' own text, and not from a rough copy of it.
        self.is_exact: bool = header["is_exact"]
        letters = Letters(arrays["codes"], arrays["starts"])
        self.array = SuffixArray(letters, arrays["suffixes"], arrays["agreement"], arrays["minima"])
        self.names = (arrays["names"], arrays["name_offsets"])
        self.hashes = arrays["text_hashes"].reshape(-1, TEXT_HASH_BYTES)
        # Where the letters of each document end.
        self.ends = arrays["document_ends"]
        self.documents = len(self.ends)

    @classmethod
    def write(
        cls, folder: Path, entries: Iterable[IndexedDocument], is_exact: bool = True
    ) -> "Segment":
        names, hashes = [], []

        def texts() -> Iterator[str]:
            for entry in entries:
                names.append(entry.name)
                hashes.append(entry.text_hash)
                yield entry.text

        letters = letters_of(texts())
        if len(letters.codes) >= 1 << 31:
            raise InputError(
                f"The segment that ends with the document {names[-1][:80]!r} has over 2 GB of "
                "letters. Lower --segment-size, or split that document."
            )
        array = suffix_array(letters)
        arrays: dict[str, NDArray[Any]] = {
            **letters._asdict(),
            "suffixes": array.suffixes,
            "agreement": array.agreement,
            "minima": array.minima,
            "document_ends": np.flatnonzero(letters.codes == 0)[1 : len(names) + 1],
            "text_hashes": np.frombuffer(b"".join(hashes), np.uint8),
        }
        arrays["names"], arrays["name_offsets"] = pack(names)
        path = folder / f"{name_of(names, hashes, is_exact)}{SUFFIX}"
        SEGMENT_FILE.write(path, {"words": count_words(letters), "is_exact": is_exact}, arrays)
        return cls(path, verify=False)

    def document_at(self, place: int) -> str:
        return unpack(*self.names, int(self.ends.searchsorted(place)))

    def words_of(self, number: int) -> int:
        start = int(self.ends[number - 1]) + 1 if number else 1
        return words_between(self.array.letters, start, int(self.ends[number]))

    @property
    def keys(self) -> NDArray[np.uint64]:
        """The first 64 bits of each document's hash."""
        return self.hashes.view("<u8")[:, 0]

    def names_and_hashes(self) -> Iterator[tuple[str, bytes]]:
        for number, text_hash in enumerate(self.hashes):
            yield unpack(*self.names, number), text_hash.tobytes()

    def folded(self) -> Iterator[str]:
        """Each document's letters."""
        for start, end in zip([0, *self.ends[:-1]], self.ends, strict=True):
            yield self.array.letters.codes[start + 1 : end].tobytes().decode()
