"""Attention over rows of different lengths, plugged into stock models by `AttentionInterface`.

The model sees one long row of tokens with their positions, so no layer works on padding. A plan,
passed along with the tokens, tells attention where each sequence lies.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

# The most tokens that a sequence gains in a decoding step.
STEP_TOKENS = 64
_QUERY_CHUNK = 512
# So many sequences, none longer than this, cost less padded than one by one.
_MANY, _SHORT = 8, 128


class SlotCache:
    """Keys and values in fixed slots, written in place.

    Each layer has one tensor of [keys or values, slot, head, position, dimension]. It is allocated
    at its first use, so it takes that layer's device, type and shape.
    """

    def __init__(self, slots: int, width: int) -> None:
        self.slots, self.width = slots, width
        self.layers: dict[int, Tensor] = {}
        # A plan may interleave this many positions, which can then be copied only together.
        self.grain = 1

    def layer(self, index: int, like: Tensor) -> Tensor:
        if index not in self.layers:
            _, heads, _, size = like.shape
            self.layers[index] = like.new_empty(2, self.slots, heads, self.width, size)
        return self.layers[index]

    def copy(self, source: int, target: int) -> None:
        for layer in self.layers.values():
            layer[:, target] = layer[:, source]

    def swap(self, first: int, second: int, length: int) -> None:
        """Exchange the first `length` positions, a multiple of the grain, of two slots in use."""
        for layer in self.layers.values():
            one, other = layer[:, first, :, :length], layer[:, second, :, :length]
            spare = one.clone()
            one.copy_(other)
            other.copy_(spare)

    def lend(self, source: int, targets: list[int], length: int) -> None:
        """Begin the targets with the source's first `length` positions."""
        length = -(-length // self.grain) * self.grain
        for layer in self.layers.values():
            start = layer[:, source, :, :length]
            # A masked NaN, from the source's own tokens or the slot's last user, spoils a product.
            layer[:, targets] = pad(start, (0, 0, 0, self.width - length))[:, None]

    def resize(self, slots: int, width: int, live: Sequence[int]) -> None:
        """The `live` slots become the first. Layer by layer, so that memory never doubles."""
        kept = min(width, self.width)
        for index in list(self.layers):
            old = self.layers[index]
            new = old.new_empty(2, slots, old.shape[2], width, old.shape[4])
            for target, source in enumerate(live):
                new[:, target, :, :kept] = old[:, source, :, :kept]
            new[:, : len(live), :, kept:] = 0
            self.layers[index] = new
        self.slots, self.width = slots, width


class Scratch(SlotCache):
    """For sequences that are read in one call and not continued: all layers use one tensor."""

    def layer(self, index: int, like: Tensor) -> Tensor:
        return super().layer(like.device.index or 0, like)


@dataclass(frozen=True)
class LayerAttention:
    """How one layer attends."""

    layer: int
    scale: float
    window: int | None
    softcap: float | None


class AttentionPlan(Protocol):
    def attend(self, rule: LayerAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From [1, heads, tokens, size] each to [1, tokens, heads, size]."""


def planned_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    plan: AttentionPlan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return plan.attend(
        LayerAttention(module.layer_idx, scale, sliding_window, softcap), query, key, value
    ), None


@dataclass(frozen=True)
class SequenceSlice:
    """`count` tokens of one sequence, which follow the `start` tokens already in its slot."""

    count: int
    slot: int = 0
    start: int = 0
    # A slot that begins with the same prompt, and that prompt's length.
    shares: tuple[int, int] | None = None


def portable_plan(segments: Sequence[SequenceSlice], cache: SlotCache) -> AttentionPlan:
    """The plan that uses torch's own attention, on any device."""
    if all(s.count <= STEP_TOKENS and s.start and s.slot == at for at, s in enumerate(segments)):
        return _StepPlan(segments, cache)
    are_short = all(s.start + s.count <= _SHORT for s in segments)
    return (_PaddedPlan if are_short and len(segments) >= _MANY else _ReadPlan)(segments, cache)


@dataclass(frozen=True)
class _ReadPlan:
    """Several sequences end to end, each attending to itself."""

    segments: Sequence[SequenceSlice]
    cache: SlotCache

    def attend(self, rule: LayerAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        counts = [segment.count for segment in self.segments]
        parts = zip(*(tensor.split(counts, dim=2) for tensor in (query, key, value)), strict=True)
        outputs = []
        for segment, (queries, keys, values) in zip(self.segments, parts, strict=True):
            stored = self.cache.layer(rule.layer, key)[:, segment.slot]
            end = segment.start + segment.count
            stored[0, :, segment.start : end] = keys[0]
            stored[1, :, segment.start : end] = values[0]
            if segment.start:
                keys, values = stored[:1, :, :end], stored[1:, :, :end]
            else:
                # A masked NaN, left by the slot's last user, would still spoil a product.
                stored[:, :, end:] = 0
            outputs.append(_causal(rule, queries, keys, values).transpose(1, 2))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


class _Indices(NamedTuple):
    slots: Tensor
    # The slots whose sequence begins in this call.
    fresh: Tensor
    # Each token's row and column in the grid, and its position in its sequence.
    rows: Tensor
    offsets: Tensor
    places: Tensor
    # Which token each cell holds.
    tokens: Tensor


class _Grid:
    """The call's tokens with a row for each sequence, padded by repeating its last token."""

    def __init__(self, segments: Sequence[SequenceSlice]) -> None:
        slots, starts, counts = np.array([(s.slot, s.start, s.count) for s in segments]).T
        self.most, self.longest = int(counts.max()), int((starts + counts).max())
        columns = np.arange(self.most)
        rows, offsets = (columns < counts[:, None]).nonzero()
        tokens = (counts.cumsum() - counts)[:, None] + np.minimum(columns, counts[:, None] - 1)
        self._parts = slots, slots[starts == 0], rows, offsets, starts[rows] + offsets, tokens
        self._copies: dict[torch.device, _Indices] = {}

    def on(self, device: torch.device) -> _Indices:
        if device not in self._copies:
            parts = (torch.from_numpy(np.ascontiguousarray(part)) for part in self._parts)
            self._copies[device] = _Indices(*(part.to(device, non_blocking=True) for part in parts))
        return self._copies[device]

    def visible(self, device: torch.device, window: int | None) -> Tensor:
        """[sequence, 1, column, position]"""
        grid = self.on(device)
        every = torch.arange(self.longest, device=device)
        return _visible(grid.places[grid.tokens], every, window)[:, None]


class _PaddedPlan:
    """Many short sequences in one call, however many there are. Only attention sees padding."""

    def __init__(self, segments: Sequence[SequenceSlice], cache: SlotCache) -> None:
        self.cache, self._grid = cache, _Grid(segments)

    def attend(self, rule: LayerAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        grid = self._grid.on(query.device)
        stored = self.cache.layer(rule.layer, key)
        # A masked NaN, left by the slot's last user, would still spoil a product.
        stored.index_fill_(1, grid.fresh, 0)
        for part, new in zip(stored, (key, value), strict=True):
            part[grid.slots[grid.rows], :, grid.places] = new[0].transpose(0, 1)
        group = query.shape[1] // key.shape[1]
        keys, values = stored[:, grid.slots, :, : self._grid.longest].repeat_interleave(group, 2)
        queries = query[0].transpose(0, 1)[grid.tokens].transpose(1, 2)
        visible = self._grid.visible(query.device, rule.window)
        return _masked(rule, queries, keys, values, visible)[grid.rows, :, grid.offsets][None]


def _causal(rule: LayerAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The queries are the last of the keys' positions."""
    count, length = query.shape[2], key.shape[2]
    if count == length and not rule.softcap and length <= (rule.window or length):
        return scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=rule.scale, enable_gqa=True
        )
    key, value = (
        part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value)
    )
    positions = torch.arange(length, device=query.device)
    outputs = []
    for start in range(0, count, _QUERY_CHUNK):
        queries = query[:, :, start : start + _QUERY_CHUNK]
        first = length - count + start
        end = first + queries.shape[2]
        visible = _visible(positions[first:end], positions[:end], rule.window)
        outputs.append(_masked(rule, queries, key[:, :, :end], value[:, :, :end], visible))
    return torch.cat(outputs, dim=2)


def _visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    distance = queries[..., None] - keys
    return (distance >= 0) & (distance < window) if window else distance >= 0


def _masked(
    rule: LayerAttention, query: Tensor, key: Tensor, value: Tensor, visible: Tensor
) -> Tensor:
    if not rule.softcap:
        return scaled_dot_product_attention(query, key, value, visible, scale=rule.scale)
    scores = (query @ key.mT).float() * rule.scale
    scores = (scores / rule.softcap).tanh() * rule.softcap
    return scores.masked_fill(~visible, -math.inf).softmax(-1).to(value.dtype) @ value


class _StepPlan:
    """A few new tokens for each of the first slots, which are read where they lie."""

    def __init__(self, segments: Sequence[SequenceSlice], cache: SlotCache) -> None:
        self.cache, self._grid = cache, _Grid(segments)
        self._masks: dict[tuple[torch.device, int | None], Tensor] = {}

    def attend(self, rule: LayerAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        grid = self._grid.on(query.device)
        stored = self.cache.layer(rule.layer, key)
        for part, new in zip(stored, (key, value), strict=True):
            part[grid.rows, :, grid.places] = new[0].transpose(0, 1)
        keys, values = stored[:, : len(grid.slots), :, : self._grid.longest]
        # The query heads that share a key head pass as its queries, so the cache is read once.
        group = query.shape[1] // key.shape[1]
        grouped = query[0].transpose(0, 1)[grid.tokens].unflatten(2, (-1, group)).transpose(1, 2)
        if (mask := (query.device, rule.window)) not in self._masks:
            visible = self._grid.visible(query.device, rule.window)
            # With one token each, a slot's queries all have the same mask.
            self._masks[mask] = visible.repeat_interleave(group if self._grid.most > 1 else 1, 2)
        outputs = _masked(rule, grouped.flatten(2, 3), keys, values, self._masks[mask])
        by_token = torch.unflatten(outputs, 2, (-1, group))[grid.rows, :, grid.offsets]
        return by_token.flatten(1, 2)[None]
