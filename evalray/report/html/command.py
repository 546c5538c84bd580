"""A run's settings as they are typed, and the shell command that repeats the run."""

import json
import re
import shlex
from typing import Any

from pydantic_core import to_jsonable_python

from evalray._util.terminal import printable
from evalray.runs import Manifest
from evalray.runs.manifest import with_token_unit
from evalray.settings import flag_of
from evalray.suites import suite_of

# With these, a pasted command would reopen, replace or copy a run, and not repeat this one.
_ABOUT_THE_FOLDER = ("output", "overwrite", "retry_failed", "reuse")
# An adapter's revision is "BASE+ADAPTER", and --revision names the adapter's.
_HUB_COMMIT = re.compile(r"(?:.+\+)?([0-9a-f]{40})")


def command_for(manifest: Manifest) -> str:
    """One flag a line, for each setting that is not at its default."""
    fields = suite_of(manifest).settings.model_fields
    # A run that scores another's outputs has that one's settings on record too.
    is_scored = "scored_run" in manifest.input
    settings = {k: v for k, v in manifest.settings.items() if k in fields or not is_scored}
    if manifest.is_earlier and "method" in settings:
        settings["method"] = list(map(with_token_unit, settings["method"]))
    if "revision" in fields and (commit := _HUB_COMMIT.fullmatch(manifest.model_revision or "")):
        settings["revision"] = commit[1]
    lines = [f"evalray {suite_of(manifest).command}"]
    for name, value in settings.items():
        field = fields.get(name)
        # A default from a factory can differ between machines, so that setting is spelt out.
        fixed = field and not field.is_required() and not field.default_factory
        is_default = field and fixed and value == to_jsonable_python(field.default)
        if not is_default and name not in _ABOUT_THE_FOLDER:
            lines += _flags(name, value)
    return " \\\n  ".join(lines)


def format_setting(value: Any) -> str:
    return "\n".join(_as_texts(value)) or "–"


def _as_texts(value: Any) -> list[str]:
    """A setting as it is typed: one text for each use of its flag."""
    if isinstance(value, dict):
        return [f"{key}={_as_text(item)}" for key, item in value.items()]
    return (
        [] if value is None else list(map(_as_text, value if isinstance(value, list) else [value]))
    )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _flags(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag_of(name if value else f"no_{name}")]
    return [f"{flag_of(name)} {_quote(text)}" for text in _as_texts(value)]


def _quote(text: str) -> str:
    if printable(text) == text:
        return shlex.quote(text)
    # Control characters would not survive the page and the clipboard; $'...' spells them out.
    raw = text.encode("utf-8", "surrogateescape")
    plain = set(range(32, 127)) - set(b"\\'!")
    return "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in raw) + "'"
