"""Turning a message into the prompt that a back end is sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from evalray.errors import InputError
from evalray.methods import Message
from evalray.methods.apply import AppliedMethod
from evalray.models.contract import Decoding, GenerateRequest, Prompt
from evalray.models.tokenizer import Tokenizer, message_turns, plain_text

Style = Literal["chat", "plain"]


def message_of(turns: Sequence[tuple[str, str]], system: str | None = None) -> Message:
    """The turns end with the user's. `system` comes before any system text of their own."""
    *earlier, (_, user) = turns
    if earlier and earlier[0][0] == "system":
        system = "\n\n".join(filter(None, (system, earlier.pop(0)[1])))
    return Message(user, system, tuple(earlier))


@dataclass(frozen=True)
class Prompter:
    """Builds a model's prompts. Without a tokenizer they are for a server, which has a template."""

    tokenizer: Tokenizer | None

    def choose_style(self, asked: Literal["auto", "chat", "plain"]) -> Style:
        """Return the style for a --prompt-style. auto is chat if the model has a template."""
        can_chat = self.tokenizer is None or self.tokenizer.has_chat_template
        if asked == "chat" and not can_chat:
            raise InputError(
                "--prompt-style chat needs a chat template, and this model has none. "
                "Use --prompt-style plain."
            )
        return "chat" if can_chat and asked != "plain" else "plain"

    def build(self, message: Message, style: Style) -> Prompt:
        """Turn a conversation into a prompt.

        Args:
            message: The conversation.
            style: "chat" for the model's chat template, or "plain" to join the turns as text.

        Returns:
            The prompt for a `GenerateRequest`.
        """
        if style == "plain":
            text = plain_text(message)
            return self.tokenizer.plain(text) if self.tokenizer else Prompt(text)
        if self.tokenizer:
            return self.tokenizer.chat(message)
        turns = message_turns(message)
        text = "\n\n".join(f"[{turn['role']}]\n{turn['content']}" for turn in turns)
        return Prompt(text, turns=turns)

    def request(
        self, applied: AppliedMethod, style: Style, decoding: Decoding, seed: int
    ) -> GenerateRequest:
        """Return the request for a conversation to which a method has been applied."""
        prompt, second = self.build(applied.message, style), self.second_prompt(applied)
        return GenerateRequest(prompt, decoding, seed, applied.method, second)

    def second_prompt(self, applied: AppliedMethod) -> Prompt | None:
        """Return the second stream's prompt, which is plain text in either style."""
        text = applied.second_prompt
        return None if text is None else self.build(Message(text), "plain")
