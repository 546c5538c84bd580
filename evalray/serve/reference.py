"""The API's description: OpenAPI with every reply in it, and its fields as the page lists them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from evalray.serve import reply_schemas as replies
from evalray.serve.middleware import PUBLIC

Json = dict[str, Any]
_WHOLE, _STREAMED = "application/json", "text/event-stream"
_REFERENCE = "#/components/schemas/{model}"
# By the name of the route. A stream's schema is that of one event's data.
_REPLIES: Mapping[str, Mapping[str, type[BaseModel]]] = {
    "chat": {_WHOLE: replies.ChatReply, _STREAMED: replies.ChatChunk},
    "complete": {_WHOLE: replies.TextReply, _STREAMED: replies.TextChunk},
    "respond": {_WHOLE: replies.ResponseReply, _STREAMED: replies.ResponseEvent},
    "list_models": {_WHOLE: replies.ModelList},
    "get_model": {_WHOLE: replies.OfferedModel},
    "check": {_WHOLE: replies.CheckReply},
    "selfcheck": {_WHOLE: replies.SelfcheckReply},
    "list_documents": {_WHOLE: replies.DocumentList},
    "protect": {_WHOLE: replies.TakedownReply},
    "withdraw": {_WHOLE: replies.WithdrawalReply},
    "health": {_WHOLE: replies.Health},
    "metrics": {},
}


def with_replies(api: Json) -> Json:
    """FastAPI can name only one schema for a status, and a reply may be whole or streamed."""
    models = [one for own in _REPLIES.values() for one in own.values()]
    models.append(replies.ErrorReply)
    _, schemas = models_json_schema(
        [(one, "validation") for one in models], ref_template=_REFERENCE
    )
    api["components"]["schemas"] |= schemas["$defs"]
    api["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    error = _answer("An error.", {_WHOLE: replies.ErrorReply})
    for path, operations in api["paths"].items():
        for operation in operations.values():
            own = _answer("The reply.", _REPLIES[operation["operationId"]])
            own["content"] = own["content"] or {"text/plain": {"schema": {"type": "string"}}}
            operation["responses"] = {"200": own, "4XX": error, "5XX": error}
            operation["security"] = [] if path in PUBLIC else [{"key": []}]
            if path == "/healthz":
                operation["responses"]["503"] = own | {"description": "The replica has failed."}
    # FastAPI's own errors, which this server never sends.
    for name in ("HTTPValidationError", "ValidationError"):
        api["components"]["schemas"].pop(name, None)
    return api


def _answer(description: str, models: Mapping[str, type[BaseModel]]) -> Json:
    content = {
        kind: {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}
        for kind, model in models.items()
    }
    return {"description": description, "content": content}


@dataclass(frozen=True)
class Row:
    # The names of the objects that hold the field, and its own.
    path: tuple[str, ...]
    type: str
    is_required: bool
    default: str
    meaning: str


@dataclass(frozen=True)
class Tables:
    """Reads an OpenAPI description for the API page."""

    api: Json

    def resolved(self, schema: Json) -> Json:
        name = schema.get("$ref", "").rpartition("/")[2]
        return self.api["components"]["schemas"][name] if name else schema

    def parameters(self, operation: Json) -> list[Row]:
        return [
            self._row((one["name"],), one["schema"], one["required"])
            for one in operation.get("parameters", ())
            if one["in"] == "query"
        ]

    def fields(self, schema: Json, deep: bool = True, path: tuple[str, ...] = ()) -> Iterator[Row]:
        """Required fields come first. Each is followed by its own fields, if `deep`."""
        schema = self.resolved(schema)
        own, required = schema.get("properties", {}), schema.get("required", ())
        for name in dict.fromkeys([*required, *own]):
            yield self._row((*path, name), own[name], name in required)
            for kind in self._kinds(own[name]) if deep else ():
                held = f"{name}[]" if "items" in kind else name
                yield from self.fields(kind.get("items", kind), deep, (*path, held))

    def _row(self, path: tuple[str, ...], schema: Json, is_required: bool) -> Row:
        # Null stands for a field that is left out, unless the field is always there.
        kinds = [one for one in self._kinds(schema) if is_required or one.get("type") != "null"]
        names = dict.fromkeys(name for kind in kinds for name in _type_names(kind))
        default = schema.get("default")
        shown = json.dumps(default) if isinstance(default, int | float) else ""
        return Row(path, " or ".join(names), is_required, shown, schema.get("description", ""))

    def _kinds(self, schema: Json) -> list[Json]:
        return [self.resolved(one) for one in schema.get("anyOf", [schema])]


def _type_names(schema: Json) -> list[str]:
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return [json.dumps(value) for value in values]
    kind = schema.get("type", "object")
    return kind if isinstance(kind, list) else [kind]
