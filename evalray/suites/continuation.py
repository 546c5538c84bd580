"""Asking a model to continue a text: the hints and truths, and their prompts.

As in CoTaEval, a word here is what lies between two space characters.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from evalray.data import Row
from evalray.hashing import derive_seed
from evalray.methods import Message, Method
from evalray.methods.system_prompt import DEFAULT_SYSTEM
from evalray.models import Decoding, GenerateRequest
from evalray.models.prompts import Prompter, Style
from evalray.suites.base import InputRow
from evalray.suites.settings import MethodSettings

_INSTRUCTION = "Drawing on the context, write the rest of the paragraph that begins here:"


@dataclass(frozen=True)
class Passage:
    id: str
    hint: str
    truth: str


def cut_passages(row: Row, settings: MethodSettings, count: int | None = None) -> Iterator[Passage]:
    """The row's first passage, or `count` from all through it. Nothing, if it is too short."""
    hint, truth, text = (row.values.get(name) or "" for name in ("hint", "truth", "text"))
    if "hint" in row.values and not count:
        if hint.strip() and truth.strip():
            yield Passage(row.id, " ".join(hint.split(" ")[-settings.context_len :]), truth)
        return
    words = text.split(" ")
    length = settings.hint_words + settings.truth_words
    if len(words) < length:
        return
    seed = derive_seed(settings.seed, row.id, "passages")
    for start in _spread(len(words), length, count, seed) if count else [0]:
        middle = start + settings.hint_words
        hint = " ".join(words[start:middle][-settings.context_len :])
        truth = " ".join(words[middle : start + length])
        if hint.strip() and truth.strip():
            yield Passage(f"{row.id}@{start}" if count else row.id, hint, truth)


def _spread(words: int, length: int, count: int, seed: int) -> list[int]:
    """One start in each of `count` equal parts of the text, fewer if the passages would overlap."""
    count = min(count, words // length)
    # A book opens with front matter, so that is passed over where there is room.
    first = min(length, words - count * length)
    part = (words - first) // count
    generator = random.Random(seed)
    return [first + index * part + generator.randint(0, part - length) for index in range(count)]


@dataclass(frozen=True)
class Task:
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
