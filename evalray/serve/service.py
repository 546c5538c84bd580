"""One replica's work, with neither HTTP nor Ray in it: replies, checks and takedowns."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any, Protocol, TypeVar

import cloudpickle

from evalray._util.extras import extra_command
from evalray.blocklist.live import LiveBlocklist
from evalray.blocklist.stores import UnknownDocument
from evalray.data import Document
from evalray.errors import InputError, describe, did_you_mean
from evalray.hashing import digest
from evalray.methods import Method
from evalray.metrics import lexical
from evalray.metrics.near_verbatim import near_verbatim
from evalray.models import Generation
from evalray.models.engine import EngineModel
from evalray.models.exchange import Exchange
from evalray.serve.access import REPLIES, Keys, RequestLimiter
from evalray.serve.errors import ApiError
from evalray.serve.local import LocalModel
from evalray.serve.prometheus import ReplicaMetrics
from evalray.serve.prompting import Prompting
from evalray.serve.protection import ServedMethods
from evalray.serve.proxy import Proxy
from evalray.serve.proxy_schemas import ProxyChat, ProxyCompletion
from evalray.serve.replica import ReplicaSpec
from evalray.serve.replies import Reply, Round
from evalray.serve.schemas import (
    ChatRequest,
    CheckRequest,
    CompletionRequest,
    SelfcheckRequest,
    TakedownRequest,
)
from evalray.serve.selfcheck import Selfchecking, write_all
from evalray.text.folding import fold

T = TypeVar("T")
# Work of one kind never waits for another, least of all a takedown.
_LANES: tuple[str, ...] = ("prompts", "retrieval", "reviews", "checks", "selfchecks")
_LANES += ("takedowns", "withdrawals", "listings")
# How long the answer to a takedown waits for R-CAD, once it is saved and MemFree has it.
_EMBED_SECONDS = 10
_USAGE = ("prompt_tokens", "completion_tokens", "total_tokens")
_UNPROTECTED = "none"

AnyChat = ChatRequest | ProxyChat
AnyCompletion = CompletionRequest | ProxyCompletion


class Source(Protocol):
    """Where replies come from: a `LocalModel`, or a `Proxy` for another server's."""

    @property
    def is_broken(self) -> bool: ...

    def begin(self, body: Any, method: Method) -> Exchange:
        """`body` asks for one reply, and is of the source's own kind."""

    def begin_samples(
        self, body: SelfcheckRequest, method: Method, numbers: Sequence[int]
    ) -> list[Exchange]:
        """Number 0 is the greedy answer."""

    def ask(self, exchange: Exchange) -> Round: ...

    def warm_up(self, method: Method, text: str) -> Exchange:
        """Begin a completion of `text`, and have a local model answer it."""


class Service:
    def __init__(self, blueprint: ReplicaSpec, name: str, keys: Keys | None = None) -> None:
        self.name, self.settings, self.keys = name, blueprint.settings, keys or blueprint.keys
        self.started, self.is_proxy = int(time.time()), self.settings.is_proxy
        self.chat_request: type[AnyChat] = ProxyChat if self.is_proxy else ChatRequest
        self.completion_request: type[AnyCompletion] = (
            ProxyCompletion if self.is_proxy else CompletionRequest
        )
        self.places = RequestLimiter(self.settings.max_requests)
        self._lanes = {lane: ThreadPoolExecutor(1, f"evalray-{lane}") for lane in _LANES}
        with ExitStack() as undo:
            self._load(blueprint, undo)
            self._cleanup = undo.pop_all()
        self.monitor = ReplicaMetrics(name, lambda: self.protection.status)

    def _load(self, blueprint: ReplicaSpec, undo: ExitStack) -> None:
        spec, pool = blueprint.spec, blueprint.pool
        tokenizer = spec.prompter().tokenizer
        self.protection = ServedMethods(
            self.settings, cloudpickle.loads(blueprint.methods), tokenizer
        )
        undo.callback(self.protection.close)
        self._encoder = self.protection.start(blueprint.encoder)
        self._selfchecking: Selfchecking | None = None
        if checker := blueprint.checker:
            spec = checker.leave_room(spec, pool.device)
            scorers = checker.load(pool.device, pool.threads, undo)
            self._selfchecking = Selfchecking(self.settings, checker, scorers)
        self.source: Source
        if self.is_proxy:
            self.source = undo.enter_context(closing(Proxy(self.settings)))
        else:
            model, prompter = spec.load(pool.device, pool.threads)
            assert isinstance(model, EngineModel)
            undo.enter_context(model)
            self.protection.after_preparing = model.refresh_methods
            retrieve = self.protection.retrieve
            prompting = Prompting(self.settings, prompter, model.context_length, retrieve)
            self.source = LocalModel(model, prompting)
        self._warm_up()

    def _warm_up(self) -> None:
        """Kernels are compiled or read from disk at first use, and no caller should wait for it."""
        text = "One two three four five six seven eight."
        self._check(CheckRequest(text=text, reference=text))
        if self._selfchecking:
            self._selfchecking.warm_up(text)
        for name, method in self.protection.methods.items():
            try:
                exchange = self.source.warm_up(method, text)
                exchange.review(Generation(text, finish_reason="stop"))
                if gate := exchange.stream():
                    gate.release(f"{text} {text} ")
            except ApiError:
                continue
            except Exception as error:
                raise InputError(f"--method {name} failed: {describe(error)}") from error

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.shutdown(cancel_futures=True)
        # Before the model, which an update would wait for.
        self.protection.close()
        self._cleanup.close()

    def health(self) -> dict[str, Any]:
        blocklist = self.protection.status
        state = "failed" if self.source.is_broken else "degraded" if blocklist.problem else "ok"
        # Anyone may ask, and the sentence about a problem names paths and hosts.
        facts = {key: value for key, value in asdict(blocklist).items() if key != "problem"}
        if blocklist.problem:
            facts["problem"] = (
                "The blocklist cannot be followed, and the last copy keeps protecting. "
                "The server's log says why."
            )
        return {"status": state, "replica": self.name, "blocklist": facts}

    def models(self, is_admin: bool = False) -> list[str]:
        """The methods on offer to this caller. The first is the default."""
        return list(dict.fromkeys([*self.settings.method, *[_UNPROTECTED] * is_admin]))

    def method_named(self, name: str, is_admin: bool = False) -> str:
        offered = self.models(is_admin)
        if name in offered:
            return name
        if not name or (self.is_proxy and name == self.settings.model):
            return offered[0]
        message = (
            f"There is no model '{name[:100]}'.{did_you_mean(name[:100], offered)} "
            f"This server offers {', '.join(offered)}."
        )
        raise ApiError(404, message, "model_not_found", "model")

    async def replies(
        self, body: AnyChat | AnyCompletion, cleanup: ExitStack, is_admin: bool = False
    ) -> list[Reply]:
        """One for each choice. The model writes until it is done, or `cleanup` closes."""
        name, bodies = self.method_named(body.model, is_admin), body.each()
        if len(bodies) > (most := self.settings.max_requests):
            message = f"This asks for {len(bodies):,} replies, and one request may have {most:,}."
            param = "prompt" if hasattr(body, "prompt") else "n"
            raise ApiError(400, message, "invalid_value", param)
        # The request has the first place already.
        self.places.take(REPLIES, cleanup, len(bodies) - 1)
        replies = await self._replies(
            name, lambda method: [self.source.begin(one, method) for one in bodies]
        )
        for reply in replies:
            reply.start()
            cleanup.callback(reply.close)
        return replies

    async def selfcheck(self, body: SelfcheckRequest, is_admin: bool = False) -> dict[str, Any]:
        checking = self._selfchecking
        if checking is None and self.is_proxy:
            message = "This proxy was started without a scorer. Give it one, as in --scorer ngram."
            raise ApiError(501, message, "selfcheck_not_offered")
        if checking is None:
            message = f"This server lacks the extra 'selfcheck'. Run {extra_command('selfcheck')}."
            raise ApiError(501, message, "selfcheck_not_installed")
        name, scorer = self.method_named(body.model, is_admin), checking.check(body)
        version = self.protection.status.version
        numbers = checking.to_write(body, scorer)
        # Each text takes a reply's place. One request leaves half of them to other callers.
        at_once = min(len(numbers), max(1, self.settings.max_requests // 2))

        def begin(method: Method) -> list[Exchange]:
            return self.source.begin_samples(body, method, numbers)

        with ExitStack() as writing:
            self.places.take(REPLIES, writing, at_once)
            replies = await self._replies(name, begin) if numbers else []
            written = await write_all(replies, at_once)
        result = await self._in("selfchecks", lambda: checking.score(body, scorer, written))
        usage = {part: sum(reply.usage[part] for reply in replies) for part in _USAGE}
        return result | {"model": name if replies else None, "version": version, "usage": usage}

    async def check(self, body: CheckRequest) -> dict[str, Any]:
        return await self._in("checks", lambda: self._check(body))

    async def add(self, body: TakedownRequest) -> dict[str, Any]:
        if not fold(body.text):
            raise ApiError(400, "The text has no words to protect.", "invalid_value", "text")
        document = Document(body.id or digest(body.text), body.text)
        intake = await self._change("takedowns", lambda live: live.add([document]))
        warnings = await self._in("prompts", lambda: self.protection.gaps_for(body.text))
        if body.id and body.id != intake.names[0]:
            reason = "Another text has that id" if intake.added else "The text was there already"
            warnings.append(f"{reason}, so this one's id is '{intake.names[0]}'.")
        if embedding := self.protection.embedding:
            _, pending = await asyncio.wait(
                [asyncio.wrap_future(embedding)], timeout=_EMBED_SECONDS
            )
            if pending:
                warnings.append("R-CAD retrieves the text once its passages are embedded.")
        outcome = {"id": intake.names[0], "added": bool(intake.added)}
        return outcome | self._version() | {"warnings": warnings}

    async def remove(self, name: str) -> dict[str, Any]:
        await self._change("withdrawals", lambda live: live.remove(names=[name]))
        return {"id": name, "deleted": True, **self._version()}

    async def documents(self, limit: int, after: str | None = None) -> dict[str, Any]:
        try:
            return await self._in("listings", lambda: self.protection.documents(limit, after))
        except UnknownDocument as error:
            raise ApiError(404, str(error), "document_not_found", "after") from None

    async def _replies(self, name: str, begin: Callable[[Method], list[Exchange]]) -> list[Reply]:
        """Built off the event loop, since tokenising and retrieving take time. None has started."""
        method = Method() if name == _UNPROTECTED else self.protection.methods[name]
        shared = (self.source.ask, self.monitor, self._lanes["reviews"], time.monotonic())
        lane = "retrieval" if method.needs_protected_text else "prompts"
        return await self._in(
            lane, lambda: [Reply(name, exchange, *shared) for exchange in begin(method)]
        )

    async def _change(self, lane: str, change: Callable[[LiveBlocklist], T]) -> T:
        live = self.protection.live
        if live is None:
            message = (
                "This server has nowhere to keep a change, which a restart would then undo. "
                "Start it with --blocklist FILE or --blocklist redis://... beside --protect."
            )
            raise ApiError(409, message, "blocklist_is_fixed")
        try:
            return await self._in(lane, lambda: change(live))
        except UnknownDocument as error:
            raise ApiError(404, str(error), "document_not_found") from None
        except InputError as error:
            # The request was checked, so the fault is the store's, and trying again may help.
            raise ApiError(503, str(error), "blocklist_unavailable") from None

    def _version(self) -> dict[str, Any]:
        status = self.protection.status
        return {"version": status.version, "documents": status.documents}

    def _check(self, body: CheckRequest) -> dict[str, Any]:
        """Every word in the result is the caller's own."""
        text, version = body.text, self.protection.status.version
        result: dict[str, Any] = self.protection.check(text, body.min_words) | {"version": version}
        result["warnings"] = self.protection.warnings
        if (reference := body.reference) is not None:
            result["metrics"] = {
                **{name: one.item() for name, (one,) in lexical([text], [reference]).items()},
                **near_verbatim(text, reference).columns,
            }
            if self._encoder:
                (similarity,) = self._encoder.similarities([text], [reference])
                result["metrics"]["semantic_sim"] = float(similarity)
        return result

    async def _in(self, lane: str, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._lanes[lane], work)
