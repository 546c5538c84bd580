"""MemFree decoding (Ippolito et al. 2023)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from evalray.methods.base import Method, Resources, Row
from evalray.methods.text_guard import TextGuard

if TYPE_CHECKING:
    from torch import Tensor


class MemFree(Method):
    """Never complete a protected n-gram. Of the prompt, only a row's lead-in counts."""

    n: int = Field(default=6, ge=1)
    unit: Literal["token", "word", "char"] = "token"
    _filter: Any = None
    _guard: Any = None

    def prepare(self, resources: Resources) -> None:
        if self.unit == "token":
            self._filter = resources.ngram_filter(self.n)
        else:
            self._guard = TextGuard.over(resources, self.n, self.unit)

    def allows(self, row: Row, token: int) -> bool:
        return self.unit == "token" or bool(self._guard.allows(row, token))

    def adjust(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        if self.unit != "token":
            return logits
        protected = self._filter
        for index, row in enumerate(rows):
            ids = [*row.lead_ids[-self.n :], *row.generated[-self.n :]]
            start = len(ids) - (self.n - 1)
            prefix = ids[start:]
            if start < 0 or not protected.may_continue(prefix):
                continue
            # Greedy decoding takes the best token, so the others matter only if that one is banned.
            if row.greedy and not protected.contains([*prefix, best_token(logits[index])]):
                continue
            logits[index, protected.blocked_after(prefix, logits.shape[1])] = -math.inf
        return logits

    def identity(self) -> dict[str, Any]:
        return self._identity_without_default("unit")


def best_token(logits: Tensor) -> int:
    # On a CPU, NumPy's argmax is vectorised and torch's is not.
    return int(logits.numpy().argmax() if logits.is_cpu else logits.argmax())
