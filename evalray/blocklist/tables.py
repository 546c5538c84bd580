"""Asking the Bloom filters of many segments in one call, however many there are."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numba import types
from numba.extending import intrinsic
from numba.np.numpy_support import carray
from numpy.typing import NDArray

from evalray.blocklist import bloom
from evalray.blocklist.storage import Arrays
from evalray.kernel import kernel

# A row for each segment: the address, length and probes of its two tables. numba would take longer
# to be handed a list of arrays than to search them.
Layout = NDArray[np.int64]
_NGRAMS, _PREFIXES = 0, 3


class BloomTables:
    def __init__(self, files: Sequence[tuple[Mapping[str, Any], Arrays]]) -> None:
        # Holding the arrays keeps the addresses good.
        self._segments = [
            (arrays["ngrams"], header["probes"], arrays["prefixes"], header["prefix_probes"])
            for header, arrays in files
        ]
        rows = [
            (ngrams.ctypes.data, len(ngrams), probes, prefixes.ctypes.data, len(prefixes), fewer)
            for ngrams, probes, prefixes, fewer in self._segments
        ]
        self._layout = np.array(rows, np.int64).reshape(-1, 6)

    def has_prefix(self, ids: bloom.Ids) -> bool:
        return _next_with_prefix(self._layout, ids, 0) >= 0

    def count_windows(self, ids: bloom.Ids, n: int) -> int:
        return _count_windows(self._layout, ids, n)

    def completions(self, ids: bloom.Ids, size: int) -> bloom.Ids:
        found, row = [], -1
        while (row := _next_with_prefix(self._layout, ids, row + 1)) >= 0:
            found.append(bloom.completions(*self._segments[row], ids, size))
        if len(found) == 1:
            return found[0]
        return np.unique(np.concatenate(found)) if found else np.empty(0, np.int64)


def _as_pointer(_: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.uint64)(address), lower


_pointer = cast(Callable[[int], Any], intrinsic(_as_pointer))


@kernel
def _table(layout: Layout, row: int, first: int) -> tuple[bloom.Table, int]:
    return carray(_pointer(layout[row, first]), layout[row, first + 1]), layout[row, first + 2]


@kernel
def _next_with_prefix(layout: Layout, ids: bloom.Ids, start: int) -> int:
    for row in range(start, len(layout)):
        prefixes, probes = _table(layout, row, _PREFIXES)
        if bloom.has_prefix(prefixes, probes, ids):
            return row
    return -1


@kernel
def _count_windows(layout: Layout, ids: bloom.Ids, n: int) -> int:
    found = 0
    for start in range(len(ids) - n + 1):
        window = ids[start : start + n]
        for row in range(len(layout)):
            ngrams, probes = _table(layout, row, _NGRAMS)
            prefixes, prefix_probes = _table(layout, row, _PREFIXES)
            if bloom.count_windows(ngrams, probes, prefixes, prefix_probes, window, n):
                found += 1
                break
    return found
