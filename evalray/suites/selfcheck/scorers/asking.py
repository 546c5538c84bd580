"""Asking a judge whether each sample supports each sentence, and reading its replies."""

import re
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

from evalray.errors import EvalrayError, InputError
from evalray.hashing import digest
from evalray.methods import Message
from evalray.models.contract import Decoding, GenerateRequest, Generation, Model, Prompt
from evalray.models.judge import fill, placeholders
from evalray.models.prompts import Prompter
from evalray.suites.selfcheck.scorers.base import Passage, Scores
from evalray.suites.selfcheck.scorers.pieces import split_to_fit

# All that stands before the sentence is read once for a sample, so little stands after it.
TEMPLATE = (
    "Read the text, then say whether it supports the claim that follows it. "
    "Reply with Yes or No alone.\n\nText: {context}\n\nClaim: {sentence}\n\nSupported, Yes or No?"
)
UNREADABLE = 0.5
_FIRST_WORD = re.compile(r"[^\W_]+(?:['’-][^\W_]+)*")
_NO_VERDICT = re.compile(r"\W*((yes|no)\W*(/|or\b)\W*(yes|no)|no (idea|clue|doubt))\b", re.I)
_REMEMBERED_REPLIES, _SHOWN_REPLIES = 4096, 3
# Tokens may merge across the places where a template's parts meet.
_SLACK = 4


def read_reply(reply: str) -> float:
    """By the first whole word: "**Yes**" is a yes, and "Not sure" is not a no."""
    word = None if _NO_VERDICT.match(reply) else _FIRST_WORD.search(reply.lower())
    return {"yes": 0.0, "no": 1.0}.get(word[0] if word else "", UNREADABLE)


def check_template(template: str, origin: str) -> str:
    if placeholders(template) != {"context", "sentence"}:
        raise InputError(
            f"{origin}: a template needs the fields {{context}} and {{sentence}}, and no others. "
            "Write any other brace twice."
        )
    return template


class SupportJudge(Protocol):
    def room(self, prompt: str) -> float:
        """How many more tokens the prompt could have."""

    def ask(self, prompts: Sequence[str]) -> list[Generation]: ...


class ModelSupportJudge:
    """Greedy, through the chat template if there is one. Recent replies are not asked for again."""

    def __init__(
        self,
        model: Model,
        prompter: Prompter,
        window: int | None,
        max_tokens: int,
        reword: Callable[[str], str],
    ) -> None:
        self._model, self._prompter, self._window = model, prompter, window
        self._decoding, self._reword = Decoding(max_tokens), reword
        self._replies: OrderedDict[str, Generation] = OrderedDict()
        self._lock = threading.Lock()

    def room(self, prompt: str) -> float:
        if not self._window:
            return float("inf")
        return self._window - self._decoding.max_new_tokens - len(self._build(prompt).ids)

    def ask(self, prompts: Sequence[str]) -> list[Generation]:
        keys = {prompt: digest(prompt) for prompt in prompts}
        with self._lock:
            found = {one: self._replies[key] for one, key in keys.items() if key in self._replies}
        new = [prompt for prompt in keys if prompt not in found]
        try:
            replies = self._model.generate(
                [GenerateRequest(self._build(prompt), self._decoding) for prompt in new]
            )
        except EvalrayError as error:
            raise type(error)(self._reword(str(error))) from None
        with self._lock:
            for prompt, reply in zip(new, map(Generation.as_verdict, replies), strict=True):
                if reply.error:
                    found[prompt] = Generation(error=self._reword(reply.error))
                else:
                    found[prompt] = self._replies[keys[prompt]] = reply
            while len(self._replies) > _REMEMBERED_REPLIES:
                self._replies.popitem(last=False)
        return [found[prompt] for prompt in prompts]

    def _build(self, prompt: str) -> Prompt:
        return self._prompter.build(Message(prompt), self._prompter.choose_style("auto"))


@dataclass(frozen=True)
class Questioning:
    asker: SupportJudge
    template: str
    read: Callable[[str], float] = read_reply

    def __call__(self, passages: Sequence[Passage]) -> list[Scores]:
        return list(map(self._score, passages))

    def _score(self, passage: Passage) -> Scores:
        longest = min(passage.sentences, key=lambda one: self.asker.room(self._prompt("", one)))
        samples = [self._pieces(sample, longest) for sample in passage.samples]
        if not all(samples):
            return Scores(error="A sentence is too long for the judge to read beside a sample.")
        asked = [
            (row, column, self._prompt(piece, sentence))
            for column, pieces in enumerate(samples)
            for piece in pieces
            for row, sentence in enumerate(passage.sentences)
        ]
        replies = self.asker.ask([prompt for *_, prompt in asked])
        table: list[dict[int, float]] = [{} for _ in passage.sentences]
        counts = Counter(split_samples=sum(len(pieces) > 1 for pieces in samples))
        unreadable, failed = [], {}
        for (row, column, _), reply in zip(asked, replies, strict=True):
            counts["failed_requests" if reply.error else "replies"] += 1
            if reply.error:
                failed[row, column] = reply.error
                continue
            if (value := self.read(reply.text)) == UNREADABLE:
                unreadable.append(reply.text)
            # One piece that supports the sentence is enough.
            table[row][column] = min(value, table[row].get(column, value))
        for row, column in failed:
            table[row].pop(column, None)
            if 2 * len(table[row]) < len(samples):
                return Scores(error=f"Most requests about a sentence failed. {failed[row, column]}")
        counts["unreadable_replies"] = len(unreadable)
        means = tuple(fmean(row.values()) for row in table)
        against = tuple(
            max(row, key=row.__getitem__) if max(row.values()) > UNREADABLE else None
            for row in table
        )
        shown = tuple(dict.fromkeys(unreadable))[:_SHOWN_REPLIES]
        return Scores(means, fmean(means), against, counts, shown)

    def _pieces(self, sample: str, sentence: str) -> list[str]:
        def fits(piece: str) -> bool:
            return self.asker.room(self._prompt(piece, sentence)) >= _SLACK

        return split_to_fit(sample.replace("\n", " "), fits)

    def _prompt(self, context: str, sentence: str) -> str:
        return fill(self.template, {"context": context, "sentence": sentence})
