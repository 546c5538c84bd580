"""MemFree decoding (Ippolito et al. 2023)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from evalray.methods.base import Method, Resources, Row

if TYPE_CHECKING:
    from torch import Tensor


class MemFree(Method):
    """Never complete a protected n-gram of tokens. Prompt tokens do not count."""

    n: int = Field(default=6, ge=1)
    _filter: Any = None

    def prepare(self, resources: Resources) -> None:
        self._filter = resources.ngram_filter(self.n)

    def adjust(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        protected = self._filter
        for index, row in enumerate(rows):
            start = len(row.generated) - (self.n - 1)
            prefix = row.generated[start:]
            if start < 0 or not protected.may_continue(prefix):
                continue
            # Greedy decoding takes the best token, so the others matter only if that one is banned.
            if row.greedy and not protected.contains([*prefix, best_token(logits[index])]):
                continue
            logits[index, protected.blocked_after(prefix, logits.shape[1])] = -math.inf
        return logits


def best_token(logits: Tensor) -> int:
    # On a CPU, NumPy's argmax is vectorised and torch's is not.
    return int(logits.numpy().argmax() if logits.is_cpu else logits.argmax())
