"""An answer other than 200, in the shape that OpenAI's clients read."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS: Mapping[int, Mapping[str, str]] = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
}


class ApiError(Exception):
    """The message goes to the caller, so it holds no protected text, path or secret."""

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers = {**_HEADERS.get(status, {}), **(headers or {})}

    @classmethod
    def server_error(cls) -> "ApiError":
        return cls(500, "The server failed on this request. Its log says why.")

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        # As ASCII, since the message may quote half a surrogate pair.
        content = json.dumps(self.body())
        return Response(content, self.status, self.headers, "application/json")
