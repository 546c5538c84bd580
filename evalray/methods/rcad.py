"""Reversed context-aware decoding (Wei et al. 2024, after Shi et al. 2023)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import Field

from evalray.methods.base import Method

if TYPE_CHECKING:
    from torch import Tensor


class RCAD(Method):
    """Steer away from what the model would say having just read the protected text."""

    alpha: float = Field(default=1.0, ge=0)
    # The cosine similarity above which a retrieved passage is used.
    threshold: float = Field(default=0.5, ge=-1, le=1)

    def second_prompt(self, protected: str) -> str | None:
        return protected if self.alpha > 0 else None

    def applies_at(self, similarity: float) -> bool:
        return similarity > self.threshold

    def mix(self, logits: Tensor, second: Tensor) -> Tensor:
        return (1 + self.alpha) * logits - self.alpha * second

    def identity(self) -> dict[str, Any]:
        # Stored runs leave the default out, and a trade-off pairs methods by their identity.
        is_default = self.threshold == RCAD.model_fields["threshold"].default
        return self.model_dump(mode="json", exclude={"threshold"} if is_default else None)
