"""Several methods as one, written with `+` between them. Each hook asks them from left to right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from evalray.methods.base import (
    AskAgain,
    DecodingRow,
    DraftAware,
    FinishedReply,
    Message,
    Method,
    Refuse,
    Resources,
)

if TYPE_CHECKING:
    from torch import Tensor


class Combined(DraftAware):
    """At most one of the parts reviews replies, and at most one has a second stream."""

    parts: tuple[Method, ...]

    def prepare(self, resources: Resources) -> None:
        """In a server, a part that fails must not keep a new takedown from the others."""
        failures = []
        for part in self.parts:
            try:
                part.prepare(resources)
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def rewrite(self, message: Message) -> Message:
        for part in self.parts:
            # What is not a message is for the caller to report.
            message = part.rewrite(message) if isinstance(message, Message) else message
        return message

    def applies_at(self, similarity: float) -> bool:
        return all(part.applies_at(similarity) for part in self.parts)

    def second_prompt(self, protected: str) -> str | None:
        owners = (part for part in self.parts if part.needs_protected_text)
        return next((part.second_prompt(protected) for part in owners), None)

    def mix(self, logits: Tensor, second: Tensor) -> Tensor:
        for part in self.parts:
            logits = part.mix(logits, second)
        return logits

    def adjust(self, logits: Tensor, rows: Sequence[DecodingRow]) -> Tensor:
        for part in self.parts:
            logits = part.adjust(logits, rows)
        return logits

    def adjust_along(
        self, logits: Tensor, rows: Sequence[DecodingRow], drafts: Sequence[Sequence[int]]
    ) -> Tensor:
        for part in self.parts:
            if isinstance(part, DraftAware):
                logits = part.adjust_along(logits, rows, drafts)
        return logits

    def count_allowed(
        self, rows: Sequence[DecodingRow], runs: Sequence[Sequence[int]]
    ) -> list[int]:
        counts = [*map(len, runs)]
        for part in self.parts:
            if isinstance(part, DraftAware):
                counts = [*map(min, counts, part.count_allowed(rows, runs))]
        return counts

    def allows(self, row: DecodingRow, token: int) -> bool:
        return self.allows_each([row], [token])[0]

    def allows_each(self, rows: Sequence[DecodingRow], tokens: Sequence[int]) -> list[bool]:
        verdicts = [part.allows_each(rows, tokens) for part in self.parts if part.needs_logits]
        return [all(own) for own in zip([True] * len(rows), *verdicts, strict=True)]

    def review(self, reply: FinishedReply) -> AskAgain | Refuse | None:
        return reviewer_of(self).review(reply)

    @property
    def needs_logits(self) -> bool:
        return any(part.needs_logits for part in self.parts)

    @property
    def needs_protected_text(self) -> bool:
        return any(part.needs_protected_text for part in self.parts)

    @property
    def needs_whole_reply(self) -> bool:
        return any(part.needs_whole_reply for part in self.parts)

    @property
    def most_rounds(self) -> int:
        return reviewer_of(self).most_rounds


def parts_of(method: Method) -> tuple[Method, ...]:
    """The methods that were combined, or else the one method."""
    return method.parts if isinstance(method, Combined) else (method,)


def reviewer_of(method: Method) -> Method:
    """The part that reviews replies, or else one that passes them all."""
    return next((part for part in parts_of(method) if part.needs_whole_reply), Method())
