"""Running the attention kernel on torch's own threads."""

import ctypes
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evalray.models.torch_backend.attention import LayerAttention, SequenceSlice, SlotCache
from evalray.models.torch_backend.cpu import kernel
from evalray.models.torch_backend.cpu.intrinsics import LANES


@cache
def _in_parallel() -> Any:
    """OpenMP's entry point in torch's library. A second pool of threads would fight torch's."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function:
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        function.restype = None
    return function


def kernel_suits(head_size: int, dtype: torch.dtype) -> bool:
    known = dtype in (torch.float32, torch.bfloat16)
    return known and head_size % LANES == 0 and _in_parallel() is not None


class KernelPlan:
    """Reads prompts and takes steps alike. Its cache has a layout that no other plan can read."""

    def __init__(self, segments: Sequence[SequenceSlice], cache: SlotCache) -> None:
        # The kernel checks no index.
        assert cache.width % LANES == 0
        assert all(s.slot < cache.slots and s.start + s.count <= cache.width for s in segments)
        self._cache = cache
        cache.grain = LANES
        firsts = accumulate((segment.count for segment in segments), initial=0)
        rows = [
            (first, s.count, s.slot, s.start, *(s.shares or (s.slot, 0)))
            for first, s in zip(firsts, segments, strict=False)
        ]
        self._table = np.array(sorted(rows, key=lambda row: row[kernel.SOURCE]), np.int64)
        self._tokens = sum(segment.count for segment in segments)

    def attend(self, rule: LayerAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stored = self._cache.layer(rule.layer, key)
        _, heads, tokens, size = query.shape
        assert tokens == self._tokens
        assert size % LANES == 0
        assert key.shape == value.shape == (1, stored.shape[2], tokens, stored.shape[4])
        assert query.dtype == key.dtype == value.dtype == stored.dtype
        query, key, value = (part.transpose(1, 2).contiguous() for part in (query, key, value))
        out = torch.empty_like(query)
        numbers = np.array([rule.scale, rule.softcap or 0], np.float32)
        addresses = [tensor.data_ptr() for tensor in (query, key, value, out, stored)]
        addresses += [self._table.ctypes.data, numbers.ctypes.data]
        sizes = [len(self._table), tokens, heads, key.shape[2], size]
        sizes += [self._cache.slots, self._cache.width, rule.window or 0]
        work = kernel.thread_function(query.dtype == torch.bfloat16).address
        only_steps = tokens == len(self._table)
        for phase in (kernel.ATTEND,) if only_steps else (kernel.STORE, kernel.ATTEND):
            call = np.array([0, phase, *addresses, *sizes], np.int64)
            _in_parallel()(work, call.ctypes.data, torch.get_num_threads(), 0)
        return out
