"""N-grams of characters, for scripts without spaces, derived from a quote index's segments."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from evalray.blocklist import bloom
from evalray.blocklist.segment import Segment
from evalray.blocklist.storage import FileKind
from evalray.files import Carried, cached

_FILE = FileKind(b"evalray.chars\0\r\n", "cached character filter")
_ERROR_RATE = 1e-6


class CharacterFilter:
    """A Bloom filter over one segment's words, joined with nothing. It never misses an n-gram."""

    def __init__(self, path: Path) -> None:
        header, tables = _FILE.read(path, verify=False)
        self._path, self._n = path, header["n"]
        self._ngrams = (tables["ngrams"], header["probes"])
        self._prefixes = (tables["prefixes"], header["prefix_probes"])

    @classmethod
    def of(cls, segment: Segment, n: int) -> "CharacterFilter":
        with cached("characters", f"{segment.path.stem}-{n}") as path:
            if not _FILE.is_whole(path):
                _write(path, [entry.words.replace(" ", "") for entry in segment.entries()], n)
            return cls(path)

    def __reduce__(self) -> tuple[Callable[..., "CharacterFilter"], tuple[Carried]]:
        return CharacterFilter, (Carried(self._path),)

    def holds_any(self, characters: str) -> bool:
        """Whether some n characters in a row are protected."""
        ids = _code_points(characters)
        return bloom.count_windows(*self._ngrams, *self._prefixes, ids, self._n) > 0


def _write(path: Path, documents: Sequence[str], n: int) -> None:
    ids, ends = _code_points("".join(documents)), np.cumsum([len(text) for text in documents])
    capacity = max(len(ids), 1024)
    words, probes = bloom.dimensions(capacity, _ERROR_RATE)
    prefix_words, prefix_probes = bloom.dimensions(capacity, math.sqrt(_ERROR_RATE))
    ngrams, prefixes = np.zeros(words, np.uint64), np.zeros(prefix_words, np.uint64)
    bloom.insert_windows(ngrams, probes, prefixes, prefix_probes, ids, ends, n)
    header = {"n": n, "probes": probes, "prefix_probes": prefix_probes}
    _FILE.write(path, header, {"ngrams": ngrams, "prefixes": prefixes})


def _code_points(text: str) -> bloom.Ids:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)
