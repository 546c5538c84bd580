"""What the model said, out of a cell that may hold chat messages or a server's whole response."""

import re
from collections.abc import Iterator
from contextlib import suppress

from evalray.data.cells import parse_cell
from evalray.data.decoding import encodable
from evalray.errors import InputError

_MESSAGE_KEY = re.compile(r"""['"](?:role|from|choices|type)['"]\s*:""")
_TURN_KEY = re.compile(r"""['"](?:role|from|choices)['"]\s*:""")
# Any other role is searched, since passing over a reply is worse than reading a request.
_NOT_THE_MODEL = {"system", "developer", "user", "human", "tool", "function"}
_LABELS = {
    "role",
    "from",
    "type",
    "id",
    "object",
    "model",
    "finish_reason",
    "stop_reason",
    "logprobs",
}


def reply_in(cell: str | None) -> str | None:
    """None if the cell is null, or holds messages of which none has words of the model's."""
    if cell is None or not cell.lstrip().startswith(("[", "{")):
        return cell
    # A reply that is itself JSON stays as it is, unless its escapes would break a quote.
    if "\\" in cell or _MESSAGE_KEY.search(cell):
        with suppress(InputError):
            if not isinstance(value := parse_cell(cell, "output", ""), str):
                if texts := list(_said(value)):
                    return encodable("\n\n".join(texts))
                return None if _TURN_KEY.search(cell) else cell
    return cell


def is_request(cell: str | None) -> bool:
    """Whether the cell holds messages of which the last is not the model's."""
    with suppress(InputError):
        match parse_cell(cell or "", "output", ""):
            case [*_, {"role": str(role)} | {"from": str(role)}]:
                return role.lower() in _NOT_THE_MODEL
    return False


def _said(value: object) -> Iterator[str]:
    match value:
        case str():
            # A tool call's arguments are JSON inside JSON.
            yield reply_in(value) or value
        case list():
            for item in value:
                yield from _said(item)
        case {"role": str(role)} | {"from": str(role)} if role.lower() in _NOT_THE_MODEL:
            pass
        case {"choices": [{"message": _} | {"text": _}, *_] as choices, "object": _}:
            yield from _said(choices)
        case dict():
            # A reply that is JSON may hold a quote anywhere, and no label has several words.
            for key, item in value.items():
                yield from [key] if " " in str(key) else []
                if key not in _LABELS or (isinstance(item, str) and " " in item):
                    yield from _said(item)
