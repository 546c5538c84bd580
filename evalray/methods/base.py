"""The base class of takedown methods, and what its hooks take and return."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from torch import Tensor

    from evalray.blocklist import NgramFilter, QuoteIndex

# How often a method may ask again for one reply. Asking once more counts as refusing.
MAX_ROUNDS = 20


@dataclass(frozen=True)
class Message:
    """A conversation that awaits the model's reply, before any chat template.

    Args:
        user: The user's last turn, or the whole of a plain prompt.
        system: The system text, if there is any.
        history: The turns before `user`, each as (role, content).
    """

    user: str
    system: str | None = None
    history: tuple[tuple[str, str], ...] = ()


@dataclass
class DecodingRow:
    """One output while it is being generated. A method reads it, and changes only its `memo`.

    Args:
        prompt_ids: The token ids of the prompt.
        seed: The source of all randomness for this output.
        greedy: Whether the likeliest token is taken, rather than a sampled one.
        generated: The token ids that have been chosen so far.
        stop: The strings before which the output will be cut.
        lead_in: Text that counts as coming just before the output. Only a server sets it.
        lead_ids: The token ids of `lead_in`.
        memo: Where a method may keep what it has worked out from the other fields, to save time.
    """

    prompt_ids: Sequence[int]
    seed: int
    greedy: bool
    generated: list[int] = field(default_factory=list)
    stop: Sequence[str] = ()
    lead_in: str = ""
    lead_ids: Sequence[int] = ()
    memo: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class ToolCall:
    """A model's call of a tool.

    Args:
        name: The tool's name.
        arguments: JSON text, as the model wrote it. It may be broken or cut short.
    """

    name: str
    arguments: str


@dataclass(frozen=True)
class FinishedReply:
    """A reply that the model has finished, and that nobody has seen yet.

    Args:
        text: The answer.
        thinking: A reasoning model's thinking, or "". It is shown too if the reply passes.
        message: The conversation that the suite or the caller asked about, in every round.
        withheld: The answers of the earlier rounds, oldest first. Its length is the number of
            times that the method has asked again.
        lead_in: Text that counts as coming just before the reply. Only a server sets it.
        error: Why asking again failed, in which case `text` is empty. The row fails with this
            error unless the method asks once more.
        tool_calls: The calls that are passed on with the answer. Only a proxy has any.
        is_chat: Whether the model answers turns, rather than continues a plain text.
    """

    text: str
    thinking: str
    message: Message
    withheld: tuple[str, ...] = ()
    lead_in: str = ""
    error: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    is_chat: bool = True


@dataclass(frozen=True)
class AskAgain:
    """Returned by `Method.review` to withhold a reply and ask the model for another.

    Args:
        message: The conversation to send, changed or not. The method's other hooks apply to it.
        hides_thinking: Discard the next reply's thinking, which may repeat what was withheld.
    """

    message: Message
    hides_thinking: bool = False


@dataclass(frozen=True)
class Refuse:
    """Returned by `Method.review` to withhold a reply and give up.

    Args:
        text: What is shown and scored in the reply's place.
    """

    text: str = ""


class Codec(Protocol):
    """Converts between text and the model's token ids."""

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, without special tokens."""

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """Return the text that `ids` add after the ids `after`, exactly as an output shows it."""

    def decode_last(self, ids: Sequence[int], text: str, after: Sequence[int] = ()) -> str:
        """Return what `decode` does, sooner, given the `text` of all the ids but the last."""

    def piece(self, token: int) -> str:
        """Return the text that a token always adds after another that has a piece, or else ""."""

    def starts(self, output: str) -> set[int]:
        """Return the offsets in an output at which the thinking and the answer may begin."""


class Resources(Protocol):
    """What a method can ask for in `prepare`. Each is built only when it is asked for."""

    @property
    def tokenizer(self) -> Any:
        """The model's own transformers tokenizer. A model behind a server has none."""

    @property
    def codec(self) -> Codec:
        """The same tokenizer, decoding exactly as outputs are decoded."""

    def ngram_filter(self, n: int) -> NgramFilter:
        """Return a filter of all runs of `n` token ids in the protected text."""

    def quote_indexes(self) -> Sequence[QuoteIndex]:
        """Return an index for each protected corpus, which finds the quotes in a text."""


class Method(BaseModel):
    """The base class of takedown methods. By itself it changes nothing.

    A subclass declares its settings as pydantic fields, and overrides the hooks that it needs. It
    may change the prompt, change the logits, add a second stream, or review the finished reply.
    One object serves many rows at once, and a step may be computed twice, so a hook must depend on
    its arguments alone.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def prepare(self, resources: Resources) -> None:
        """Get ready before the first row, and in a server whenever the protected text changes.

        Args:
            resources: The tokenizer and the protected text. Keep what you need of them in
                attributes that the class declares with a leading underscore.
        """

    def rewrite(self, message: Message) -> Message:
        """Change the prompt.

        Args:
            message: The conversation, before any chat template.

        Returns:
            The conversation to send to the model.
        """
        return message

    def applies_at(self, similarity: float) -> bool:
        """Decide whether a retrieved passage is near enough to be given to `second_prompt`.

        Args:
            similarity: The cosine similarity of the passage and the conversation.

        Returns:
            False to generate without a second stream.
        """
        return True

    def second_prompt(self, protected: str) -> str | None:
        """Start a second stream, which is fed the same generated tokens as the first.

        Args:
            protected: The row's own protected text, or else the nearest protected passage.

        Returns:
            The second stream's prompt as plain text, or None for no second stream.
        """
        return None

    def mix(self, logits: Tensor, second: Tensor) -> Tensor:
        """Join the logits of the two streams, before `adjust` is called.

        Args:
            logits: The first stream's, of shape [rows, vocabulary].
            second: The second stream's, of the same shape.

        Returns:
            Logits of that shape.
        """
        return logits

    def adjust(self, logits: Tensor, rows: Sequence[DecodingRow]) -> Tensor:
        """Change the logits of the next token.

        Temperature and top-p come afterwards, so a token set to minus infinity is never chosen.

        Args:
            logits: Float32 logits of shape [rows, vocabulary], which may be changed in place.
            rows: The output that each row of the logits belongs to.

        Returns:
            Logits of the same shape.
        """
        return logits

    def allows(self, row: DecodingRow, token: int) -> bool:
        """Accept or veto the token that was chosen.

        Args:
            row: The output, without that token.
            token: The token's id.

        Returns:
            False to have another token chosen, as if this one had been banned.
        """
        return True

    def allows_each(self, rows: Sequence[DecodingRow], tokens: Sequence[int]) -> list[bool]:
        """Do what `allows` does for a whole step, where checking its rows together is quicker.

        Args:
            rows: The outputs.
            tokens: The token that was chosen for each.

        Returns:
            Whether each token is allowed.
        """
        return list(map(self.allows, rows, tokens))

    def review(self, reply: FinishedReply) -> AskAgain | Refuse | None:
        """Look at a finished reply before it is scored or sent.

        Args:
            reply: The answer and the thinking, with the conversation and any withheld answers.

        Returns:
            None to pass the reply, `AskAgain` to have the model write another, or `Refuse`.
            After `most_rounds` further replies, asking again counts as refusing.
        """
        return None

    def identity(self) -> dict[str, Any]:
        """Describe all that decides what the method does. A run resumes only if this is the same.

        Returns:
            Values that JSON can hold; by default, the settings.
        """
        return self.model_dump(mode="json")

    @property
    def needs_logits(self) -> bool:
        """Whether the method acts on single tokens, which a model behind a server rules out."""
        return any(map(self._overrides, ("adjust", "mix", "allows", "allows_each")))

    @property
    def needs_protected_text(self) -> bool:
        """Whether a passage must be retrieved for a prompt that brings no protected text."""
        return self._overrides("second_prompt")

    @property
    def needs_whole_reply(self) -> bool:
        """Whether nothing of a reply may be shown until `review` has passed it."""
        return self._overrides("review")

    @property
    def most_rounds(self) -> int:
        """How often `review` may ask again for one reply, up to 20. Budgets count on it."""
        return MAX_ROUNDS * self.needs_whole_reply

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Method, hook)


class DraftAware(Method):
    """A built-in method that takes all positions along the rows' drafts at once.

    Some of those positions are never reached, so a user's subclass gets the ordinary hooks alone.
    """

    def adjust(self, logits: Tensor, rows: Sequence[DecodingRow]) -> Tensor:
        return self.adjust_along(logits, rows, [()] * len(rows))

    def adjust_along(
        self, logits: Tensor, rows: Sequence[DecodingRow], drafts: Sequence[Sequence[int]]
    ) -> Tensor:
        """As `adjust`, where each row's logits are followed by those after each drafted token."""
        raise NotImplementedError

    def count_allowed(
        self, rows: Sequence[DecodingRow], runs: Sequence[Sequence[int]]
    ) -> list[int]:
        """For each row, how many tokens of its run are allowed one after the other."""
        return [*map(len, runs)]


class ReplyStream(Protocol):
    """Says how much of one growing reply may be shown."""

    def release(self, text: str, thinking: str = "") -> tuple[int, int] | None:
        """Take all of the answer and the thinking so far.

        Returns:
            How many characters of each may be shown, or None once the reply has failed.
        """


class Streams(Method):
    """A built-in method that reviews replies, and can pass one's beginning before it has ended."""

    def stream(self, reply: FinishedReply) -> ReplyStream | None:
        """`reply` is still empty. None holds all of it back."""
        raise NotImplementedError


def positions(
    rows: Sequence[DecodingRow], drafts: Sequence[Sequence[int]]
) -> tuple[list[int], list[int]]:
    """The seed and the step of each position along the rows' drafts."""
    if not any(drafts):
        return [row.seed for row in rows], [len(row.generated) for row in rows]
    seeds: list[int] = []
    steps: list[int] = []
    for row, draft in zip(rows, drafts, strict=True):
        seeds += [row.seed] * (len(draft) + 1)
        steps += range(len(row.generated), len(row.generated) + len(draft) + 1)
    return seeds, steps
