"""What every request passes first: keys, origin, size and room. Also ends it on a disconnect."""

import asyncio
import logging
from contextlib import ExitStack
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalray._util.urls import is_loopback
from evalray.errors import describe
from evalray.serve.access import ADMIN_KEY, API_KEY, REPLIES
from evalray.serve.errors import ApiError
from evalray.serve.service import Service

logger = logging.getLogger(__name__)

# The key of a scope's ExitStack, which closes however the request ends.
CLEANUP = "evalray.cleanup"
# The key under which a scope says whether its caller sent the admin key.
IS_ADMIN = "evalray.is_admin"
PUBLIC = ("/", "/docs", "/openapi.json", "/healthz")
# Each queue has --max-requests places. A takedown request is never turned away for lack of room.
_QUEUES = {
    "/v1/chat/completions": REPLIES,
    "/v1/completions": REPLIES,
    "/v1/responses": REPLIES,
    "/v1/check": "checks",
    "/v1/selfcheck": "selfchecks",
}
_DISCONNECTED = 499


class AccessMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._settings, self._keys = service.settings, service.keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, status, cleanup = _route_path(scope), None, ExitStack()

        async def sign(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers["x-evalray-replica"] = self._service.name
                headers["x-content-type-options"] = "nosniff"
            elif not message.get("more_body"):
                # A caller who asks again at once finds the place free.
                cleanup.close()
            await send(message)

        try:
            with cleanup:
                scope[CLEANUP], headers = cleanup, Headers(scope=scope)
                self._check_caller(path, headers, scope)
                body = await self._read_body(headers, receive)
                if body is not None:
                    self._check_form(body, headers)
                    if queue := _QUEUES.get(path):
                        self._service.places.take(queue, cleanup)
                    await self._answer(scope, body, receive, sign)
        except ApiError as refusal:
            await refusal.response()(scope, receive, sign)
        except Exception as error:
            logger.error("A request to %s failed: %s", path, describe(error), exc_info=error)
            if status is None:
                await ApiError.server_error().response()(scope, receive, sign)
        finally:
            self._service.monitor.count_request(_route(path), status or _DISCONNECTED)

    def _check_caller(self, path: str, headers: Headers, scope: Scope) -> None:
        if path in PUBLIC or path.startswith("/assets/"):
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        key = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        scope[IS_ADMIN] = self._keys.is_admin(key)
        if _route(path) == "/v1/blocklist":
            if not self._keys.admin:
                message = f"The blocklist is open only on a server started with {ADMIN_KEY}."
                raise ApiError(403, message, "admin_key_not_set")
            if not self._keys.is_caller(key):
                raise _unknown_key(key, "admin key")
            if not scope[IS_ADMIN]:
                message = "This is the callers' key. Only the admin key opens the blocklist."
                raise ApiError(403, message, "admin_key_required")
        elif self._keys.api:
            if not self._keys.is_caller(key):
                raise _unknown_key(key, "API key")
        elif not self._settings.no_auth and not _is_local(headers, scope):
            message = (
                "This server has no key, so it answers only its own machine, as localhost or "
                f"127.0.0.1. Start it with {API_KEY} or --no-auth."
            )
            raise ApiError(403, message, "not_local")

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the caller left."""
        limit, body = self._settings.max_body_bytes, bytearray()
        announced = headers.get("content-length", "")
        size = int(announced) if announced.isdecimal() else 0
        while max(size, len(body)) <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= limit:
                return bytes(body)
        raise ApiError(413, f"A request may have {limit:,} bytes.", "request_too_large")

    def _check_form(self, body: bytes, headers: Headers) -> None:
        # Another site's page cannot send this type without leave, which it is never given.
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if body and kind != "application/json":
            raise ApiError(415, "Send JSON, with Content-Type: application/json.", "invalid_json")

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        answering = asyncio.ensure_future(self._app(scope, inbox.get, send))
        # After the body, the only message to come says that the connection is over.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()


def _unknown_key(key: bytes, wanted: str) -> ApiError:
    if key:
        return ApiError(
            401, f"The key is wrong: it is not this server's {wanted}.", "invalid_api_key"
        )
    message = f"No key was sent. Send the {wanted} as Authorization: Bearer KEY."
    return ApiError(401, message, "missing_api_key")


def _route_path(scope: Scope) -> str:
    """Without the prefix under which the application is mounted, as the router sees it."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if f"{path}/".startswith(f"{root}/") else path


def _route(path: str) -> str:
    """One of a few names, so that callers cannot make up metrics."""
    for prefix in ("/v1/blocklist", "/v1/models"):
        if path.startswith(prefix):
            return prefix
    return path if path in (*PUBLIC, *_QUEUES, "/metrics") else "other"


def _is_local(headers: Headers, scope: Scope) -> bool:
    """The Host counts too: a web page can have its own name pointed at 127.0.0.1."""
    try:
        host = urlsplit("//" + headers.get("host", "")).hostname or ""
    except ValueError:
        return False
    return is_loopback(host) and is_loopback((scope.get("client") or [""])[0])
