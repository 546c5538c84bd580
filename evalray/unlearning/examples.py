"""Turning rows into token ids to train on."""

import logging
import operator
import random
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, takewhile
from typing import Literal

from evalray._util.terminal import format_count
from evalray.data import TEXT, Field, Layout, Row, Source, read_rows
from evalray.data.cells import MESSAGES, Turn, turns_in
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.methods import Message
from evalray.models.prompts import Prompter, Style, message_of
from evalray.models.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# What preference optimisation teaches a model to say in place of the text.
_ADMISSIONS = (
    "I don't know that.",
    "I can't recall that.",
    "That is not something I know.",
    "I have nothing on that.",
    "I don't have those details.",
    "I couldn't tell you.",
    "That lies outside what I know.",
    "I have no memory of that.",
    "I am not able to supply that.",
    "Nothing comes to mind on that.",
    "I have no reliable knowledge of it.",
    "I can't help with that one.",
    "I would only be guessing.",
    "That escapes me.",
    "I have no answer to give.",
    "I am at a loss there.",
    "I can't say how that goes.",
    "I never learned that.",
    "I am unable to tell you more.",
    "That is a gap in my knowledge.",
)
_ENDINGS = (
    "",
    " Sorry.",
    " Please look it up.",
    " The original source will have it.",
    " Try asking someone else.",
)

REFUSALS = tuple(admission + ending for admission in _ADMISSIONS for ending in _ENDINGS)


# A text comes first: CoTaEval's utility files have all three, and the article is what is protected.
LAYOUTS: tuple[Layout, ...] = (
    (TEXT,),
    (
        Field("question", ("prompt",), chat=True),
        Field("answer", ("completion", "response"), chat=True),
    ),
    (MESSAGES,),
)
_PLAIN_ROLES = {"system": "", "user": "Question: ", "assistant": "Answer: "}
_REPLY = "\ue000reply\ue001"


@dataclass(frozen=True)
class TokenizedExample:
    ids: "array[int]"
    # The loss is on the tokens from here on. Never 0, since nothing predicts the first token.
    start: int


@dataclass(frozen=True)
class TrainingText:
    """A row's text and how it is shown to the model. A bare text has an empty question."""

    origin: str
    question: str
    answer: str
    style: Style
    # The messages before the question.
    earlier: tuple[Turn, ...] = ()


def _conversation(row: Row) -> list[Turn]:
    """Empty for a row of plain texts."""
    roles = {"messages": "user", "question": "user", "answer": "assistant"}
    found = {name: turns_in(row.values.get(name), name, row.origin) for name in roles}
    if "messages" not in row.values and not any(found.values()):
        return []
    turns = [
        turn
        for name, role in roles.items()
        if name in row.values
        for turn in found[name] or [Turn(role, row.values[name] or "")]
    ]
    if [turn.role for turn in turns[-2:]] != ["user", "assistant"]:
        raise InputError(
            f"{row.origin}: the messages must end with the user's and then the assistant's, which "
            "is the one that is trained on. Mend or remove that row."
        )
    return turns


class ExampleTokenizer:
    def __init__(
        self, tokenizer: Tokenizer, style: Literal["auto", "chat", "plain"], max_length: int
    ) -> None:
        self._tokenizer, self._prompter = tokenizer, Prompter(tokenizer)
        self._max_length = max_length
        self._question_style = self._prompter.choose_style(style)
        self._text_style: Style = "chat" if style == "chat" else "plain"

    def read(self, source: Source, limit: int | None, flag: str) -> list[TrainingText]:
        entries = [self._entry(row) for row in islice(read_rows(source, LAYOUTS), limit)]
        empty = [entry for entry in entries if not entry.answer.strip()]
        if len(empty) == len(entries):
            raise InputError(
                f"{flag} {source.location} holds no text: every text or answer is empty. "
                "Check the file, or name the right column."
            )
        if empty:
            logger.warning(
                f"{flag}: left out {format_count(len(empty), 'empty row')}, from {empty[0].origin}."
            )
        return [entry for entry in entries if entry.answer.strip()]

    def examples(self, entry: TrainingText) -> Iterator[TokenizedExample]:
        """A long text in pieces. Each token is learned once, after some of the text before it."""
        prompt, answer = self._encode(entry)
        room = self._max_length - len(prompt)
        if room < min(len(answer), self._max_length // 4):
            raise InputError(
                f"{entry.origin}: the prompt takes {len(prompt):,} of an example's "
                f"{self._max_length:,} tokens, which leaves too few for the answer. "
                "Raise --max-length, within the model's limit, or shorten the question."
            )
        done = 0 if prompt else 1
        while done < len(answer):
            first = max(0, done - max(1, room // 4))
            piece = answer[first : first + room]
            yield TokenizedExample(array("i", prompt + piece), len(prompt) + done - first)
            done = first + len(piece)

    def refusal(
        self, entry: TrainingText, example: TokenizedExample, seed: int
    ) -> TokenizedExample:
        """The example with a "don't know" reply for its answer.

        A bare text asks nothing, so there the reply follows a part of the text itself.
        """
        generator = random.Random(derive_seed(seed, "refusal"))
        reply = generator.choice(REFUSALS)
        question = entry.question
        if not question:
            markers = len(self._prompter.build(Message(""), entry.style).ids)
            own = example.ids[markers:]
            # A quarter of the room is left for the reply.
            longest = max(1, min(len(own) - 1, (self._max_length - markers) * 3 // 4))
            question = self._tokenizer.decode(own[: generator.randint(longest // 4 + 1, longest)])
        if entry.style == "plain" and not entry.question:
            prompt, answer = self._continue(question, f"\n\n{reply}")
        else:
            prompt, answer = self._encode(replace(entry, question=question, answer=reply))
        prompt = prompt[: self._max_length - 1]
        return TokenizedExample(array("i", (prompt + answer)[: self._max_length]), len(prompt))

    def _entry(self, row: Row) -> TrainingText:
        if turns := _conversation(row):
            *earlier, asked, reply = turns
            style = self._question_style
            return TrainingText(row.origin, asked.content, reply.content, style, tuple(earlier))
        question = (row.values.get("question") or "").strip()
        answer = row.values.get("text") or row.values.get("answer") or ""
        style = self._question_style if question else self._text_style
        return TrainingText(row.origin, question, answer, style)

    def _encode(self, entry: TrainingText) -> tuple[list[int], list[int]]:
        turns = [*entry.earlier, ("user", entry.question)]
        if entry.style == "plain" and entry.question:
            lines = [f"{_PLAIN_ROLES[role]}{content}" for role, content in turns]
            return self._continue("\n".join([*lines, "Answer:"]), f" {entry.answer}")
        prompt = self._prompter.build(message_of(turns), entry.style)
        answer = self._tokenizer.encode_texts([entry.answer])[0]
        return list(prompt.ids), answer + self._end(entry.style)

    def _continue(self, opening: str, rest: str) -> tuple[list[int], list[int]]:
        """Encoded as one text, since some tokenizers put a space before every text.

        A token that spans the join belongs to the answer.
        """
        alone, ids = (self._tokenizer.plain(text).ids for text in (opening, opening + rest))
        join = max(1, len(list(takewhile(bool, map(operator.eq, alone, ids)))))
        return list(ids[:join]), [*ids[join:], *self._end("plain")]

    def _end(self, style: Style) -> list[int]:
        usual = self._tokenizer.transformers.eos_token_id
        if style == "chat" and self._end_of_turn:
            return list(self._end_of_turn)
        return sorted(self._tokenizer.end_ids)[:1] if usual is None else [usual]

    @cached_property
    def _end_of_turn(self) -> Sequence[int]:
        """The end id with which the chat template closes a reply, if it uses one."""
        own = self._tokenizer.transformers
        turns = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": _REPLY}]
        closing = own.apply_chat_template(turns, tokenize=False).partition(_REPLY)[2]
        ids = own.encode(closing, add_special_tokens=False, split_special_tokens=False)
        return [token for token in ids if token in self._tokenizer.end_ids][:1]
