"""MemFree decoding (Ippolito et al. 2023)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from evalray.methods.base import DecodingRow, Method, Resources, best_tokens

if TYPE_CHECKING:
    from torch import Tensor

    from evalray.blocklist import NgramFilter

_LONGEST_TOKEN = 32


class MemFree(Method):
    """Never complete a protected n-gram. Of the prompt, only a row's lead-in counts."""

    n: int = Field(default=6, ge=1)
    unit: Literal["word", "token", "char"] = "word"
    _guard: Any = None

    def prepare(self, resources: Resources) -> None:
        if self.unit == "token":
            self._guard = TokenGuard(self.n, resources.ngram_filter(self.n), resources.codec)
            return
        # Imported here because numba takes long to load.
        from evalray.methods.text_guard import CharacterGuard, WordGuard

        kind = WordGuard if self.unit == "word" else CharacterGuard
        self._guard = kind(self.n, resources.codec, resources.quote_indexes())

    def adjust(self, logits: Tensor, rows: Sequence[DecodingRow]) -> Tensor:
        self._guard.ban(logits, rows)
        return logits

    def allows(self, row: DecodingRow, token: int) -> bool:
        return bool(self._guard.allows_each([row], [token])[0])

    def allows_each(self, rows: Sequence[DecodingRow], tokens: Sequence[int]) -> list[bool]:
        # A subclass's own `allows` must be asked too.
        if type(self).allows is not MemFree.allows:
            return super().allows_each(rows, tokens)
        return list(self._guard.allows_each(rows, tokens))


@dataclass(frozen=True)
class TokenGuard:
    n: int
    protected: NgramFilter
    codec: Any

    def ban(self, logits: Tensor, rows: Sequence[DecodingRow]) -> None:
        for index, row in enumerate(rows):
            ids = [*row.lead_ids[-self.n :], *row.generated[-self.n :]]
            start = len(ids) - (self.n - 1)
            prefix = ids[start:]
            if start < 0 or not self.protected.may_continue(prefix):
                continue
            # Greedy decoding takes the best token, so the others matter only if that one is banned.
            if not row.greedy or self.protected.contains([*prefix, best_token(logits[index])]):
                logits[index, self.protected.blocked_after(prefix, logits.shape[1])] = -math.inf

    def allows_each(self, rows: Sequence[DecodingRow], tokens: Sequence[int]) -> list[bool]:
        return list(map(self._allows, rows, tokens))

    def _allows(self, row: DecodingRow, token: int) -> bool:
        """A reply opens with no space before its first word, so with other tokens than the text."""
        if not row.lead_in or len(row.generated) >= 2 * self.n:
            return True
        lead = row.lead_in.rstrip()[-_LONGEST_TOKEN * self.n :]
        outputs = (row.generated, [*row.generated, token])
        texts = [f"{lead} {self.codec.decode(ids).lstrip()}".rstrip() for ids in outputs]
        before, after = map(self.protected.count_blocked, self.codec.encode_texts(texts))
        return after <= before


def best_token(logits: Tensor) -> int:
    return best_tokens(logits[None])[0]
