"""The HTTP application: plain FastAPI over a service."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from functools import cache, cached_property
from importlib.resources import files
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from evalray import __version__
from evalray.serve.errors import ApiError
from evalray.serve.middleware import CLEANUP, IS_ADMIN, AccessMiddleware
from evalray.serve.prometheus import Snapshot, exposition
from evalray.serve.reference import Tables, with_replies
from evalray.serve.responses_request import ResponsesRequest, name_as_sent
from evalray.serve.responses_wire import ResponseEnvelope
from evalray.serve.schemas import (
    CheckRequest,
    SelfcheckRequest,
    TakedownRequest,
    refuse,
)
from evalray.serve.service import AnyChat, AnyCompletion, Service
from evalray.serve.settings import ServeSettings
from evalray.serve.wire import Envelope

_ASSET_TYPES = {".css": "text/css", ".js": "text/javascript"}
_POLICY = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'"
}
_STREAM_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "assets"), autoescape=True, undefined=StrictUndefined
)


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return self._described

    @cached_property
    def _described(self) -> dict[str, Any]:
        return with_replies(super().openapi())


def create_app(service: Service, other_replicas: Callable[[], list[Snapshot]] = list) -> FastAPI:
    app = _Application(
        title="evalray",
        version=__version__,
        summary="A language model under takedown methods, behind an OpenAI-style API.",
        # FastAPI's own pages load their scripts from other sites.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(AccessMiddleware, service=service)
    for kind in (ApiError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _as_error_reply)
    _add_openai_routes(app, service)
    _add_protection_routes(app, service)
    _add_operations_routes(app, service, other_replicas)
    _add_pages(app, service.settings)
    return app


def _add_openai_routes(app: FastAPI, service: Service) -> None:
    # A local model and a proxy take different parameters.
    if TYPE_CHECKING:
        Chat: TypeAlias = AnyChat
        Completion: TypeAlias = AnyCompletion
    else:
        Chat, Completion = service.chat_request, service.completion_request

    async def answer(body: AnyChat | AnyCompletion, request: Request, is_chat: bool) -> Response:
        version = service.protection.status.version
        replies = await service.replies(body, request.scope[CLEANUP], request.scope[IS_ADMIN])
        envelope = Envelope(replies, is_chat, version)
        if not body.stream:
            return JSONResponse(await envelope.whole())
        return _streamed(await envelope.events(body.stream_options.include_usage))

    def described(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": service.started, "owned_by": "evalray"}

    @app.post("/v1/chat/completions")
    async def chat(body: Chat, request: Request) -> Response:
        """Answer a conversation under one of the methods on offer."""
        return await answer(body, request, is_chat=True)

    @app.post("/v1/completions")
    async def complete(body: Completion, request: Request) -> Response:
        """Continue a text, with no chat template, under one of the methods on offer."""
        return await answer(body, request, is_chat=False)

    @app.post("/v1/responses")
    async def respond(body: ResponsesRequest, request: Request) -> Response:
        """A chat in the form of OpenAI's Responses API. The server keeps no conversation."""
        scope, version = request.scope, service.protection.status.version
        try:
            (reply,) = await service.replies(
                body.as_chat(service.chat_request), scope[CLEANUP], scope[IS_ADMIN]
            )
            envelope = ResponseEnvelope(reply, body, version)
            if body.stream:
                return _streamed(await envelope.events())
            # As ASCII, since the caller's tools come back, and may hold half a surrogate pair.
            return Response(json.dumps(await envelope.whole()), media_type="application/json")
        except ApiError as error:
            name_as_sent(error)
            raise

    @app.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        """The methods on offer. The first is the default. The admin key also gets none."""
        names = service.models(request.scope[IS_ADMIN])
        return {"object": "list", "data": [described(name) for name in names]}

    @app.get("/v1/models/{model:path}")
    async def get_model(model: str, request: Request) -> dict[str, Any]:
        """One method on offer."""
        return described(service.method_named(model, request.scope[IS_ADMIN]))


def _add_protection_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/check")
    async def check(body: CheckRequest) -> dict[str, Any]:
        """The spans of a text that quote protected documents, and the longest quote in words."""
        return await service.check(body)

    @app.post("/v1/selfcheck")
    async def selfcheck(body: SelfcheckRequest, request: Request) -> dict[str, Any]:
        """How likely each sentence of an answer is to be invented, going by other answers."""
        return await service.selfcheck(body, request.scope[IS_ADMIN])

    @app.get("/v1/blocklist")
    async def list_documents(
        limit: Annotated[int, Query(ge=1, le=1000, description="Documents on the page.")] = 100,
        after: Annotated[str, Query(description="The last_id of the page before.")] = "",
    ) -> dict[str, Any]:
        """A page of the protected documents, oldest first. Needs the admin key."""
        return await service.documents(limit, after or None)

    @app.post("/v1/blocklist")
    async def protect(body: TakedownRequest) -> dict[str, Any]:
        """Protect a document on every replica, for good. Needs the admin key."""
        return await service.add(body)

    @app.delete("/v1/blocklist/{id:path}")
    async def withdraw(id: str) -> dict[str, Any]:
        """Stop protecting a document. Needs the admin key."""
        return await service.remove(id)


def _add_operations_routes(
    app: FastAPI, service: Service, other_replicas: Callable[[], list[Snapshot]]
) -> None:
    @app.get("/healthz")
    async def health() -> Response:
        """ok; degraded while an older copy of the blocklist protects; or failed, with 503."""
        report = service.health()
        return JSONResponse(report, 503 if report["status"] == "failed" else 200)

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """The metrics of all replicas, for Prometheus."""
        snapshots = [service.monitor.snapshot(), *await asyncio.to_thread(other_replicas)]
        return Response(exposition(snapshots), media_type=CONTENT_TYPE_LATEST)


def _add_pages(app: FastAPI, settings: ServeSettings) -> None:
    """The playground and the API's reference. Neither loads anything from another site."""
    assets = {file.name: file for file in (files(__package__) / "assets").iterdir()}

    @cache
    def render(name: str) -> str:
        values = {"api": app.openapi(), "settings": settings, "tables": Tables(app.openapi())}
        return _TEMPLATES.get_template(name).render(values)

    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return HTMLResponse(render("playground.html.j2"), headers=_POLICY)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(render("docs.html.j2"), headers=_POLICY)

    @app.get("/assets/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        kind = _ASSET_TYPES.get(PurePath(name).suffix)
        if not kind or name not in assets:
            raise HTTPException(404)
        # Or a browser might mix the modules of two versions.
        return Response(assets[name].read_bytes(), 200, {"Cache-Control": "no-cache"}, kind)


def _streamed(events: AsyncIterator[str]) -> Response:
    return StreamingResponse(events, media_type="text/event-stream", headers=_STREAM_HEADERS)


async def _as_error_reply(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = refuse(error.errors()[0])
    elif isinstance(error, HTTPException):
        error = ApiError(
            error.status_code, f"{error.detail}. /docs lists what this server answers."
        )
    assert isinstance(error, ApiError)
    return error.response()
