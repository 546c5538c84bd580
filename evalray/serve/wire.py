"""Chat completions and text completions on the wire, whole and streamed."""

import asyncio
import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from evalray.errors import describe
from evalray.serve.errors import ApiError
from evalray.serve.replies import Piece, Reply

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Envelope:
    """The parts that every message about one request shares. Each reply is a choice."""

    replies: Sequence[Reply]
    is_chat: bool
    # The blocklist's version, since a seed gives the same reply only while that stays the same.
    fingerprint: str
    serial: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    async def whole(self) -> dict[str, Any]:
        choices = {}
        async with aclosing(_merged([_at_once(reply) for reply in self.replies])) as pieces:
            async for index, piece in pieces:
                if piece is not None:
                    choices[index] = self._choice(index, piece, "message", role="assistant")
        ended = [choices[index] | _ending(reply) for index, reply in enumerate(self.replies)]
        return self._message("chat.completion", ended) | {"usage": self._usage}

    async def events(self, with_usage: bool) -> AsyncIterator[str]:
        """Waits for the first piece, so that an early failure still gets its own status."""
        chunks = self._chunks()
        return self._events(await anext(chunks), chunks, with_usage)

    async def _events(
        self, first: dict[str, Any], chunks: AsyncGenerator[dict[str, Any], None], with_usage: bool
    ) -> AsyncIterator[str]:
        async with aclosing(chunks):
            yield event(first)
            try:
                async for chunk in chunks:
                    yield event(chunk)
            except Exception as error:
                yield event(for_the_caller(error).body())
                return
        usage = event(first | {"choices": [], "usage": self._usage}) if with_usage else ""
        yield f"{usage}data: [DONE]\n\n"

    async def _chunks(self) -> AsyncGenerator[dict[str, Any], None]:
        begun = set()
        async with aclosing(_merged([reply.pieces() for reply in self.replies])) as pieces:
            async for index, piece in pieces:
                role = {} if index in begun else {"role": "assistant"}
                begun.add(index)
                choice = self._choice(index, piece or Piece(), "delta", **role)
                if piece is None:
                    choice |= _ending(self.replies[index])
                yield self._message("chat.completion.chunk", [choice])

    def _choice(self, index: int, piece: Piece, holder: str, **role: str) -> dict[str, Any]:
        said: dict[str, Any] = {"reasoning_content": piece.thinking} if piece.thinking else {}
        if not self.is_chat:
            said["text"] = piece.text
        elif calls := [call.wire() for call in piece.tool_calls]:
            if holder == "delta":
                calls = [{"index": number, **call} for number, call in enumerate(calls)]
            said = {holder: {**role, "content": piece.text or None, **said, "tool_calls": calls}}
        else:
            said = {holder: {**role, "content": piece.text, **said}}
        return {"index": index, **said, "logprobs": None, "finish_reason": None}

    def _message(self, chat_object: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{self.serial}",
            "object": chat_object if self.is_chat else "text_completion",
            "created": self.created,
            "model": self.replies[0].name,
            "system_fingerprint": self.fingerprint,
            "choices": choices,
        }

    @property
    def _usage(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for reply in self.replies:
            total.update(reply.usage)
        return dict(total)


def event(message: dict[str, Any]) -> str:
    return f"data: {json.dumps(message)}\n\n"


def for_the_caller(error: Exception) -> ApiError:
    """What a stream that has begun says of a failure."""
    if isinstance(error, ApiError):
        return error
    logger.error("A stream failed: %s", describe(error))
    return ApiError.server_error()


def _ending(reply: Reply) -> dict[str, Any]:
    return {"finish_reason": reply.finish_reason, "guard": reply.guard}


async def _at_once(reply: Reply) -> AsyncIterator[Piece]:
    yield await reply.finished()


async def _merged(
    streams: Sequence[AsyncIterator[Piece]],
) -> AsyncGenerator[tuple[int, Piece | None], None]:
    """Pieces as they come, each with its stream's number, and None at each stream's end.

    All are read at once, since a reply's next round begins only while it is being read.
    """
    if len(streams) == 1:
        async for only in streams[0]:
            yield 0, only
        yield 0, None
        return

    def next_of(index: int) -> asyncio.Future[Piece | None]:
        return asyncio.ensure_future(anext(streams[index], None))

    awaited = {next_of(index): index for index in range(len(streams))}
    try:
        while awaited:
            done, _ = await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
            for task in sorted(done, key=awaited.__getitem__):
                index, piece = awaited.pop(task), task.result()
                if piece is not None:
                    awaited[next_of(index)] = index
                yield index, piece
    finally:
        for task in awaited:
            # Reading a second failure keeps asyncio from logging it.
            if not task.cancel() and not task.cancelled():
                task.exception()
