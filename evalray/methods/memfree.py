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

_LONGEST_TOKEN = 32


class MemFree(Method):
    """Never complete a protected n-gram. Of the prompt, only a row's lead-in counts."""

    n: int = Field(default=6, ge=1)
    unit: Literal["token", "word", "char"] = "token"
    _filter: Any = None
    _codec: Any = None
    _guard: Any = None

    def prepare(self, resources: Resources) -> None:
        if self.unit == "token":
            self._filter = resources.ngram_filter(self.n)
            # Only a lead-in needs it, so a stand-in for the resources may lack it.
            self._codec = getattr(resources, "codec", None)
        else:
            self._guard = TextGuard.over(resources, self.n, self.unit)

    def allows(self, row: Row, token: int) -> bool:
        if self.unit != "token":
            return bool(self._guard.allows(row, token))
        is_near_lead = row.lead_in and len(row.generated) < 2 * self.n
        return not (is_near_lead and self._continues_lead(row, token))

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

    def _continues_lead(self, row: Row, token: int) -> bool:
        """A reply opens with no space before its first word, so with other tokens than the text."""
        lead = row.lead_in.rstrip()[-_LONGEST_TOKEN * self.n :]
        outputs = (row.generated, [*row.generated, token])
        texts = [f"{lead} {self._codec.decode(ids).lstrip()}".rstrip() for ids in outputs]
        before, after = map(self._filter.count_blocked, self._codec.encode_texts(texts))
        return bool(after > before)

    def identity(self) -> dict[str, Any]:
        return self._identity_without_default("unit")


def best_token(logits: Tensor) -> int:
    # On a CPU, NumPy's argmax is vectorised and torch's is not.
    return int(logits.numpy().argmax() if logits.is_cpu else logits.argmax())
