"""Top-k perturbation (Wei et al. 2024)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import Field

from evalray.methods.base import DecodingRow, DraftAware, positions

if TYPE_CHECKING:
    from torch import Tensor


class TopKNoise(DraftAware):
    """Gaussian noise on the k largest logits. Any token may then win, rank k + 1 included."""

    std: float = Field(default=3.0, ge=0)
    k: int = Field(default=50, ge=1)

    def adjust_along(
        self, logits: Tensor, rows: Sequence[DecodingRow], drafts: Sequence[Sequence[int]]
    ) -> Tensor:
        import torch

        from evalray.methods.device import uniform

        top = logits.topk(min(self.k, logits.shape[1]), sorted=False).indices
        # Keyed by token, not rank, so that two near-equal logits cannot trade their noise.
        noise = torch.special.ndtri(uniform(*positions(rows, drafts), top, "top-k noise")[0])
        return logits.scatter_add_(1, top, (self.std * noise).to(logits.dtype))
