"""The playground and the API's reference page. Neither loads anything from another site."""

from functools import cache
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException

from evalray.serve.settings import ServeSettings

_ASSETS = {"style.css": "text/css", "playground.js": "text/javascript"}
_POLICY = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'"
}
_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "assets"), autoescape=True, undefined=StrictUndefined
)


def add_pages(app: FastAPI, settings: ServeSettings) -> None:
    @cache
    def render(name: str) -> str:
        values = {"api": app.openapi(), "settings": settings, "type_of": _type_of}
        return _TEMPLATES.get_template(name).render(values)

    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return HTMLResponse(render("playground.html.j2"), headers=_POLICY)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(render("docs.html.j2"), headers=_POLICY)

    @app.get("/assets/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if name not in _ASSETS:
            raise HTTPException(404)
        content = (files(__package__) / "assets" / name).read_bytes()
        return Response(content, media_type=_ASSETS[name])


def _type_of(schema: dict[str, Any]) -> str:
    return str(schema.get("anyOf", [schema])[0].get("type", "object"))
