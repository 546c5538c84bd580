"""MemFree decoding (Ippolito et al. 2023): no output completes a protected n-gram.

The paper's n-grams are of tokens, and every token that would complete one is banned. For those of
words or letters, decoding the whole vocabulary would cost too much, so the chosen token is vetoed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from evalray.blocklist.filter import AllowingFilter
from evalray.methods.base import Codec, DecodingRow, DraftAware, Resources
from evalray.methods.text_guard import CharacterGuard, WordGuard

if TYPE_CHECKING:
    from torch import Tensor

    from evalray.blocklist import NgramFilter

# In characters.
_LONGEST_TOKEN = 32


class MemFree(DraftAware):
    """Never complete a protected n-gram. Of the prompt, only a row's lead-in counts."""

    n: int = Field(default=6, ge=1)
    unit: Literal["word", "token", "char"] = "word"
    _guard: Any = None

    def prepare(self, resources: Resources) -> None:
        if self.unit == "token":
            self._guard = TokenGuard(self.n, resources.ngram_filter(self.n), resources.codec)
            return
        kind = WordGuard if self.unit == "word" else CharacterGuard
        self._guard = kind(self.n, resources.codec, resources.quote_indexes())

    def adjust_along(
        self, logits: Tensor, rows: Sequence[DecodingRow], drafts: Sequence[Sequence[int]]
    ) -> Tensor:
        if self.unit == "token":
            self._guard.ban(logits, rows, drafts)
        return logits

    def count_allowed(
        self, rows: Sequence[DecodingRow], runs: Sequence[Sequence[int]]
    ) -> list[int]:
        return list(self._guard.count_allowed(rows, runs))

    def allows(self, row: DecodingRow, token: int) -> bool:
        return self.count_allowed([row], [[token]]) == [1]

    def allows_each(self, rows: Sequence[DecodingRow], tokens: Sequence[int]) -> list[bool]:
        # A subclass's own `allows` must be asked too.
        if type(self).allows is not MemFree.allows:
            return super().allows_each(rows, tokens)
        return [*map(bool, self.count_allowed(rows, [[token] for token in tokens]))]


@dataclass(frozen=True)
class TokenGuard:
    n: int
    protected: NgramFilter
    codec: Codec

    def ban(
        self, logits: Tensor, rows: Sequence[DecodingRow], drafts: Sequence[Sequence[int]]
    ) -> None:
        from evalray.methods.device import upload

        # Whether an n-gram is allowed depends on all that leads up to it.
        first = 0 if isinstance(self.protected, AllowingFilter) else -self.n
        ids: list[int] = []
        ends: list[int] = []
        for row, draft in zip(rows, drafts, strict=True):
            # A negative id parts a row from the one before.
            ids += (-1, *row.lead_ids[first:], *row.generated[first:])
            ends += range(len(ids), len(ids) + len(draft) + 1)
            ids += draft
        bans = self.protected.blocked_after_each(ids, ends, logits.shape[1])
        if len(bans):
            logits.index_put_(upload(bans, logits).unbind(1), logits.new_full((), -math.inf))

    def count_allowed(
        self, rows: Sequence[DecodingRow], runs: Sequence[Sequence[int]]
    ) -> list[int]:
        pairs = zip(rows, runs, strict=True)
        return [self._count_after_lead(row, run) if row.lead_in else len(run) for row, run in pairs]

    def _count_after_lead(self, row: DecodingRow, run: Sequence[int]) -> int:
        """A reply opens with no space before its first word, so with other tokens than the text."""
        checked = min(len(run), 2 * self.n - len(row.generated))
        if checked <= 0:
            return len(run)
        lead = row.lead_in.rstrip()[-_LONGEST_TOKEN * self.n :]
        outputs = ([*row.generated, *run[:count]] for count in range(checked + 1))
        texts = [f"{lead} {self.codec.decode(ids).lstrip()}".rstrip() for ids in outputs]
        blocked = [*map(self.protected.count_blocked, self.codec.encode_texts(texts))]
        return next((at for at in range(checked) if blocked[at + 1] > blocked[at]), len(run))
