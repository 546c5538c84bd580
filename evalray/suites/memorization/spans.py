"""Sets of characters of a text, as the ranges that they make up."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

_FAR = 2**62


@dataclass(frozen=True, eq=False)
class Spans:
    """In order, and neither empty, overlapping nor touching."""

    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    @classmethod
    def of(cls, starts: ArrayLike, ends: ArrayLike) -> "Spans":
        """The union of any ranges."""
        low, high = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        order = np.argsort(low, kind="stable")
        order = order[low[order] < high[order]]
        low, high = low[order], np.maximum.accumulate(high[order])
        apart = low[1:] > high[:-1]
        return cls(np.append(low[:1], low[1:][apart]), np.append(high[:-1][apart], high[-1:]))

    @property
    def chars(self) -> int:
        return int((self.ends - self.starts).sum())

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.starts.tolist(), self.ends.tolist(), strict=True)

    def __len__(self) -> int:
        return len(self.starts)

    def __or__(self, other: "Spans") -> "Spans":
        return Spans.of(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __invert__(self) -> "Spans":
        return Spans.of(np.append(0, self.ends), np.append(self.starts, _FAR))

    def __and__(self, other: "Spans") -> "Spans":
        return ~(~self | ~other)

    def __sub__(self, other: "Spans") -> "Spans":
        return ~(~self | other)
