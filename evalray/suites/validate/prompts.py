"""What a request says: its prompt, plain or in turns, and its decoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lm_eval.api.utils import maybe_delimit
from lm_eval.models.utils import normalize_gen_kwargs

from evalray.errors import InputError
from evalray.methods import Message, Method
from evalray.models import Decoding

Turns = Sequence[Mapping[str, str]]

# Values at which these change nothing.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "num_return_sequences": 1}


@dataclass(frozen=True)
class Conversation:
    """A prompt before any chat template."""

    message: Message
    # The start of the reply, for a task with a `gen_prefix`.
    opening: str = ""

    @classmethod
    def of(cls, turns: Turns) -> "Conversation":
        rest = [(turn["role"], turn["content"]) for turn in turns]
        system = rest.pop(0)[1] if rest[0][0] == "system" else None
        opening = rest.pop()[1] if rest[-1][0] == "assistant" else ""
        return cls(Message(rest[-1][1], system, tuple(rest[:-1])), opening)

    def under(self, method: Method) -> "Conversation":
        """A task's description is its system turn, and must outlive a method's system prompt."""
        rewritten = method.rewrite(replace(self.message, system=None))
        system = maybe_delimit(rewritten.system, self.message.system, "\n\n")
        return replace(self, message=replace(rewritten, system=system or None))


def decoding_of(arguments: Mapping[str, Any]) -> Decoding:
    """From a task's generation_kwargs. What cannot be honoured is refused, never dropped."""
    values = dict(normalize_gen_kwargs(dict(arguments)))
    del values["do_sample"]
    decoding = Decoding(
        values.pop("max_gen_toks"),
        float(values.pop("temperature", 0)),
        float(values.pop("top_p", None) or 1),
        max(int(values.pop("top_k", None) or 0), 0),
        tuple(str(stop) for stop in values.pop("until") if stop),
    )
    if others := [key for key, value in values.items() if value not in (None, _NEUTRAL.get(key))]:
        raise InputError(
            f"Its generation_kwargs set {', '.join(others)}, which evalray cannot apply. It takes "
            "until, max_gen_toks, do_sample, temperature, top_p and top_k. Copy the task without "
            "the others, and give it with --include-path."
        )
    return decoding if decoding.temperature else replace(decoding, top_p=1.0, top_k=0)
