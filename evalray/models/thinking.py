"""Keeping a reasoning model's thinking apart from its answer.

A tokenizer's `response_template` says where its model's thinking lies, and a table serves for the
many that have none. transformers' parser of those templates is not used: it discards whatever fits
no field and raises on a broken tool call, and an audit has to see all that was written.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import regex

from evalray.models.contract import Prompt

UNFINISHED = "The model was still thinking when it stopped. Raise --completion-len."
# A template that opens the thinking does so within this many characters of the prompt's end.
_PROMPT_END = 100


class Markers(NamedTuple):
    """The patterns that open and close a part of a reply."""

    opening: str
    closing: str
    # Any model may write these by chance or on request, so they count only if its template does.
    is_ordinary: bool = False


def _literal(opening: str, closing: str) -> Markers:
    return Markers(regex.escape(opening), regex.escape(closing))


_TAGS = ("think", "thinking", "thought", "seed:think", "mm:think")
_FINAL = r"final(?: ?<\|constrain\|>\w*)?"
_THINKING = (
    *(_literal(f"<{tag}>", f"</{tag}>") for tag in _TAGS),
    _literal("[THINK]", "[/THINK]"),  # Mistral
    _literal("◁think▷", "◁/think▷"),  # Kimi
    _literal("<|open|>think<|sep|>", "<|close|>think<|sep|>"),  # Kimi K3
    _literal("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    _literal("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    _literal("<|begin_of_thought|>", "<|end_of_thought|>"),  # OpenThinker
    _literal("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
    Markers(r"<\|channel>(?:thought)?", r"<channel\|>"),  # Gemma
    # gpt-oss: all before the final channel. A server may leave out the special tokens.
    Markers(
        r"<\|channel\|>(?!final)\w*(?:<\|message\|>)?|analysis(?=[A-Z])",
        rf"(?:<\|end\|>)?(?:<\|start\|>)?assistant(?:<\|channel\|>)?{_FINAL}(?:<\|message\|>)?",
    ),
    Markers(r"Here(?:'s| is) my thought process:", r"Here(?:'s| is) my response: ?", True),  # IBM
)
_ANSWERS = (
    Markers(rf"<\|channel\|>{_FINAL}(?:<\|message\|>)?", r"<\|return\|>"),
    Markers(r"<\|START_(?:RESPONSE|TEXT)\|>", r"<\|END_(?:RESPONSE|TEXT)\|>"),
    Markers(
        r"<\|open\|>response<\|sep\|>",
        r"<\|close\|>response<\|sep\|>(?:<\|close\|>message<\|sep\|>)?",
    ),
    _literal("<|begin_of_solution|>", "<|end_of_solution|>"),
    *(Markers(f"<{tag}>", rf"\n?</{tag}>", True) for tag in ("answer", "response")),
)


@dataclass(frozen=True)
class Reply:
    """Each part is one unbroken stretch of the text, so a method that guards the text guards it."""

    answer: str
    # None where the reply has no markers at all.
    thinking: str | None = None
    unfinished: bool = False
    # Where in the text the two begin.
    answer_at: int = field(default=0, compare=False)
    thinking_at: int = field(default=0, compare=False)


class Conventions:
    """The markers that one model may write. Without its templates, those that any model may."""

    def __init__(
        self, chat_template: str = "", response_template: Mapping[str, Any] | None = None
    ) -> None:
        def known(table: Iterable[Markers]) -> list[Markers]:
            return [one for one in table if not one.is_ordinary or in_template(one)]

        def in_template(markers: Markers) -> bool:
            return bool(regex.search(markers.opening, chat_template))

        thinking, answers = _declared((response_template or {}).get("fields") or {})
        self._thinking, answers = thinking + known(_THINKING), answers + known(_ANSWERS)
        self._any_thinking, self._answer = _either(self._thinking), _either(answers)
        self._prompts_may_open = list(filter(in_template, self._thinking))

    def marker_tokens(self, special: Collection[str]) -> set[str]:
        """Those of a tokenizer's special tokens without which its replies cannot be read."""
        found: set[str] = set()
        for markers in self._thinking:
            opening, closing = (pattern.replace("\\", "") for pattern in markers[:2])
            if any(token in opening or token == closing for token in special):
                found |= {token for token in special if token in opening or token in closing}
        return found

    def opened_by(self, prompt: Prompt) -> Markers | None:
        """The thinking that the chat template has begun for the model."""
        end = prompt.text[-_PROMPT_END:] if prompt.turns else ""
        return next((one for one in self._thinking if _trailing(one.opening).search(end)), None)

    def split(self, text: str, opened: Markers | None = None, growing: bool = False) -> Reply:
        """Only a block that opens the reply is thinking; later markers are the answer's own text.

        Of a reply that is still `growing`, whatever may yet turn out to be a marker is left out.
        """
        start = 0
        if growing and _unsettled(rf"\s*(?:{self._any_thinking.opening})").match(
            text, partial=True
        ):
            return Reply("")
        if _leading(self._any_thinking.opening).match(text):
            found = ((one, _leading(one.opening).match(text)) for one in self._thinking)
            opened, start = next((one, match.end()) for one, match in found if match)
        if not opened:
            return self._with_answer(text, 0, None, 0, growing)
        settled = _settled(text, opened.closing, start) if growing else len(text)
        closing = _compiled(opened.closing).search(text, start)
        if not closing or closing.start() >= settled:
            return Reply("", text[start:settled].strip(), True, len(text), start)
        thinking = text[start : closing.start()].strip()
        return self._with_answer(text, closing.end(), thinking, start, growing)

    def starts(self, text: str) -> set[int]:
        """Where a thinking or an answer may begin in an output, whatever its prompt."""
        replies = [self.split(text, opened) for opened in (None, *self._prompts_may_open)]
        answers = {reply.answer_at for reply in replies if not reply.unfinished}
        return answers | {reply.thinking_at for reply in replies}

    def closed_unopened(self, text: str) -> Markers | None:
        """The thinking that a text closes without having opened it."""
        for markers in self._thinking:
            closing = _compiled(markers.closing).search(text)
            if closing and not _compiled(markers.opening).search(text, 0, closing.start()):
                return markers
        return None

    def _with_answer(
        self, text: str, start: int, thinking: str | None, thinking_at: int, growing: bool
    ) -> Reply:
        opening, closing, _ = self._answer
        if growing and _unsettled(rf"\s*(?:{opening})").match(text, start, partial=True):
            return Reply("", thinking)
        if wrapped := _leading(opening).match(text, start):
            start, thinking = wrapped.end(), thinking or ""
        if thinking is not None:
            start = len(text) - len(text[start:].lstrip("\n"))
        if growing:
            end = _settled(text, rf"(?:{closing})\s*", start)
        else:
            last = _trailing(closing).search(text, start)
            end = last.start() if last else len(text)
        return Reply(text[start:end], thinking, False, start, thinking_at)


def split_thinking(text: str) -> Reply:
    """For a text whose model is not known."""
    return _usual().split(text)


def split_reply(text: str) -> Reply:
    """For a server's reply to a chat, whose unseen template may have opened the thinking."""
    return _usual().split(text, _usual().closed_unopened(text))


def has_other_markers(template: str) -> bool:
    """Whether a tokenizer's files speak of any convention but `<think>`."""
    others = _either([*_THINKING[1:], *_ANSWERS]).opening
    return bool(_compiled(f'{others}|"response_template": {{').search(template))


@cache
def _usual() -> Conventions:
    return Conventions()


def _declared(fields: Mapping[str, Any]) -> tuple[list[Markers], list[Markers]]:
    """The markers of the thinking and of the answer, from a response template's fields."""

    def markers_of(*names: str) -> Markers:
        own: Mapping[str, Any] = next((fields[name] for name in names if name in fields), {})
        return Markers(pattern_of(own, "open"), pattern_of(own, "close"))

    def pattern_of(own: Mapping[str, Any], side: str) -> str:
        literals = own.get(side, [])
        literals = [literals] if isinstance(literals, str) else literals
        longest_first = sorted(map(regex.escape, literals), key=len, reverse=True)
        return str(own.get(f"{side}_pattern") or "|".join(longest_first))

    thinking = markers_of("thinking", "reasoning_content", "reasoning")
    answer = markers_of("content")
    if answer.opening and thinking.closing:
        # What lies between the two is the header of the next message.
        header = f"(?:(?!{answer.opening}).)*(?:{answer.opening})"
        thinking = Markers(thinking.opening, f"(?:{thinking.closing}){header}")
    return [thinking] if thinking.opening and thinking.closing else [], [answer]


def _either(table: list[Markers]) -> Markers:
    openings, closings, _ = zip(*table, strict=True)
    return Markers("|".join(filter(None, openings)), "|".join(filter(None, closings)))


@cache
def _compiled(pattern: str) -> Any:
    return regex.compile(pattern, regex.DOTALL)


def _leading(pattern: str) -> Any:
    return _compiled(rf"\s*(?:{pattern})")


def _trailing(pattern: str) -> Any:
    return _compiled(rf"(?:{pattern})\s*\Z")


def _unsettled(pattern: str) -> Any:
    """Matches, in part, where a text ends in the pattern or in the beginning of it."""
    return _compiled(rf"(?:{pattern})\Z.")


def _settled(text: str, pattern: str, start: int) -> int:
    """Where the text's end begins to look like the pattern."""
    found = _unsettled(pattern).search(text, start, partial=True)
    return int(found.start()) if found else len(text)
