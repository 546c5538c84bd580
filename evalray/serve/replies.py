"""A reply in the making, and OpenAI's two ways of sending one."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from evalray.errors import describe
from evalray.models import Generation
from evalray.models.engine import CANCELLED, EngineModel
from evalray.models.exchange import Exchange
from evalray.models.job import Job, Piece, StreamDecoder
from evalray.serve.errors import ApiError
from evalray.serve.prometheus import ReplicaMetrics

logger = logging.getLogger(__name__)

# Tokens that come faster share an event: through Ray's proxy, each event costs about a millisecond.
_PAUSE_SECONDS = 0.05


class PendingReply:
    """Written on the engine's thread, reviewed on `reviewer`, and read on the event loop."""

    def __init__(
        self,
        name: str,
        exchange: Exchange,
        model: EngineModel,
        monitor: ReplicaMetrics,
        reviewer: Executor,
        loop: asyncio.AbstractEventLoop,
        arrived: float,
    ) -> None:
        self.name, self._model, self._monitor, self._loop = name, model, monitor, loop
        self._exchange, self._reviewer, self._arrived = exchange, reviewer, arrived
        self._is_held = exchange.applied.method.needs_whole_reply
        self._has_begun = self._is_streamed = self._is_closed = False
        self._changed = asyncio.Event()
        # One for each round.
        self._jobs = [Job(exchange.request, model.tokenizer, self._on_token)]
        self._reviewed: Generation | None = None

    def start(self) -> None:
        self._monitor.open_replies.inc()
        self._start_round()

    def close(self) -> None:
        """Stops the generation, if it still runs."""
        monitor, end, self._is_closed = self._monitor, self.finish_reason, True
        self._model.cancel(self._jobs[-1])
        monitor.open_replies.dec()
        monitor.replies.labels(self.name, end).inc()
        for job in self._jobs:
            monitor.tokens.labels(self.name, "prompt").inc(len(job.row.prompt_ids))
            monitor.tokens.labels(self.name, "completion").inc(len(job.row.generated))
        if end not in ("error", "cancelled"):
            monitor.duration.labels(self.name).observe(time.monotonic() - self._arrived)

    async def finished(self) -> Generation:
        while (result := self._result) is None:
            if not self._jobs[-1].done:
                await self._changed.wait()
                self._changed.clear()
            elif self._is_closed:
                raise ApiError.server_error()
            else:
                job = await self._loop.run_in_executor(self._reviewer, self._review)
                if job and not self._is_closed:
                    self._jobs.append(job)
                    self._start_round()
        if result.finish_reason == "error":
            # Not for the caller: a method's error may quote the protected text.
            if result.error != CANCELLED:
                logger.error("A reply under --method %s failed: %s", self.name, result.error)
            raise ApiError.server_error()
        return result

    async def pieces(self) -> AsyncIterator[Piece]:
        if self._is_held:
            result = await self.finished()
            yield Piece(result.text, result.thinking or "")
            return
        self._is_streamed, job = True, self._jobs[0]
        reader = StreamDecoder(job, self._model.tokenizer)
        while not job.done:
            self._changed.clear()
            if piece := reader.read():
                yield piece
                await asyncio.sleep(_PAUSE_SECONDS)
            elif not job.done:
                await self._changed.wait()
        await self.finished()
        if piece := reader.read():
            yield piece

    @property
    def usage(self) -> dict[str, int]:
        """Without a second stream or withheld replies, whose lengths tell of the protected text."""
        prompt = len(self._jobs[0].row.prompt_ids)
        completion = len(self._result.token_ids) if self._result else 0
        total = prompt + completion
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}

    @property
    def finish_reason(self) -> str:
        reason = self._result.finish_reason if self._result else "cancelled"
        return "length" if reason == "unfinished_thinking" else reason

    @property
    def _result(self) -> Generation | None:
        """What the caller may see, once there is such a thing."""
        if self._is_held:
            return self._reviewed
        return _result_of(self._jobs[0]) if self._jobs[0].done else None

    def _start_round(self) -> None:
        self._jobs[-1].result.add_done_callback(lambda _: self._wake())
        self._model.start(self._jobs[-1])

    def _review(self) -> Job | None:
        """Returns the next round's job, if the method asks again."""
        outcome = self._exchange.review(_result_of(self._jobs[-1]))
        if isinstance(outcome, Generation):
            self._reviewed = outcome
            return None
        self._exchange = outcome
        return Job(outcome.request, self._model.tokenizer)

    def _on_token(self, _: float) -> None:
        if self._jobs[0].row.generated and not self._has_begun:
            self._has_begun = True
            self._monitor.first_token.labels(self.name).observe(time.monotonic() - self._arrived)
        if self._is_streamed and not self._changed.is_set():
            self._wake()

    def _wake(self) -> None:
        # The loop is closed when the server stops, and an error here would break the engine.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._changed.set)


def _result_of(job: Job) -> Generation:
    broken = job.result.exception()
    return Generation(error=describe(broken)) if broken else job.result.result()


@dataclass(frozen=True)
class Envelope:
    """The parts that every message about one reply shares."""

    reply: PendingReply
    is_chat: bool
    # The blocklist's version, since a seed gives the same reply only while that stays the same.
    fingerprint: str
    serial: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    async def whole(self) -> dict[str, Any]:
        result = await self.reply.finished()
        content = self._content(Piece(result.text, result.thinking or ""))
        choice = {"message": {"role": "assistant", **content}} if self.is_chat else content
        message = self._message("chat.completion", choice, self.reply.finish_reason)
        return message | {"usage": self.reply.usage}

    async def events(self, with_usage: bool) -> AsyncIterator[str]:
        """Waits for the first piece, so that an early failure still gets its own status."""
        pieces = self.reply.pieces()
        return self._events(await anext(pieces, Piece()), pieces, with_usage)

    async def _events(
        self, first: Piece, pieces: AsyncIterator[Piece], with_usage: bool
    ) -> AsyncIterator[str]:
        yield _event(self._chunk(first, role="assistant"))
        try:
            async for piece in pieces:
                yield _event(self._chunk(piece))
        except Exception as error:
            if not isinstance(error, ApiError):
                logger.error("A stream failed: %s", describe(error))
            yield _event(ApiError.server_error().body())
            return
        last = self._chunk(Piece(), self.reply.finish_reason)
        usage = _event(last | {"choices": [], "usage": self.reply.usage}) if with_usage else ""
        yield f"{_event(last)}{usage}data: [DONE]\n\n"

    def _chunk(
        self, piece: Piece, finish_reason: str | None = None, **delta: str
    ) -> dict[str, Any]:
        content = self._content(piece)
        choice = {"delta": delta | content} if self.is_chat else content
        return self._message("chat.completion.chunk", choice, finish_reason)

    def _content(self, piece: Piece) -> dict[str, Any]:
        thinking = {"reasoning_content": piece.thinking} if piece.thinking else {}
        return {"content" if self.is_chat else "text": piece.text, **thinking}

    def _message(
        self, chat_object: str, choice: dict[str, Any], finish_reason: str | None
    ) -> dict[str, Any]:
        return {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{self.serial}",
            "object": chat_object if self.is_chat else "text_completion",
            "created": self.created,
            "model": self.reply.name,
            "system_fingerprint": self.fingerprint,
            "choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}],
        }


def _event(message: dict[str, Any]) -> str:
    return f"data: {json.dumps(message)}\n\n"
