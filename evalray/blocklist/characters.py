"""N-grams of folded letters, derived from a quote index's segments."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from evalray.blocklist import bloom
from evalray.blocklist.filter import FILTER_FILE, write_filter
from evalray.blocklist.segment import Segment
from evalray.blocklist.tables import BloomTables
from evalray.files import WorkerFile, cached

_ERROR_RATE = 1e-6


class CharacterFilter:
    """A Bloom filter for each segment, asked as one. It never misses an n-gram."""

    def __init__(self, paths: Sequence[Path], n: int) -> None:
        self._paths, self._n = paths, n
        self._tables = BloomTables([FILTER_FILE.read(path, verify=False) for path in paths])

    @classmethod
    def of(cls, segments: Sequence[Segment], n: int) -> "CharacterFilter":
        return cls([_derived(segment, n) for segment in segments], n)

    def __reduce__(self) -> tuple[Callable[..., "CharacterFilter"], tuple[list[WorkerFile], int]]:
        return CharacterFilter, ([*map(WorkerFile, self._paths)], self._n)

    def holds_any(self, letters: str) -> bool:
        """Whether some n letters in a row are protected."""
        return self._tables.count_windows(_code_points(letters), self._n) > 0


def _derived(segment: Segment, n: int) -> Path:
    with cached("characters", f"{segment.path.stem}-{n}") as path:
        if not FILTER_FILE.is_whole(path):
            windows = sum(map(len, segment.folded()))
            write_filter(path, lambda: map(_code_points, segment.folded()), n, windows, _ERROR_RATE)
        return path


def _code_points(text: str) -> bloom.Ids:
    return np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.int64)
