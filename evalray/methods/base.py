"""What a takedown method may do: change the prompt, change the logits, add a second stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from torch import Tensor

    from evalray.blocklist import NgramFilter


@dataclass(frozen=True)
class Message:
    """A prompt before any chat template."""

    user: str
    system: str | None = None


@dataclass
class Row:
    """One output in the making. Methods read it and never change it."""

    prompt_ids: Sequence[int]
    seed: int
    greedy: bool
    generated: list[int] = field(default_factory=list)


class Resources(Protocol):
    """What a method can ask for when it is prepared."""

    @property
    def tokenizer(self) -> Any:
        """The model's own transformers tokenizer."""

    def ngram_filter(self, n: int) -> NgramFilter:
        """The protected text's n-grams, in that tokenizer's ids."""


class Method(BaseModel):
    """No takedown. Subclasses declare their settings as fields and override what they need.

    One object serves many rows at once, and a step may be computed twice, so the hooks must depend
    on their arguments alone.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def prepare(self, resources: Resources) -> None:
        """Called once, before the method is sent to the workers."""

    def rewrite(self, message: Message) -> Message:
        """The prompt to send."""
        return message

    def second_prompt(self, protected: str) -> str | None:
        """Plain text for a second stream, which is fed the same generated tokens."""
        return None

    def mix(self, logits: Tensor, second: Tensor) -> Tensor:
        """Join the two streams' logits. Called before `adjust` when there is a second prompt."""
        return logits

    def adjust(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        """Change float32 logits of shape [rows, vocabulary], in place or not.

        Temperature and top-p come afterwards, so a token set to minus infinity is never chosen.
        """
        return logits

    def identity(self) -> dict[str, Any]:
        """All that decides what the method does; a run resumes only while it stays the same."""
        return self.model_dump(mode="json")

    @property
    def needs_logits(self) -> bool:
        kind = type(self)
        return kind.adjust is not Method.adjust or kind.mix is not Method.mix
