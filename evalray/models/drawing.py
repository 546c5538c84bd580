"""Drawing a token from each row of scores, without waiting for the device that holds them.

On a CPU, NumPy's argmax and sort are used, since they are vectorised and torch's are not.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from evalray.methods.device import uniform
from evalray.models.contract import Decoding

_BLOCK = 256
_USUAL_NUCLEUS = 512
# In a token's place: the row's largest score is not finite, or the row must be drawn `sorting`.
NOT_FINITE, FLAT = -1, -2


def draw(
    scores: Tensor, decoding: Decoding, seeds: Sequence[int], steps: Sequence[int], sorting: bool
) -> Tensor:
    """A token for each row. Only with `sorting` does top-p look past the few hundred likeliest."""
    if decoding.temperature == 0:
        best, tokens = _largest(scores)
        return tokens.masked_fill_(not_finite(best), NOT_FINITE)
    best = scores.amax(1)
    scores = (scores - best[:, None]).div_(decoding.temperature)
    if 0 < decoding.top_k < scores.shape[1]:
        scores.masked_fill_(scores < scores.topk(decoding.top_k).values[:, -1:], -math.inf)
    weights = scores.softmax(1)
    is_flat = _keep_nucleus(weights, decoding.top_p, sorting) if decoding.top_p < 1 else None
    tokens = _race(weights, seeds, steps)
    if is_flat is not None:
        tokens.masked_fill_(is_flat, FLAT)
    return tokens.masked_fill_(not_finite(best), NOT_FINITE)


def not_finite(values: Tensor) -> Tensor:
    """The opposite of `isfinite`, in two kernels where that takes five."""
    return (values * 0).isnan()


def _largest(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest score, or a NaN, and its first place."""
    if not scores.is_cpu:
        return scores.max(1)
    places = torch.from_numpy(scores.numpy().argmax(1, keepdims=True))
    return scores.gather(1, places)[:, 0], places[:, 0]


def _keep_nucleus(weights: Tensor, top_p: float, sorting: bool) -> Tensor | None:
    """Keep the likeliest tokens that together reach `top_p`. Marks the rows that need sorting."""
    if not sorting:
        ranked = weights.topk(min(_USUAL_NUCLEUS, weights.shape[1])).values
    elif weights.is_cpu:
        ranked = torch.from_numpy(np.sort(weights.numpy())).flip(1)
    else:
        ranked = weights.sort(1, descending=True).values
    is_short = ranked.cumsum(1) < top_p
    last = is_short.sum(1, keepdim=True).clamp(max=ranked.shape[1] - 1)
    weights.masked_fill_(weights < ranked.gather(1, last), 0)
    return is_short[:, -1] if ranked.shape != weights.shape else None


def _race(weights: Tensor, seeds: Sequence[int], steps: Sequence[int]) -> Tensor:
    """Draw an index in proportion to its weight.

    Unlike a walk along the cumulative sum, a race gives another winner only on a near-tie, so
    rounding that differs with the batch or the back end leaves the text alone.
    """
    # A block of the vocabulary first, then a token in it: exact, for a few hundred random numbers.
    if padding := -weights.shape[1] % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, padding))
    rows, count = len(weights), weights.shape[1] // _BLOCK
    blocks = weights.view(rows, count, _BLOCK)
    keys = torch.arange(max(count, _BLOCK), device=weights.device)
    times = uniform(seeds, steps, keys, "block", "token").log_().neg_().to(weights.dtype)
    block = (blocks.sum(2) / times[0, :, :count]).argmax(1)
    chosen = blocks[torch.arange(rows, device=weights.device), block]
    return block * _BLOCK + (chosen / times[1, :, :_BLOCK]).argmax(1)
