"""Cells that hold a list, an object or chat messages, as JSON, Python or NumPy prints them."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from evalray.data.decoding import encodable
from evalray.data.layouts import Field, further_key
from evalray.data.source import check_nesting
from evalray.errors import InputError

# Trying again from each escaped quote of a string that never ends would take quadratic time.
_STRING = r"""(?<!\\)(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
# NumPy prints a list without commas, and as array([...], dtype=object) inside an object.
_NUMPY = re.compile(
    rf"""({_STRING})(\s+(?=['"]))?|\barray(?=\()"""
    r"""|,\s*dtype=[^)]{0,200}+(?=\))|((?<=\d)\s+(?=\d)|(?<=\})\s+(?=\{))""",
    re.DOTALL,
)
_WHOLE_NUMBER = re.compile(r"-?[0-9]+\.0+")
_SENTENCE_END = re.compile(r"""[.!?…。！？]['"’”)]?$""")
_BROKEN_LIST = re.compile(r"""\[\s*(\{\s*)?['"].*['"]\s*,\s*['"]|\{\s*['"]\w+['"]\s*:""", re.DOTALL)
# Chat messages, as OpenAI's API or ShareGPT spells them.
MESSAGES = Field("messages", ("conversations", "conversation"), chat=True)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
}
_CHAT_START = re.compile(r"\s*\[\s*\{")
_CHAT_KEYS = [
    re.compile(rf"""['"](?:{names})['"]\s*:""") for names in ("role|from", "content|value")
]


def parse_cell(cell: str | None, field: str, origin: str) -> object:
    """The list or object that the cell spells, as JSON or as Python prints it; else its text."""
    text = (cell or "").strip()
    if not text.startswith(("[", "{")):
        return cell
    if (value := _spelt(text)) is not None:
        check_nesting(value, field, origin)
        return value
    if _BROKEN_LIST.match(text):
        raise InputError(
            f"{origin}: '{field}' begins like a list or an object, but is not a whole one. "
            'Write it as JSON, as in ["first", "second"].'
        )
    return cell


def texts_in(value: object, keys: Sequence[str], field: str, origin: str) -> list[str]:
    """Collect the texts that are not blank. In an object, look under the first of `keys` found."""
    if isinstance(value, dict):
        key = next((key for key in keys if key in value), None)
        if key is None:
            raise InputError(
                f"{origin}: '{field}' holds an object with the keys {', '.join(map(str, value))}. "
                f"Put the text under '{keys[0]}', or name another column with --column "
                f"{field}=NAME."
            )
        value = value[key]
        return texts_in(value, keys, field, origin)
    if isinstance(value, list | tuple):
        return [text for item in value for text in texts_in(item, keys, field, origin)]
    text = scalar_text(value)
    return [text] if text else []


def scalar_text(value: object) -> str:
    if isinstance(value, float):
        value = None if value != value else int(value) if value.is_integer() else value
    # An escape inside a cell may spell a lone surrogate.
    return encodable("" if value is None else str(value).strip())


def further_cells(cells: dict[str, object], names: Iterable[str], origin: str) -> dict[str, str]:
    """Take the further cells out of a record, and return those that are not blank."""
    texts = {}
    for name in names:
        cell = cells.pop(further_key(name), None)
        if isinstance(cell, str) and cell.lstrip().startswith("["):
            spelt = _spelt(cell.strip())
            cell = cell if spelt is None else spelt
        check_nesting(cell, name, origin)
        if text := _readable(cell):
            texts[name] = text
    return texts


def _readable(value: object) -> str:
    """As a person would write it in a prompt."""
    match value:
        case bytes():
            return value.decode(errors="replace").strip()
        case {"name": name, **others} if not others:
            return _readable(name)
        case dict():
            texts = {scalar_text(key): _readable(item) for key, item in value.items()}
            return "; ".join(f"{key}: {text}" for key, text in texts.items() if text)
        case list() | tuple():
            items = list(filter(None, map(_readable, value)))
            if all(map(_SENTENCE_END.search, items)):
                return " ".join(items)
            return ("; " if any("," in item for item in items) else ", ").join(items)
        case _:
            return scalar_text(value)


def without_zero_decimals(cell: str) -> str:
    """pandas writes 1 as 1.0 in a column with gaps, and a spreadsheet may show 1.00."""
    return cell.partition(".")[0] if _WHOLE_NUMBER.fullmatch(cell) else cell


def _spelt(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    # Python would read [1,000] as 1 and 0.
    if re.fullmatch(r"\[[\d,]+\]", text):
        return None
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(_NUMPY.sub(_as_python, text))
        if isinstance(value, list | dict) and value != [...]:
            return value
    return None


def _as_python(found: re.Match[str]) -> str:
    return (found[1] or "") + ("," if found[2] or found[3] else "")


class Turn(NamedTuple):
    role: str
    content: str


def is_chat(cell: str) -> bool:
    return bool(_CHAT_START.match(cell)) and all(key.search(cell) for key in _CHAT_KEYS)


def turns_in(cell: str | None, field: str, origin: str) -> list[Turn]:
    """Return the cell's chat messages, or none if it is plain text."""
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
