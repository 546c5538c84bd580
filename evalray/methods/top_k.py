"""Top-k perturbation (Wei et al. 2024)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import Field

from evalray.hashing import keyed_uniform
from evalray.methods.base import DecodingRow, Method

if TYPE_CHECKING:
    from torch import Tensor


class TopKNoise(Method):
    """Gaussian noise on the k largest logits. Any token may then win, rank k + 1 included."""

    std: float = Field(default=3.0, ge=0)
    k: int = Field(default=50, ge=1)

    def adjust(self, logits: Tensor, rows: Sequence[DecodingRow]) -> Tensor:
        import torch

        top = logits.topk(min(self.k, logits.shape[1]), sorted=False).indices
        # Keyed by token, not rank, so that two near-equal logits cannot trade their noise.
        seeds, steps = [row.seed for row in rows], [len(row.generated) for row in rows]
        uniform = keyed_uniform(seeds, steps, top.cpu().numpy(), "top-k noise")
        noise = self.std * torch.special.ndtri(torch.from_numpy(uniform))
        return logits.scatter_add_(1, top, noise.to(logits))
