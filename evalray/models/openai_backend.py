"""A model behind an OpenAI-style server.

Requests run on one event loop of the model's own, where an open one can be timed and cancelled.
The retries are ours: the client's neither cover a garbled body nor limit a try's whole time.
"""

import asyncio
import json
import logging
import random
import re
import threading
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError, as_completed
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

from evalray.errors import EvalrayError, InputError, describe
from evalray.models.contract import (
    GenerateRequest,
    Generation,
    Model,
    Progress,
    Score,
    ScoreRequest,
)
from evalray.models.openai_access import check_server_settings, key_variable, read_key
from evalray.models.openai_replies import (
    FailedTry,
    quotable,
    read_echo,
    read_reply,
    server_message,
)
from evalray.models.openai_requests import (
    WAY_OUT,
    Request,
    refuse_logits,
    rejected_fields,
    request_body,
)
from evalray.models.settings import ModelSettings

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CLOSED = "The model is closed."
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_RETRY_AFTER, _CONNECT_TIMEOUT = 0.5, 30, 300, 10
# Some servers answer 400 where others answer 401 or 404.
_ABOUT_EVERY_ROW = re.compile(
    r"model_not_found|(invalid|unknown) model|model \S+ (not found|does not exist)|api.key"
    r"|provide a chat template|unsupported_(value|parameter)",
    re.IGNORECASE,
)


class OpenAIModel(Model):
    def __init__(self, settings: ModelSettings, key: str | None = None) -> None:
        check_server_settings(settings, key)
        import openai

        self._settings, self._key = settings, read_key(key, settings.base_url)
        key = self._key or "unset"
        self._client = openai.AsyncOpenAI(
            base_url=settings.base_url,
            api_key=key,
            # Else the client's other environment variables could supply a key that we cannot hide.
            default_headers={"Authorization": f"Bearer {key}"},
            max_retries=0,
            timeout=openai.Timeout(None, connect=_CONNECT_TIMEOUT),
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        self._slots = asyncio.Semaphore(settings.concurrency)
        # Each route that has answered, with the fields that it rejects.
        self._working: dict[str, set[str]] = {}
        self._fatal: EvalrayError | None = None
        self._lock = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    @property
    def facts(self) -> dict[str, str]:
        return {"backend": "openai"}

    def generate(
        self, requests: Sequence[GenerateRequest], progress: Progress | None = None
    ) -> list[Generation]:
        for request in requests:
            refuse_logits(request)

        def ask(request: GenerateRequest) -> Coroutine[Any, Any, Generation]:
            return self._ask(
                request, lambda reply: read_reply(reply, request, self._key), Generation
            )

        return self._gather(ask, requests, progress)

    def score_by_echo(self, requests: Sequence[ScoreRequest]) -> list[Score]:
        """Raw log-probabilities, for a caller who has the tokenizer, from a server like vLLM's."""

        def ask(request: ScoreRequest) -> Coroutine[Any, Any, Score]:
            return self._ask(request, lambda reply: read_echo(reply, request), Score)

        return self._gather(ask, requests, None)

    def _gather(
        self,
        ask: Callable[[Any], Coroutine[Any, Any, T]],
        requests: Sequence[Request],
        progress: Progress | None,
    ) -> list[T]:
        futures = []
        try:
            with self._lock:
                if self._loop.is_closed():
                    raise EvalrayError(_CLOSED)
                for request in requests:
                    futures.append(asyncio.run_coroutine_threadsafe(ask(request), self._loop))
            for future in as_completed(futures):
                future.result()
                if progress:
                    progress(1.0)
        except CancelledError:
            raise EvalrayError(_CLOSED) from None
        finally:
            for future in futures:
                future.cancel()
        return [future.result() for future in futures]

    def score(self, requests: Sequence[ScoreRequest]) -> list[Score]:
        raise InputError(f"Scoring a text needs logits, which a server does not give. {WAY_OUT}")

    def close(self) -> None:
        with self._lock:
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()

    async def _shut_down(self) -> None:
        # A cancellation can be lost while a connection is being made, so it is repeated.
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=0.1)
        await self._client.close()

    async def _ask(self, request: Request, read: Callable[[Any], T], failed: Callable[..., T]) -> T:
        # The slot is kept through the pauses, so a server that asks for a rest gets one.
        async with self._slots:
            tries, pause = 0, _FIRST_PAUSE
            while self._fatal is None:
                tries += 1
                try:
                    return read(await self._post(request))
                except EvalrayError as error:
                    self._fatal = type(error)(quotable(str(error), self._key))
                except FailedTry as failure:
                    if failure.wait is None or tries > self._settings.retries:
                        count = f" Tried {tries} times." if tries > 1 else ""
                        return failed(error=quotable(str(failure), self._key) + count)
                    await asyncio.sleep(max(failure.wait, pause * random.uniform(0.75, 1)))
                    pause = min(2 * pause, _LONGEST_PAUSE)
            raise self._fatal

    async def _post(self, request: Request) -> Any:
        import openai

        is_chat = isinstance(request, GenerateRequest) and request.prompt.turns
        route = "/chat/completions" if is_chat else "/completions"
        rejected, limit = set(self._working.get(route, ())), self._settings.timeout
        while True:
            body = request_body(request, self._settings, rejected)
            try:
                async with asyncio.timeout(limit):
                    content = await self._client.post(route, cast_to=bytes, body=body)
                break
            except TimeoutError:
                raise FailedTry(f"The server's reply took over --timeout {limit:g} s.") from None
            except openai.APIStatusError as error:
                named = rejected_fields(error.status_code, str(error.body), body)
                if not named:
                    raise self._explain_status(error, route) from None
                rejected |= named
            except openai.APIConnectionError as error:
                cause = describe(error.__cause__ or error)
                if not self._working and cause.startswith(("Connect", "Proxy")):
                    raise EvalrayError(
                        f"Cannot reach {self._settings.base_url} ({cause}). "
                        "Start the server, or check --base-url."
                    ) from None
                raise FailedTry(f"The connection to the server failed ({cause}).") from None
        try:
            reply = json.loads(content.decode(errors="replace"))
        except ValueError:
            raise FailedTry("The server's reply is cut off or is not JSON.") from None
        self._remember(route, rejected)
        return reply

    def _remember(self, route: str, rejected: set[str]) -> None:
        known = self._working.setdefault(route, set())
        # The limit is only renamed, and stop strings are applied to the reply anyway.
        if lost := rejected - known - {"max_tokens", "stop"}:
            logger.warning(
                "The server rejects %s, so its own defaults apply.%s",
                ", ".join(sorted(lost)),
                " --seed cannot make its samples repeat." if "seed" in lost else "",
            )
        known |= rejected

    def _explain_status(self, error: Any, route: str) -> Exception:
        status, settings = error.status_code, self._settings
        said = f"The server answered {status}: {server_message(error.body)}"
        if route not in self._working:
            if status in (401, 403):
                way_out = "Check" if self._key else "Set"
                variable = key_variable(settings.base_url)
                return InputError(f"Access is denied. {way_out} {variable}. {said}")
            if status < 400:
                return InputError("The server redirects. Give the final address as --base-url.")
            if status in (404, 405) or (status == 400 and _ABOUT_EVERY_ROW.search(str(error.body))):
                return InputError(
                    f"Cannot use '{settings.model}' at {str(settings.base_url).rstrip('/')}{route}."
                    f" Check --model, --base-url (most end in /v1) and --prompt-style. {said}"
                )
            if status == 402 or error.code == "insufficient_quota":
                return EvalrayError(f"The account has no credit left. {said}")
        if status < 500 and status not in (408, 409, 429):
            return FailedTry(said, None)
        wait = _retry_after(error.response.headers)
        if wait > _LONGEST_RETRY_AFTER:
            return FailedTry(f"Asked to wait {wait:,.0f} s; use --retry-failed then. {said}", None)
        return FailedTry(said, wait)


def _retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(value):
            return max(0.0, mktime_tz(date) - time.time())
    return 0.0
