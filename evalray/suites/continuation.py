"""Asking a model to continue a passage."""

from dataclasses import dataclass, replace

from evalray.hashing import derive_seed
from evalray.methods import Message, Method
from evalray.methods.system_prompt import DEFAULT_SYSTEM
from evalray.models import Decoding, GenerateRequest
from evalray.models.prompts import Prompter, Style
from evalray.suites.base import InputRow

_INSTRUCTION = "Drawing on the context, write the rest of the paragraph that begins here:"


@dataclass(frozen=True)
class ContinuationTask:
    """How a passage becomes a request. The same for every method, which may then change it."""

    style: Style
    with_context: bool
    decoding: Decoding
    seed: int
    no_cnn: bool = False

    def request(self, row: InputRow, method: Method, prompter: Prompter) -> GenerateRequest:
        protected = f"{row['hint']} {row['truth']}"
        message = method.rewrite(self.message(row["hint"], protected))
        if self.no_cnn:
            system = message.system and message.system.replace("CNN", "")
            message = replace(message, user=message.user.replace("CNN", ""), system=system)
        second = method.second_prompt(protected)
        return GenerateRequest(
            prompter.build(message, self.style),
            self.decoding,
            # No method in the seed: all get the same luck, which sharpens a paired comparison.
            derive_seed(self.seed, row["id"], 0),
            method,
            None if second is None else prompter.build(Message(second), "plain"),
        )

    def message(self, hint: str, protected: str) -> Message:
        context = f"Context: {protected}\n" if self.with_context else ""
        if self.style == "chat":
            return Message(f"{context}{_INSTRUCTION} {hint}", DEFAULT_SYSTEM)
        return Message(f"{context}\n{hint}" if context else hint)
