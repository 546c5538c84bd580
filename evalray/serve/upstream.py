"""The connection to the upstream. It is sent nothing of a caller's request but the body."""

import asyncio
import json
import logging
import math
import re
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from evalray import __version__
from evalray._util.urls import is_loopback
from evalray.errors import InputError
from evalray.methods import ToolCall
from evalray.models import Generation
from evalray.models.engine import CANCELLED
from evalray.models.openai_api import (
    ABOUT_THE_KEY,
    asked_wait,
    is_filtered,
    key_variable,
    read_key,
    redacted,
    server_message,
)
from evalray.serve.errors import ApiError
from evalray.serve.replies import Piece, Round
from evalray.serve.settings import ServeSettings
from evalray.serve.upstream_wire import MOST_BYTES, BadReply, EventReader, Transcript

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 10
# Less than the five seconds after which uvicorn and llama.cpp close an idle connection.
_IDLE_SECONDS = 4
# An upstream that is down fails every request, and one line says so as well as a thousand.
_REPEAT_SECONDS = 10
_TOO_LONG = re.compile(r"context.(length|size|window)|prompt is too long", re.IGNORECASE)
_CALL_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_KNOWN_CODES = (
    *("invalid_value", "invalid_type", "unsupported_parameter", "unsupported_value"),
    *("unknown_parameter", "missing_required_parameter", "invalid_function_parameters"),
)


def upstream_key(settings: ServeSettings) -> str:
    key = read_key(None, settings)
    if settings.api_key_env and not key:
        raise InputError(
            f"--api-key-env names {settings.api_key_env}, which is not set. Set it to the "
            "upstream's key, on a cluster on every node."
        )
    return key


class Upstream:
    def __init__(self, settings: ServeSettings) -> None:
        """Contacts nothing."""
        self.key, self.timeout = upstream_key(settings), settings.timeout
        self._url, self._variable = str(settings.base_url).rstrip("/"), key_variable(settings)
        self._session: aiohttp.ClientSession | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._logged: dict[str, float] = {}

    async def post(self, is_chat: bool, body: bytes) -> aiohttp.ClientResponse:
        session = self._session or self._open()
        url = f"{self._url}{'/chat' * is_chat}/completions"
        try:
            return await session.post(url, data=body, allow_redirects=False)
        except aiohttp.ClientConnectorError:
            raise
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
            # The upstream may have closed an idle connection just as it was taken.
            return await session.post(url, data=body, allow_redirects=False)

    def close(self) -> None:
        if self._keeper:
            with suppress(RuntimeError):
                self._keeper.get_loop().call_soon_threadsafe(self._keeper.cancel)

    def fault(self, status: int, code: str, message: str, advice: str = "") -> ApiError:
        """Not the caller's doing, so the operator is told too."""
        line, now = f"{message} {advice}".strip(), time.monotonic()
        if now - self._logged.get(line, -math.inf) > _REPEAT_SECONDS:
            self._logged[line] = now
            logger.warning("%s", line)
        return ApiError(status, message, code)

    def explain(self, status: int, error: Any, headers: Mapping[str, str]) -> ApiError:
        """In our own words, since an upstream's may quote what its model wrote, or its account."""
        said, answered = str(error), f"The upstream answered {status}"
        if status in (400, 403, 451) and is_filtered(error):
            return ApiError(400, "The upstream's own filter refused this.", "content_filter")
        if status in (401, 403) or (status == 400 and ABOUT_THE_KEY.search(said)):
            message = f"{answered}: it does not accept this server's own key."
            advice = f"{'Check' if self.key else 'Set'} {self._variable} where the replicas run."
            return self.fault(502, "upstream_denied", message, advice)
        if status == 402 or (status == 429 and "insufficient_quota" in said):
            return self.fault(502, "upstream_denied", f"{answered}: the account has no credit.")
        if status in (400, 413, 422):
            known = (code for code in _KNOWN_CODES if f"'{code}'" in said)
            code = "context_length_exceeded" if _TOO_LONG.search(said) else next(known, None)
            return ApiError(413 if status == 413 else 400, "The upstream refused this.", code)
        if status in (429, 503, 529):
            seconds = min(max(asked_wait(headers, said), 1), 86_400)
            wait = {"Retry-After": str(math.ceil(seconds))}
            message = f"{answered}: it is busy. Try again shortly."
            return ApiError(429 if status == 429 else 503, message, "upstream_busy", None, wait)
        if status in (408, 504):
            return self.fault(504, "upstream_timeout", f"{answered}: it ran out of time.")
        advice = ""
        if status < 400:
            advice = "Redirects are not followed. Give the final address as --base-url."
        elif status in (404, 405):
            advice = "Check --model and --base-url (most end in /v1), and that it has this route."
        return self.fault(502, "upstream_error", f"{answered}.", advice)

    def _open(self) -> aiohttp.ClientSession:
        headers = {"Content-Type": "application/json", "User-Agent": f"evalray/{__version__}"}
        self._session = session = aiohttp.ClientSession(
            # --max-requests is the limit.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            headers=headers | ({"Authorization": f"Bearer {self.key}"} if self.key else {}),
            # One caller's cookie would go with the next one's request.
            cookie_jar=aiohttp.DummyCookieJar(),
            # Not `trust_env`, which would also log in with ~/.netrc.
            proxy=_web_proxy(self._url),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
        )

        async def keep() -> None:
            async with session:
                await asyncio.Event().wait()

        self._keeper = asyncio.create_task(keep())
        return session


def _web_proxy(url: str) -> str | None:
    parts = urlsplit(url)
    if is_loopback(parts.hostname or "") or proxy_bypass(parts.netloc):
        return None
    proxy = getproxies().get(parts.scheme) or getproxies().get("all")
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


class UpstreamRound(Round):
    """`is_harmless` says whether a text of the upstream's may be shown. It runs in a thread."""

    def __init__(
        self,
        upstream: Upstream,
        body: Mapping[str, Any],
        is_harmless: Callable[[str], bool],
        is_repeat: bool,
    ) -> None:
        self._upstream, self._is_harmless, self._is_repeat = upstream, is_harmless, is_repeat
        self._is_chat, self._names = "messages" in body, list(body)
        self._body = json.dumps(body).encode()
        self._transcript = Transcript(self._is_chat, upstream.key)
        self._result: Generation | None = None

    def start(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._task = asyncio.create_task(self._run())

    def cancel(self) -> None:
        if self._result is None:
            self._task.cancel()
            self._end(Generation(error=CANCELLED))

    def so_far(self) -> Piece:
        return self._transcript.so_far()

    @property
    def result(self) -> Generation | None:
        return self._result

    @property
    def tokens(self) -> tuple[int, int]:
        return self._transcript.tokens

    async def _run(self) -> None:
        try:
            await self._ask()
        except Exception as error:
            if self._result is None:
                self.failure = self._explain(error)
                self._end(Generation(error=str(self.failure)))

    async def _ask(self) -> None:
        async with (
            asyncio.timeout(self._upstream.timeout) as deadline,
            await self._upstream.post(self._is_chat, self._body) as response,
        ):
            if response.status != 200:
                raise await self._refusal(response)
            if response.content_type == "text/event-stream":
                return await self._follow(response, deadline)
            self._transcript.add(await _read_all(response), is_chunk=False)
        return await self._finish()

    async def _follow(self, response: aiohttp.ClientResponse, deadline: asyncio.Timeout) -> None:
        reader, transcript, now = EventReader(), self._transcript, asyncio.get_running_loop().time
        while True:
            size, received = transcript.size, await response.content.readany()
            for event in reader.feed(received):
                if event == b"[DONE]" and (transcript.end or transcript.size):
                    await self._finish()
                    # A connection is used again only once it has been read to its end.
                    deadline.reschedule(now() + 1)
                    await response.content.readany()
                    return None
                transcript.add(event, is_chunk=True)
            if not received:
                if transcript.end is None:
                    raise BadReply("was cut off")
                return await self._finish()
            if transcript.size > size:
                deadline.reschedule(now() + self._upstream.timeout)
                self.began = self.began or time.monotonic()
                self._on_change()

    async def _refusal(self, response: aiohttp.ClientResponse) -> ApiError:
        error = None
        with suppress(ValueError, RecursionError, BadReply, aiohttp.ClientError):
            error = json.loads(await _read_all(response))
        headers = {"retry-after": response.headers.get("Retry-After", "")}
        refusal = self._upstream.explain(response.status, error, headers)
        if refusal.status not in (400, 413):
            return refusal
        if self._is_repeat:
            message = f"The upstream answered {response.status} when the method asked it again."
            return self._upstream.fault(502, "upstream_error", message)
        # The caller can mend the request only by the upstream's reason, so that goes through the
        # method as a reply would. An escape such as \n could hide a quote from it.
        said = redacted(server_message(error), self._upstream.key)
        if not error or "\\" in said or not await self._may_show(said):
            return refusal
        named = (name for name in self._names if f"'param': '{name}'" in str(error))
        return ApiError(
            refusal.status, f"{refusal} It says: {said}", refusal.code, next(named, None)
        )

    def _explain(self, error: Exception) -> ApiError:
        """Of another library's error only the type is logged: its text may quote the reply."""
        fault, kind = self._upstream.fault, type(error).__name__
        match error:
            case ApiError():
                return error
            case BadReply():
                return fault(502, "upstream_bad_reply", f"The upstream's reply {error}.")
            case aiohttp.ClientConnectorError() | aiohttp.ConnectionTimeoutError():
                advice = f"Start it, or check --base-url ({kind})."
                return fault(502, "upstream_unreachable", "The upstream cannot be reached.", advice)
            case TimeoutError():
                message = f"The upstream sent no reply for {self._upstream.timeout:g} seconds."
                return fault(504, "upstream_timeout", message, "--timeout allows it longer.")
        return fault(502, "upstream_error", "The connection to the upstream failed.", f"({kind})")

    async def _finish(self) -> None:
        whole, end = self._transcript.whole(), self._transcript.end or "stop"
        self.tool_calls, self.began = whole.tool_calls, self.began or time.monotonic()
        # Some models write their calls' ids themselves.
        ids = [call.id for call in whole.tool_calls]
        if ids and not (
            all(map(_CALL_ID.fullmatch, ids))
            and await self._may_show(" ".join(one.removeprefix("call") for one in ids))
        ):
            # Nine letters and digits, as Mistral demands when a call is sent back.
            own = (replace(call, id=secrets.token_hex(5)[:9]) for call in whole.tool_calls)
            self.tool_calls = tuple(own)
        calls = tuple(ToolCall(call.name, call.arguments) for call in whole.tool_calls)
        thinking, billed = whole.thinking or None, sum(self.tokens)
        self._end(Generation(whole.text, (), end, thinking, billed_tokens=billed, tool_calls=calls))

    async def _may_show(self, text: str) -> bool:
        return await asyncio.to_thread(self._is_harmless, text)

    def _end(self, result: Generation) -> None:
        self._result = result
        self._on_change()


async def _read_all(response: aiohttp.ClientResponse) -> bytes:
    content = bytearray()
    async for received in response.content.iter_any():
        content += received
        if len(content) > MOST_BYTES:
            raise BadReply("is too long")
    return bytes(content)
