"""A cell that holds chat messages, as OpenAI's API or ShareGPT spells them."""

import re
from typing import NamedTuple

from evalray.data.cells import parse_cell
from evalray.data.decoding import encodable
from evalray.data.layouts import Field
from evalray.errors import InputError

MESSAGES = Field("messages", ("conversations", "conversation"), chat=True)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
}
_START = re.compile(r"\s*\[\s*\{")
_KEYS = [re.compile(rf"""['"](?:{names})['"]\s*:""") for names in ("role|from", "content|value")]


class Turn(NamedTuple):
    role: str
    content: str


def is_chat(cell: str) -> bool:
    return bool(_START.match(cell)) and all(key.search(cell) for key in _KEYS)


def turns_in(cell: str | None, field: str, origin: str) -> list[Turn]:
    """Empty if the cell is plain text. Only the first can be the system's."""
    if not cell or not is_chat(cell):
        return []
    if not isinstance(items := parse_cell(cell, field, origin), list):
        raise InputError(f"{origin}: '{field}' is not a whole list of messages. Write it as JSON.")
    return [
        _turn(item, f"{origin}: message {number} of '{field}'", is_first=number == 1)
        for number, item in enumerate(items, 1)
    ]


def _turn(item: object, place: str, is_first: bool) -> Turn:
    match item:
        case {"role": name, "content": content} | {"from": name, "value": content}:
            role = _ROLES.get(str(name).lower())
        case _:
            raise InputError(f'{place} should look like {{"role": "user", "content": "..."}}.')
    if role is None or (role == "system" and not is_first):
        raise InputError(
            f"{place} has the role {str(name)[:40]!r}. Use user and assistant, and system for the "
            "first message alone."
        )
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{place} holds something other than text. Mend or remove that row.")
    return Turn(role, encodable("\n".join(map(str, texts))))
