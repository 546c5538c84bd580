"""Reading an upstream's replies. Only the fields named here are ever looked at, or passed on."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from evalray.models.contract import FinishReason
from evalray.models.openai_api import (
    NORMAL_ENDS,
    REAL_KEY_LENGTH,
    clean_text,
    count_at,
    ends_filtered,
    is_filtered,
)
from evalray.models.thinking import Conventions
from evalray.serve.replies import Piece, ToolCall

# Far beyond what any model writes. It bounds the memory that one broken reply can take.
MOST_BYTES = 2**23
_MOST_CALLS = 1024
_ENDS: dict[str, FinishReason] = {
    **dict.fromkeys((*NORMAL_ENDS, "tool_calls", "tool_use"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
}
_CONVENTIONS = Conventions()
_LINE_END = re.compile(rb"\r\n|\n|\r(?!\Z)")


class BadReply(Exception):
    """The message completes "The upstream's reply ...", and quotes nothing."""


class Transcript:
    """Gathers one choice from a whole reply, or from the chunks of a stream."""

    def __init__(self, is_chat: bool, key: str) -> None:
        self._is_chat, self._key = is_chat, key if len(key) >= REAL_KEY_LENGTH else ""
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._calls: dict[int, dict[str, str]] = defaultdict(lambda: defaultdict(str))
        self._has_refused = False
        # Whether the text is known not to open with thinking.
        self._is_plain = not is_chat
        self.size = 0
        self.end: FinishReason | None = None
        self.tokens = (0, 0)

    def add(self, content: bytes, is_chunk: bool) -> None:
        try:
            reply = json.loads(content.decode(errors="replace"))
        except (ValueError, RecursionError):
            raise BadReply("is cut off or is not JSON") from None
        if not isinstance(reply, dict):
            raise BadReply("is not in OpenAI's form")
        if error := reply.get("error"):
            if not is_filtered(error):
                raise BadReply("reports an error")
            self.end = "content_filter"
            return
        if usage := reply.get("usage"):
            self.tokens = _tokens(usage, "prompt_tokens"), _tokens(usage, "completion_tokens")
        match reply.get("choices"):
            case [dict(choice), *_]:
                # Further choices were not asked for, and must not mingle with the first.
                if not choice.get("index"):
                    self._add_choice(choice, is_chunk)
                elif not is_chunk:
                    raise BadReply("lacks its first choice")
            case [] | None if is_chunk:
                pass
            case _:
                raise BadReply("has no choices")

    def so_far(self) -> Piece:
        return self._split(self._settled(self._text), self._settled(self._thinking), growing=True)

    def whole(self) -> Piece:
        calls = tuple(map(self._tool_call, self._calls.values()))
        piece = self._split(self._joined(self._text), self._joined(self._thinking), growing=False)
        return replace(piece, tool_calls=calls)

    def _split(self, text: str, thinking: str, growing: bool) -> Piece:
        """Thinking left in the text would keep the answer from being joined to earlier ones."""
        if not (thinking or self._is_plain):
            reply = _CONVENTIONS.split(text, growing=growing)
            if reply.thinking is not None or (growing and not reply.answer):
                return Piece(reply.answer, reply.thinking or "")
            self._is_plain = True
        return Piece(text, thinking)

    def _add_choice(self, choice: dict[str, Any], is_chunk: bool) -> None:
        part = choice.get("delta" if is_chunk else "message") if self._is_chat else choice
        if isinstance(part, dict):
            self._add_part(part, is_chunk)
        end = choice.get("finish_reason")
        if ends_filtered(choice):
            self.end = "content_filter"
        elif not is_chunk and not (isinstance(part, dict) and (self._is_chat or "text" in part)):
            raise BadReply("has no content")
        elif end or not is_chunk:
            if (known := _ENDS.get(str(end or "stop").lower())) is None:
                raise BadReply("was broken off")
            self.end = "content_filter" if self._has_refused else known

    def _add_part(self, part: dict[str, Any], is_chunk: bool) -> None:
        thinking = part.get("reasoning_content") or part.get("reasoning")
        if thinking and isinstance(thinking, str):
            self._thinking.append(self._read(thinking))
        if text := self._read(part.get("content" if self._is_chat else "text")):
            self._text.append(text)
        if refusal := self._read(part.get("refusal")):
            self._text.append(refusal)
            self._has_refused = True
        calls = part.get("tool_calls") or []
        if not isinstance(calls, list):
            raise BadReply("has a malformed tool call")
        for call in calls:
            self._add_call(call, is_chunk)

    def _add_call(self, call: Any, is_chunk: bool) -> None:
        if not isinstance(call, dict) or call.get("type") not in (None, "", "function"):
            raise BadReply("has a tool call that is not a function's")
        function, index = call.get("function") or {}, call.get("index")
        if not isinstance(function, dict) or len(self._calls) >= _MOST_CALLS:
            raise BadReply("has a malformed tool call")
        if not is_chunk or not isinstance(index, int):
            # Gemini's chunks have no index. There, a name begins the next call.
            is_new = not is_chunk or function.get("name") or not self._calls
            index = max(self._calls, default=-1) + bool(is_new)
        own, arguments = self._calls[index], function.get("arguments")
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, ensure_ascii=False)
        own["id"] = own["id"] or self._read(call.get("id"))
        # Some servers repeat the name in each chunk, and others send it in pieces.
        if (name := self._read(function.get("name"))) != own["name"]:
            own["name"] += name
        own["arguments"] += self._read(arguments)

    def _tool_call(self, call: dict[str, str]) -> ToolCall:
        given, name, arguments = (self._joined([call[key]]) for key in ("id", "name", "arguments"))
        if not name:
            raise BadReply("has a tool call without a name")
        return ToolCall(given, name, arguments)

    def _read(self, value: Any) -> str:
        if value is None:
            return ""
        if not isinstance(value, (str, list)):
            raise BadReply("has something else in place of a text")
        text = clean_text(value, "") or ""
        self.size += len(text)
        if self.size > MOST_BYTES:
            raise BadReply("is too long")
        return text

    def _joined(self, parts: list[str]) -> str:
        parts[:] = ["".join(parts)]
        return parts[0].replace(self._key, "[key]") if self._key else parts[0]

    def _settled(self, parts: list[str]) -> str:
        """Without an end that may yet become the upstream's key."""
        text, key = self._joined(parts), self._key
        starts = range(max(0, len(text) - len(key) + 1), len(text))
        return text[: next((at for at in starts if key.startswith(text[at:])), None)]


def _tokens(usage: Any, name: str) -> int:
    # A number of any length could spell a text.
    count = count_at(usage, name)
    return int(count) if 0 <= count < 2**31 else 0


class EventReader:
    """Cuts the bytes of a stream of server-sent events into the data of each."""

    def __init__(self) -> None:
        self._rest, self._data = b"", bytearray()

    def feed(self, received: bytes) -> list[bytes]:
        """An empty `received` is the stream's end."""
        *lines, self._rest = _LINE_END.split(self._rest + (received or b"\n\n"))
        events = []
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data += value + b"\n"
            elif field == b"error" or (field, value.strip()) == (b"event", b"error"):
                events.append(b'{"error": true}')
            elif not line and self._data.strip():
                events.append(bytes(self._data).strip())
                self._data.clear()
        if len(self._rest) + len(self._data) > MOST_BYTES:
            raise BadReply("is too long")
        return events
