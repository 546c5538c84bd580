import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.models.torch_backend.attention import (
    LayerAttention,
    SequenceSlice,
    SlotCache,
    portable_plan,
)
from evalray.models.torch_backend.cpu_attention import KernelPlan

WIDTH = 192


def plain_attention(rule, query, key, value):
    group = query.shape[1] // key.shape[1]
    query, key, value = (part.double() for part in (query, key, value))
    scores = query @ key.repeat_interleave(group, 1).mT * rule.scale
    if rule.softcap:
        scores = (scores / rule.softcap).tanh() * rule.softcap
    distance = torch.arange(query.shape[2])[:, None] - torch.arange(query.shape[2])
    hidden = (distance < 0) | (distance >= (rule.window or math.inf))
    weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
    return (weights @ value.repeat_interleave(group, 1)).transpose(1, 2)


def spoiled_cache(slots, like):
    cache = SlotCache(slots, WIDTH)
    cache.layer(0, like).fill_(math.nan)
    return cache


@pytest.mark.parametrize("planner", [KernelPlan, portable_plan])
@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(3, WIDTH), min_size=1, max_size=4),
    key_heads=st.integers(1, 3),
    group=st.sampled_from([1, 3, 4, 8]),
    size=st.sampled_from([64, 128]),
    window=st.sampled_from([None, 1, 7, 70]),
    softcap=st.sampled_from([None, 3.0]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_reading_in_pieces_then_stepping_equals_plain_attention(
    planner, lengths, key_heads, group, size, window, softcap, dtype
):
    torch.manual_seed(0)
    rule = LayerAttention(0, size**-0.5, window, softcap)
    rows = [
        [
            torch.randn(1, heads, n, size).to(dtype)
            for heads in (key_heads * group, *[key_heads] * 2)
        ]
        for n in lengths
    ]
    expected = [plain_attention(rule, *row) for row in rows]
    cache = spoiled_cache(len(rows), rows[0][1])
    for cut in (lambda n: (0, n // 2), lambda n: (n // 2, n - 1), lambda n: (n - 1, n)):
        spans = [cut(n) for n in lengths]
        segments = [
            SequenceSlice(end - start, slot, start) for slot, (start, end) in enumerate(spans)
        ]
        pieces = [
            [part[:, :, a:b] for part in row] for row, (a, b) in zip(rows, spans, strict=True)
        ]
        joined = [torch.cat(parts, 2) for parts in zip(*pieces, strict=True)]
        wanted = torch.cat([one[:, a:b] for one, (a, b) in zip(expected, spans, strict=True)], 1)
        got = planner(segments, cache).attend(rule, *joined)
        assert (got - wanted).abs().max() < (1e-5 if dtype == torch.float32 else 3e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shared", [1, 63, 64, 130])
def test_streams_that_share_a_prompt_keep_their_own_endings(shared, dtype):
    torch.manual_seed(0)
    rule, length = LayerAttention(0, 0.125, None, None), shared + 9
    rows = [[torch.randn(1, heads, length, 64).to(dtype) for heads in (6, 2, 2)] for _ in range(3)]
    for first, last in zip(rows[0], rows[2], strict=True):
        last[:, :, :shared] = first[:, :, :shared]
    cache = spoiled_cache(3, rows[0][1])
    for slot, row in enumerate(rows):
        KernelPlan([SequenceSlice(length - 1, slot)], cache).attend(
            rule, *(p[:, :, :-1] for p in row)
        )

    steps = [SequenceSlice(1, slot, length - 1, (slot % 2, shared)) for slot in range(3)]
    joined = [
        torch.cat([part[:, :, -1:] for part in parts], 2) for parts in zip(*rows, strict=True)
    ]
    wanted = torch.cat([plain_attention(rule, *row)[:, -1:] for row in rows], 1)
    error = (KernelPlan(steps, cache).attend(rule, *joined) - wanted).abs().max()
    assert error < (1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spoiled", [0, 1, 2])
def test_nan_is_passed_on_rather_than_swallowed(dtype, spoiled):
    parts = [torch.randn(1, 1, 80, 64).to(dtype) for _ in range(3)]
    parts[spoiled][0, 0, -1 if spoiled == 0 else 5, 0] = math.nan
    got = KernelPlan([SequenceSlice(80)], SlotCache(1, WIDTH)).attend(
        LayerAttention(0, 0.1, None, None), *parts
    )
    assert got[0, -1].isnan().any()
