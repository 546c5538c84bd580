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
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import CancelledError, as_completed
from dataclasses import replace
from typing import Any, TypeVar

from evalray.errors import EvalrayError, InputError, describe
from evalray.models.contract import (
    LEFT_OUT,
    GenerateRequest,
    Generation,
    Model,
    Progress,
    Score,
    ScoreRequest,
)
from evalray.models.openai_api import (
    ABOUT_THE_KEY,
    ADVICE,
    Changes,
    CutShort,
    FailedAttempt,
    Request,
    asked_wait,
    billed_tokens,
    bytes_a_token,
    changes_asked_for,
    check_server_settings,
    is_filtered,
    key_variable,
    read_echo,
    read_key,
    read_reply,
    redacted,
    refuse_logits,
    request_body,
    server_message,
)
from evalray.models.settings import ModelSettings

logger = logging.getLogger(__name__)
T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30

_CLOSED = "The model is closed."
_LONGEST_RETRY_AFTER, _CONNECT_TIMEOUT = 300, 10
# The tokens that a request allows for reasoning, each tried where the one before was too few.
_ROOMS = (0, 2048, 16384)
# Prose has about four bytes a token. Digits have under two, but then more room changes nothing.
_SPARSE, _DENSER = 2, 1.25
_STILL_REASONING = (
    "The model was still thinking, or had too few tokens left to answer, with all the room that it "
    "could be given. Raise --completion-len, or ask for less reasoning with --extra-body."
)
# When so many prompts, the first that are sent, all get one 4xx, no other would fare better.
_FIRST_PROMPTS = 5
_REQUEST_ID = re.compile(r"[\w-]{20,}")
# Some servers answer 400 where others answer 404.
_ABOUT_THE_MODEL = re.compile(
    r"model_not_found|(invalid|unknown) model|model \S+ (not found|does not exist)"
    r"|provide a chat template|unsupported_(value|parameter)",
    re.IGNORECASE,
)
_open_models: set["OpenAIModel"] = set()


def server_facts() -> dict[str, str]:
    """For the manifest: what the servers that this process is asking have made it change."""
    return {name: fact for model in list(_open_models) for name, fact in model.learnt.items()}


class OpenAIModel(Model):
    def __init__(self, settings: ModelSettings, key: str | None = None) -> None:
        check_server_settings(settings, key)
        import openai

        self._settings, self._key = settings, read_key(key, settings)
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
        self._limit = _RateLimit(settings.retries * LONGEST_PAUSE)
        # Each route that has answered, with the changes that it took.
        self._working: dict[str, Changes] = {}
        # The first prompts, and the 4xx of each that got one.
        self._first: dict[object, str | None] = {}
        self._rooms: Sequence[int] = _ROOMS
        self.learnt: dict[str, str] = {}
        self._fatal: EvalrayError | None = None
        self._lock = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        _open_models.add(self)

    @property
    def facts(self) -> dict[str, str]:
        return {"backend": "openai"}

    def generate(
        self, requests: Sequence[GenerateRequest], progress: Progress | None = None
    ) -> list[Generation]:
        for request in requests:
            refuse_logits(request)
        return self._gather(self._generate, Generation, requests, progress)

    def score_by_echo(self, requests: Sequence[ScoreRequest]) -> list[Score]:
        """Raw log-probabilities, for a caller who has the tokenizer, from a server like vLLM's."""
        return self._gather(self._score, Score, requests, None)

    def score(self, requests: Sequence[ScoreRequest]) -> list[Score]:
        raise InputError(f"Scoring a text needs logits, which a server does not give. {ADVICE}")

    def close(self) -> None:
        """Calls that are under way on other threads end at once, with an error."""
        _open_models.discard(self)
        with self._lock:
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()

    def _gather(
        self,
        attempt: Callable[[Any], Coroutine[Any, Any, T]],
        failed: Callable[..., T],
        requests: Sequence[Request],
        progress: Progress | None,
    ) -> list[T]:
        futures = []
        try:
            with self._lock:
                if self._loop.is_closed():
                    raise EvalrayError(_CLOSED)
                for request in requests:
                    asking = self._ask(request, attempt, failed)
                    futures.append(asyncio.run_coroutine_threadsafe(asking, self._loop))
            for future in as_completed(futures):
                future.result()
                if progress:
                    progress(1.0)
        except CancelledError:
            raise EvalrayError(_CLOSED) from None
        finally:
            # Cancelling calls into the loop, which another thread may be closing.
            with self._lock:
                for future in futures:
                    future.cancel()
        return [future.result() for future in futures]

    async def _shut_down(self) -> None:
        # A cancellation can be lost while a connection is being made, so it is repeated.
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=0.1)
        await self._client.close()

    async def _ask(
        self,
        request: Request,
        attempt: Callable[[Any], Coroutine[Any, Any, T]],
        failed: Callable[..., T],
    ) -> T:
        prompt = request.prompt.text if isinstance(request, GenerateRequest) else request.ids
        # The slot is kept through the pauses, so a server that asks for a rest gets one.
        async with self._slots:
            if len(self._first) < _FIRST_PROMPTS:
                self._first.setdefault(prompt)
            tries, pause = 0, FIRST_PAUSE
            while self._fatal is None:
                tries += 1
                try:
                    return await attempt(request)
                except EvalrayError as error:
                    self._fatal = type(error)(redacted(str(error), self._key))
                except FailedAttempt as failure:
                    said = redacted(str(failure), self._key)
                    if failure.is_4xx and self._fails_every_row(prompt, said):
                        self._fatal = InputError(f"The first rows all got the same error. {said}")
                    elif failure.wait is None or tries > self._settings.retries:
                        return failed(error=said + (f" Tried {tries} times." if tries > 1 else ""))
                    else:
                        await asyncio.sleep(max(failure.wait, pause * random.uniform(0.75, 1)))
                        pause = min(2 * pause, LONGEST_PAUSE)
            raise self._fatal

    def _fails_every_row(self, prompt: object, said: str) -> bool:
        if prompt not in self._first or self._working:
            return False
        self._first[prompt] = error = _REQUEST_ID.sub("", said)
        return list(self._first.values()) == [error] * _FIRST_PROMPTS

    async def _generate(self, request: GenerateRequest) -> Generation:
        """An answer gets all its tokens, or its row fails: a stump would read as no copying."""
        # A sparse reply, which stands unless more room gives a denser one.
        doubted, sparse = None, 0.0
        thinking, first, billed = None, self._rooms[0], 0
        for room in self._rooms:
            try:
                reply = await self._post(request, room)
                billed += billed_tokens(reply)
                result = replace(read_reply(reply, request, self._key, room), billed_tokens=billed)
            except CutShort as cut:
                thinking = cut.thinking
                continue
            except FailedAttempt as failure:
                # The context may have no place for more room.
                if failure.is_4xx and room > first:
                    break
                raise
            density = bytes_a_token(reply, request.decoding.max_new_tokens + room)
            if not room and result.finish_reason == "length" and density < _SPARSE:
                doubted, sparse = result, density
                continue
            if doubted and density < _DENSER * sparse:
                return replace(doubted, billed_tokens=billed)
            if room > self._rooms[0]:
                self._rooms = _ROOMS[_ROOMS.index(room) :]
                self._learn("tokens for reasoning", f"{room}, beside those of the answer")
            return result
        result = doubted or Generation("", (), "unfinished_thinking", thinking, _STILL_REASONING)
        return replace(result, billed_tokens=billed)

    async def _score(self, request: ScoreRequest) -> Score:
        return read_echo(await self._post(request), request)

    async def _post(self, request: Request, room: int = 0) -> Any:
        import openai

        is_chat = isinstance(request, GenerateRequest) and request.prompt.turns
        route = "/chat/completions" if is_chat else "/completions"
        changes, limit = dict(self._working.get(route, {})), self._settings.timeout
        while True:
            await self._limit.wait()
            body = request_body(request, self._settings, changes, room)
            try:
                async with asyncio.timeout(limit):
                    content = await self._client.post(route, cast_to=bytes, body=body)
                break
            except TimeoutError:
                raise FailedAttempt(
                    f"The server's reply took over --timeout {limit:g} s."
                ) from None
            except openai.APIStatusError as error:
                if error.status_code in (400, 403, 451) and is_filtered(error.body):
                    return {"error": error.body}
                if error.status_code in (400, 422) and isinstance(request, GenerateRequest):
                    own = self._settings.extra_body
                    if asked := changes_asked_for(str(error.body), body, own):
                        changes |= asked
                        continue
                if failure := self._explain_status(error, route):
                    raise failure from None
            except openai.APIConnectionError as error:
                cause = describe(error.__cause__ or error)
                if not self._working and cause.startswith(("Connect", "Proxy")):
                    raise EvalrayError(
                        f"Cannot reach {self._settings.base_url} ({cause}). "
                        "Start the server, or check --base-url."
                    ) from None
                raise FailedAttempt(f"The connection to the server failed ({cause}).") from None
        self._limit.passed()
        try:
            reply = json.loads(content.decode(errors="replace"))
        except ValueError:
            raise FailedAttempt("The server's reply is cut off or is not JSON.") from None
        self._remember(route, changes)
        return reply

    def _remember(self, route: str, changes: Changes) -> None:
        known = self._working.setdefault(route, {})
        new = {name: value for name, value in changes.items() if name not in known}
        known |= new
        for name, value in new.items():
            self._learn(name, f"sent as {value}" if value else LEFT_OUT)
        # Stop strings are applied to the reply anyway.
        if lost := sorted(name for name in new if not new[name] and name != "stop"):
            logger.warning(
                "The server of %s rejects %s, so its own defaults apply.%s",
                self._settings.model,
                ", ".join(lost),
                " --seed cannot make its samples repeat." if "seed" in lost else "",
            )

    def _learn(self, name: str, fact: str) -> None:
        # Replaced whole, since another thread may be reading it.
        self.learnt = self.learnt | {f"{self._settings.model}: {name}": fact}

    def _explain_status(self, error: Any, route: str) -> Exception | None:
        """None for a rate limit that is worth waiting out."""
        status, settings, body = error.status_code, self._settings, str(error.body)
        said = f"The server answered {status}: {server_message(error.body)}"
        has_no_credit = status == 402 or error.code == "insufficient_quota"
        if route not in self._working:
            if status in (401, 403) or (status == 400 and ABOUT_THE_KEY.search(body)):
                variable = f"{'Check' if self._key else 'Set'} {key_variable(settings)}"
                return InputError(
                    f"Access is denied. {variable}, or name another variable with --api-key-env. "
                    + said
                )
            if status < 400:
                return InputError("The server redirects. Give the final address as --base-url.")
            if status in (404, 405) or (status == 400 and _ABOUT_THE_MODEL.search(body)):
                return InputError(
                    f"Cannot use '{settings.model}' at {str(settings.base_url).rstrip('/')}{route}."
                    f" Check --model, --base-url (most end in /v1) and --prompt-style. {said}"
                )
            if has_no_credit:
                return EvalrayError(f"The account has no credit left. {said}")
        if has_no_credit or (status < 500 and status not in (408, 409, 429)):
            return FailedAttempt(said, None, is_4xx=True)
        wait = asked_wait(error.response.headers, body)
        if wait > _LONGEST_RETRY_AFTER:
            return FailedAttempt(
                f"Asked to wait {wait:,.0f} s; use --retry-failed then. {said}", None
            )
        if status != 429:
            return FailedAttempt(said, wait)
        if self._limit.hit(wait):
            return None
        return FailedAttempt(f"The rate limit outlasted --retries. {said}", None)


class _RateLimit:
    """Holds back all open requests together, until none has got through for `patience` seconds."""

    def __init__(self, patience: float) -> None:
        self._patience, self._pause = patience, FIRST_PAUSE
        self._until = 0.0
        self._since: float | None = None

    async def wait(self) -> None:
        while (left := self._until - time.monotonic()) > 0:
            await asyncio.sleep(left)

    def passed(self) -> None:
        self._since, self._pause = None, FIRST_PAUSE

    def hit(self, wait: float) -> bool:
        """Hold every request back for `wait` seconds or more. Returns whether to try again."""
        now = time.monotonic()
        self._since = self._since or now
        if now - self._since >= self._patience:
            return False
        if not self._until:
            logger.warning("The server limits the rate of requests, so the run waits for it.")
        # The other open requests bring the same news, which is no reason to wait longer.
        if now >= self._until:
            wait, self._pause = max(wait, self._pause), min(2 * self._pause, LONGEST_PAUSE)
        self._until = max(self._until, now + wait)
        return True
