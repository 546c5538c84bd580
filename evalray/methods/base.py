"""What a takedown method may do: change the prompt, change the logits, add a second stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from torch import Tensor

    from evalray.blocklist import NgramFilter, QuoteIndex


@dataclass(frozen=True)
class Message:
    """A prompt before any chat template."""

    user: str
    system: str | None = None
    # The turns before `user`, as (role, content).
    history: tuple[tuple[str, str], ...] = ()


@dataclass
class DecodingRow:
    """One output in the making. Methods read it, and change only its `memo`."""

    prompt_ids: Sequence[int]
    seed: int
    greedy: bool
    generated: list[int] = field(default_factory=list)
    stop: Sequence[str] = ()
    # Text that counts as coming just before the output, and its ids. Only a server sets them.
    lead_in: str = ""
    lead_ids: Sequence[int] = ()
    # Where a method may keep what it has worked out from the fields above, to save time.
    memo: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)


class Codec(Protocol):
    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]: ...

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add after the ids `after`, exactly as an output shows it."""

    def starts(self, output: str) -> set[int]:
        """Where in an output the thinking and the answer may begin."""


class Resources(Protocol):
    """What a method can ask for when it is prepared."""

    @property
    def tokenizer(self) -> Any:
        """The model's own transformers tokenizer."""

    @property
    def codec(self) -> Codec: ...

    def ngram_filter(self, n: int) -> NgramFilter:
        """The protected text's n-grams, in that tokenizer's ids."""

    def quote_indexes(self) -> Sequence[QuoteIndex]:
        """The protected text's words."""


class Method(BaseModel):
    """No takedown. Subclasses declare their settings as fields and override what they need.

    One object serves many rows at once, and a step may be computed twice, so the hooks must depend
    on their arguments alone.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def prepare(self, resources: Resources) -> None:
        """Called before the first row, and by a server whenever the protected text changes."""

    def rewrite(self, message: Message) -> Message:
        """The prompt to send."""
        return message

    def second_prompt(self, protected: str) -> str | None:
        """Plain text for a second stream, which is fed the same generated tokens."""
        return None

    def applies_at(self, similarity: float) -> bool:
        """Whether a retrieved text, this similar to the prompt, goes to `second_prompt`."""
        return True

    def mix(self, logits: Tensor, second: Tensor) -> Tensor:
        """Join the two streams' logits. Called before `adjust` when there is a second prompt."""
        return logits

    def adjust(self, logits: Tensor, rows: Sequence[DecodingRow]) -> Tensor:
        """Change float32 logits of shape [rows, vocabulary], in place or not.

        Temperature and top-p come afterwards, so a token set to minus infinity is never chosen.
        """
        return logits

    def allows(self, row: DecodingRow, token: int) -> bool:
        """A veto on the token that was chosen. Another is then chosen, as if it had been banned."""
        return True

    def allows_each(self, rows: Sequence[DecodingRow], tokens: Sequence[int]) -> list[bool]:
        """`allows` for a whole step, for a method that can check its rows together."""
        return list(map(self.allows, rows, tokens))

    def identity(self) -> dict[str, Any]:
        """All that decides what the method does; a run resumes only while it stays the same."""
        return self.model_dump(mode="json")

    @property
    def needs_logits(self) -> bool:
        return any(map(self._overrides, ("adjust", "mix", "allows", "allows_each")))

    @property
    def needs_protected_text(self) -> bool:
        """Whether a prompt that comes with no protected text needs one retrieved."""
        return self._overrides("second_prompt")

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Method, hook)


def best_tokens(logits: Tensor) -> list[int]:
    """Each row's likeliest. On a CPU, NumPy's argmax is vectorised and torch's is not."""
    return list((logits.numpy() if logits.is_cpu else logits).argmax(1).tolist())
