"""A reply in the making: the rounds that a method asks for, and what of them may be shown."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from evalray.errors import describe
from evalray.methods.base import ReplyStream
from evalray.models import Generation
from evalray.models.engine import CANCELLED
from evalray.models.exchange import Exchange
from evalray.serve.errors import ApiError
from evalray.serve.prometheus import ReplicaMetrics

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Tokens that come faster share an event: through Ray's proxy, each event costs about a millisecond.
_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str

    def wire(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Piece:
    """A reply, or what a stream adds to it."""

    text: str = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.text or self.thinking or self.tool_calls)

    def after(self, shown: "Piece") -> "Piece":
        if not (self.text.startswith(shown.text) and self.thinking.startswith(shown.thinking)):
            raise RuntimeError("A reply does not begin with what was shown of it.")
        text, thinking = self.text[len(shown.text) :], self.thinking[len(shown.thinking) :]
        return Piece(text, thinking, self.tool_calls)


class Round(ABC):
    """One request to the model, and its unchecked answer. It is used on the event loop."""

    tool_calls: tuple[ToolCall, ...] = ()
    # What the caller is told if the round fails, where that is more than "the log says why".
    failure: ApiError | None = None
    # When the first token came, by the monotonic clock.
    began: float | None = None

    @abstractmethod
    def start(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called at the end, and when the answer has grown since `so_far`."""

    @abstractmethod
    def cancel(self) -> None:
        """Stop the model, if it still writes. The round then ends with an error."""

    @abstractmethod
    def so_far(self) -> Piece:
        """The text and the thinking that no later token can change."""

    @property
    @abstractmethod
    def result(self) -> Generation | None:
        """None until the round has ended."""

    @property
    @abstractmethod
    def tokens(self) -> tuple[int, int]:
        """Those of the prompt, and those of the answer."""


class Reply:
    """Nothing leaves it that the method has not passed. Methods run on `reviewer`."""

    def __init__(
        self,
        name: str,
        exchange: Exchange,
        ask: Callable[[Exchange], Round],
        monitor: ReplicaMetrics,
        reviewer: Executor,
        arrived: float,
    ) -> None:
        self.name, self._exchange, self._ask = name, exchange, ask
        self._monitor, self._reviewer, self._arrived = monitor, reviewer, arrived
        self._is_reviewed = exchange.applied.method.needs_whole_reply
        self._rounds = [ask(exchange)]
        self._changed, self._ended, self._is_closed = asyncio.Event(), asyncio.Event(), False
        # What the caller may see, once there is such a thing.
        self.result: Generation | None = None

    def start(self) -> None:
        self._monitor.open_replies.inc()
        self._rounds[0].start(self._on_change)

    def close(self) -> None:
        """Stops the model, if it still writes."""
        monitor, name, end, self._is_closed = self._monitor, self.name, self.finish_reason, True
        self._rounds[-1].cancel()
        monitor.open_replies.dec()
        monitor.replies.labels(name, end).inc()
        for one in self._rounds:
            for kind, count in zip(("prompt", "completion"), one.tokens, strict=True):
                monitor.tokens.labels(name, kind).inc(count)
        if began := self._rounds[0].began:
            monitor.first_token.labels(name).observe(began - self._arrived)
        if end not in ("error", "cancelled"):
            monitor.duration.labels(name).observe(time.monotonic() - self._arrived)
            monitor.actions.labels(name, self.guard["action"]).inc()

    async def finished(self) -> Piece:
        while (result := self.result) is None:
            if (draft := self._rounds[-1].result) is None:
                await self._changed.wait()
                self._changed.clear()
            elif self._is_closed:
                raise ApiError.server_error()
            elif not self._is_reviewed:
                self._review(draft)
            elif (again := await self._apart(self._review, draft)) and not self._is_closed:
                self._rounds.append(again)
                again.start(self._on_change)
        if result.finish_reason == "error":
            if failure := self._rounds[-1].failure:
                raise failure
            # Not for the caller: a method's error may quote the protected text.
            if result.error != CANCELLED:
                logger.error("A reply under --method %s failed: %s", self.name, result.error)
            raise ApiError.server_error()
        return Piece(result.text, result.thinking or "", self._tool_calls)

    async def pieces(self) -> AsyncIterator[Piece]:
        shown, first = Piece(), self._rounds[0]
        gate = await self._apart(self._exchange.stream) if self._is_reviewed else None
        while (gate or not self._is_reviewed) and first.result is None:
            self._changed.clear()
            written = first.so_far()
            passed = await self._apart(self._pass, gate, written) if gate and written else written
            if passed is None:
                first.cancel()
                break
            if piece := passed.after(shown):
                shown = passed
                yield piece
            if shown:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PAUSE_SECONDS):
                        await self._ended.wait()
            if not piece and first.result is None:
                await self._changed.wait()
        whole = await self.finished()
        # A refusal was not checked as the sequel of what has been shown.
        if (self._is_released or not shown) and (piece := whole.after(shown)):
            yield piece

    @property
    def usage(self) -> dict[str, int]:
        """Without a second stream or withheld replies, whose lengths tell of the protected text."""
        prompt = self._rounds[0].tokens[0]
        completion = self._rounds[-1].tokens[1] if self._is_released else 0
        total = prompt + completion
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}

    @property
    def finish_reason(self) -> str:
        reason = self.result.finish_reason if self.result else "cancelled"
        if reason == "stop" and self._tool_calls:
            return "tool_calls"
        return "length" if reason == "unfinished_thinking" else reason

    @property
    def guard(self) -> dict[str, Any]:
        result = self.result or Generation()
        action = "withheld" if result.is_withheld else "changed" if result.is_changed else "none"
        return {"action": action, "rounds": len(self._rounds) - 1}

    @property
    def _is_released(self) -> bool:
        return self.result is not None and not self.result.is_withheld

    @property
    def _tool_calls(self) -> tuple[ToolCall, ...]:
        return self._rounds[-1].tool_calls if self._is_released else ()

    def _on_change(self) -> None:
        self._changed.set()
        if self._rounds[0].result:
            self._ended.set()

    def _review(self, draft: Generation) -> Round | None:
        """Returns the next round, if the method asks again."""
        outcome = self._exchange.review(draft)
        if isinstance(outcome, Generation):
            self.result = outcome
            return None
        self._exchange = outcome
        return self._ask(outcome)

    def _pass(self, gate: ReplyStream, written: Piece) -> Piece | None:
        """What may be shown of an unfinished reply. None once its end has been decided."""
        try:
            lengths = gate.release(written.text, written.thinking)
        except Exception as error:
            self.result = Generation(error=describe(error))
            return None
        if lengths:
            return Piece(written.text[: lengths[0]], written.thinking[: lengths[1]])
        refusal = self._exchange.review(Generation(written.text, (), "stop", written.thinking))
        text = refusal.text if isinstance(refusal, Generation) and refusal.is_withheld else ""
        self.result = Generation(text, finish_reason="content_filter", is_withheld=True)
        return None

    async def _apart(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._reviewer, work, *arguments)
