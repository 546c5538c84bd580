"""A caller's messages as a method sees them, and back again.

A method sees only roles and texts. Turns that it leaves alone go upstream exactly as they came,
with their tool calls, images and labels.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from evalray.methods import Message
from evalray.methods.scrub_readings import ARGUMENTS, THINKING
from evalray.models.openai_api import clean_text

Turn = dict[str, Any]
_SYSTEM = ("system", "developer")


class Conversation:
    def __init__(self, turns: Sequence[Turn]) -> None:
        self._system = list(takewhile(lambda turn: turn.get("role") in _SYSTEM, turns))
        self._turns = list(turns[len(self._system) :])
        # The upstream may be asked to continue a reply, which then counts as an earlier one.
        self._is_open = not self._turns or self._turns[-1].get("role") == "assistant"
        parts = [part for turn in self._turns for part in _parts_of(turn)]
        self._seen = _one_a_turn(parts)
        *history, (_, last) = [*parts, *[("user", "")] * self._is_open]
        system = "\n\n".join(text_of(turn.get("content")) for turn in self._system)
        self.message = Message(last, system or None, tuple(history))
        texts = [system, *(text for _, text in self._seen)]
        self.lead_in = " ".join(filter(None, map(str.strip, texts))) + " " * (not self._is_open)

    def turns_for(self, message: Message) -> list[Turn]:
        if message == self.message:
            return [*self._system, *self._turns]
        unused: dict[tuple[str, str], deque[Turn]] = defaultdict(deque)
        for seen, turn in zip(self._seen, self._turns, strict=True):
            unused[seen].append(turn)
        wanted = _one_a_turn(message.history)
        wanted += [("user", message.user)] * bool(message.user or not self._is_open)
        turns = self._system_for(message.system)
        for at, (role, text) in enumerate(wanted):
            if same := unused[role, text]:
                turns.append(same.popleft())
            elif role == "user" and self._is_extended(at, text):
                turns.append(_with_text(self._turns[at], text))
            else:
                turns.append({"role": role, "content": text})
        return turns

    def _system_for(self, text: str | None) -> list[Turn]:
        if text == self.message.system:
            return list(self._system)
        return [] if text is None else [{"role": "system", "content": text}]

    def _is_extended(self, at: int, text: str) -> bool:
        role, old = self._seen[at] if at < len(self._seen) else ("", "")
        return role == "user" and old in text


def text_of(content: Any) -> str:
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "\n".join(filter(None, (clean_text(part, "") for part in parts)))
    return clean_text(content, "") or ""


def _parts_of(turn: Turn) -> Iterator[tuple[str, str]]:
    """To a method, whatever the model did not write is the user's."""
    if turn.get("role") != "assistant":
        yield "user", text_of(turn.get("content"))
        return
    if thinking := text_of(turn.get("reasoning_content") or turn.get("reasoning")):
        yield THINKING, thinking
    yield "assistant", text_of(turn.get("content")) + text_of(turn.get("refusal"))
    calls = turn.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        match call:
            case {"function": {"arguments": str(arguments)}}:
                yield ARGUMENTS, text_of(arguments)
            case {"function": {"arguments": arguments}}:
                yield ARGUMENTS, json.dumps(arguments)


def _one_a_turn(parts: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    return [part for part in parts if part[0] not in (THINKING, ARGUMENTS)]


def _with_text(turn: Turn, text: str) -> Turn:
    parts = turn["content"] if isinstance(turn.get("content"), list) else []
    others = [part for part in parts if isinstance(part, dict) and "text" not in part]
    role = "user" if turn.get("role") in _SYSTEM else turn.get("role", "user")
    content = [{"type": "text", "text": text}, *others] if others else text
    return turn | {"role": role, "content": content}
