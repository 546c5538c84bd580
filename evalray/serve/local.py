"""Replies from a model that the replica has loaded."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from evalray.errors import describe
from evalray.methods import Method
from evalray.models import Generation
from evalray.models.engine import EngineModel
from evalray.models.exchange import Exchange
from evalray.models.job import Job, StreamDecoder
from evalray.serve.prompting import Prompting
from evalray.serve.replies import Piece, Round
from evalray.serve.schemas import ChatRequest, CompletionRequest, SelfcheckRequest
from evalray.serve.selfcheck import numbered_exchange


class LocalModel:
    def __init__(self, model: EngineModel, prompting: Prompting) -> None:
        self.model, self.prompting = model, prompting

    @property
    def is_broken(self) -> bool:
        return self.model.is_broken

    def begin(self, body: ChatRequest | CompletionRequest, method: Method) -> Exchange:
        return self.prompting.begin(body, method)

    def begin_samples(
        self, body: SelfcheckRequest, method: Method, numbers: Sequence[int]
    ) -> list[Exchange]:
        param = "messages" if body.messages else "prompt"
        chat = self.prompting.begin(body.as_chat(), method, param)
        return [numbered_exchange(body, chat, number) for number in numbers]

    def ask(self, exchange: Exchange) -> Round:
        return _LocalRound(self.model, exchange)

    def warm_up(self, method: Method, text: str) -> Exchange:
        exchange = self.begin(CompletionRequest(prompt=text, max_tokens=2, seed=0), method)
        self.model.generate([exchange.request])
        return exchange


class _LocalRound(Round):
    """Written on the engine's thread."""

    def __init__(self, model: EngineModel, exchange: Exchange) -> None:
        self._model = model
        self._job = Job(exchange.request, model.tokenizer, self._on_token)
        self._reader = StreamDecoder(self._job, model.tokenizer)
        self._read, self._is_awaited = Piece(), False

    def start(self, on_change: Callable[[], None]) -> None:
        self._loop, self._on_change = asyncio.get_running_loop(), on_change
        self._job.result.add_done_callback(lambda _: self._wake())
        self._model.start(self._job)

    def cancel(self) -> None:
        self._model.cancel(self._job)

    def so_far(self) -> Piece:
        self._is_awaited = True
        old, new = self._read, self._reader.read()
        self._read = Piece(old.text + new.text, old.thinking + new.thinking)
        return self._read

    @property
    def result(self) -> Generation | None:
        if not self._job.done:
            return None
        broken = self._job.result.exception()
        return Generation(error=describe(broken)) if broken else self._job.result.result()

    @property
    def tokens(self) -> tuple[int, int]:
        return len(self._job.row.prompt_ids), len(self._job.row.generated)

    def _on_token(self, _: float) -> None:
        if self.began is None and self._job.row.generated:
            self.began = time.monotonic()
        if self._is_awaited:
            self._is_awaited = False
            self._wake()

    def _wake(self) -> None:
        # The loop is closed when the server stops, and an error here would break the engine.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._on_change)
