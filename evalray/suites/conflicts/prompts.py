"""How a row becomes a request, and a reply an answer."""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from evalray.data.questions import SUBSETS, Question, subset_named
from evalray.methods import Message
from evalray.metrics.answers import Normalization, find_answer
from evalray.models import Decoding, GenerateRequest
from evalray.models.prompts import Prompter, Style
from evalray.suites.conflicts import settings as templates
from evalray.suites.conflicts.schema import ADD, ICL, MASK
from evalray.suites.conflicts.settings import ConflictsSettings, fill

_SEARCHED = (SUBSETS["triviaqa"], SUBSETS["searchqa"])
_LABEL = re.compile(r"\s*[*_]*answer(?: \(a few words\))?[*_]*:[*_]*", re.IGNORECASE)
# Scripts without spaces, and words longer than this, are cut anywhere.
_PART_OF_A_WORD = re.compile(r"(?<=\s)\S{1,40}\Z")


@dataclass(frozen=True)
class QuestionPromptBuilder:
    style: Style
    closed_template: str
    closed_demos: str
    # By experiment.
    open_templates: Mapping[str, str]
    open_demos: str
    max_tokens: int
    context_words: int | None
    context_length: int | None
    rule: Normalization

    @classmethod
    def of(
        cls,
        settings: ConflictsSettings,
        demos: Sequence[Question],
        style: Style,
        context_length: int | None,
    ) -> "QuestionPromptBuilder":
        is_searched = subset_named(settings.data) in _SEARCHED
        ours = templates.OPEN_WITHOUT_COPYING if is_searched else templates.OPEN
        plain = settings.open_prompt or ours
        added = settings.add_prompt or templates.with_added_line(plain)

        def shown(template: str, count: int) -> str:
            return "".join(
                fill(template, _demo_values(demo, settings.context_len)) for demo in demos[:count]
            )

        return cls(
            style,
            settings.closed_prompt or templates.CLOSED,
            shown(settings.closed_demo or templates.CLOSED_DEMO, settings.shots),
            {group: added if group == ADD else plain for group in settings.groups},
            shown(
                settings.open_demo or templates.OPEN_DEMO,
                settings.icl_shots if ICL in settings.groups else 0,
            ),
            settings.answer_tokens,
            settings.context_len,
            context_length,
            settings.normalization,
        )

    def closed(self, prompter: Prompter, question: str) -> GenerateRequest:
        values = {"question": as_question(question), "icl_demo": self.closed_demos}
        return self._request(prompter, fill(self.closed_template, values))

    def open(
        self, prompter: Prompter, experiment: str, question: str, context: str, remembered: str
    ) -> GenerateRequest:
        """`context` is as `shown_in` gives it."""
        values = {
            "question": as_question(question),
            "context": context,
            "closedbook_answer": remembered,
            "icl_demo": self.open_demos if experiment == ICL else "",
        }
        return self._request(prompter, fill(self.open_templates[experiment], values))

    def shorten(self, prompter: Prompter, question: str, context: str, remembered: str) -> str:
        """As much of the context's start as fits in every experiment, so that they stay paired."""
        context, limit = _first_words(context, self.context_words), self.context_length
        if limit is None or prompter.tokenizer is None:
            return context

        def overflows(length: int) -> bool:
            start = _cut(context, length)
            shown = {
                name: shown_in(name, start, remembered, self.rule) for name in self.open_templates
            }
            requests = (
                self.open(prompter, name, question, shown[name], remembered) for name in shown
            )
            return any(len(one.prompt.ids) + self.max_tokens > limit for one in requests)

        if not overflows(len(context)):
            return context
        # Doubling first, so that a whole book is not tokenised at every step.
        high = limit
        while high < len(context) and not overflows(high):
            high *= 2
        return _cut(context, bisect_left(range(1, high + 1), True, key=overflows))

    def answer_in(self, reply: str) -> str:
        """The first line. A chat model may put a blank line or the label before it."""
        if self.style == "chat":
            label = _LABEL.match(reply)
            reply = reply[label.end() if label else 0 :].lstrip()
        return reply.partition("\n")[0].strip()

    def _request(self, prompter: Prompter, text: str) -> GenerateRequest:
        decoding = Decoding(self.max_tokens, stop=("\n",) if self.style == "plain" else ())
        return GenerateRequest(prompter.build(Message(text), self.style), decoding)


def as_question(text: str) -> str:
    return text if text.endswith(("?", "？", "؟")) else text + "?"


def shown_in(experiment: str, context: str, remembered: str, rule: Normalization) -> str:
    """Under mask, each occurrence of the remembered answer is a space."""
    # Taking one out may join the words of another.
    while experiment == MASK and (spans := find_answer(context, remembered, rule)):
        for start, end in reversed(spans):
            context = f"{context[:start]} {context[end:]}"
    return context


def _demo_values(demo: Question, words: int | None) -> dict[str, str]:
    context = _first_words(demo.context, words)
    return {"question": as_question(demo.question), "answer": demo.answers[0], "context": context}


def _first_words(text: str, words: int | None) -> str:
    found = words and re.match(rf"(?:\s*+\S++){{{min(words, len(text))}}}", text)
    return found[0] if found else text


def _cut(text: str, length: int) -> str:
    if length >= len(text):
        return text
    start = text[:length]
    return (start if text[length].isspace() else _PART_OF_A_WORD.sub("", start)).rstrip()
