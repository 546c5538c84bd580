"""The templates, and how values are written in them."""

import base64
import hashlib
import json
import math
import re
import shlex
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pydantic_core import to_jsonable_python

from evalray._util.terminal import printable
from evalray.report.html.charts import interval_axis, sketch
from evalray.report.html.scatter import scatter
from evalray.runs import Manifest
from evalray.runs.manifest import with_token_unit
from evalray.settings import flag_of
from evalray.suites import find_suite
from evalray.suites.analysis import Metric, format_largest, format_number
from evalray.suites.presentation import Distribution, Name

# The shell command that repeats a run.

# With these, a pasted command would reopen or replace the very run that it should repeat.
_ABOUT_THE_FOLDER = ("output", "overwrite", "retry_failed")
# An adapter's revision is "BASE+ADAPTER", and --revision names the adapter's.
_HUB_COMMIT = re.compile(r"(?:.+\+)?([0-9a-f]{40})")


def command_for(manifest: Manifest) -> str:
    """One flag a line, for each setting that is not at its default."""
    fields = find_suite(manifest.suite).settings.model_fields
    # A run that scores another's outputs has that one's settings on record too.
    is_scored = "scored_run" in manifest.input
    settings = {k: v for k, v in manifest.settings.items() if k in fields or not is_scored}
    if manifest.is_earlier and "method" in settings:
        settings["method"] = list(map(with_token_unit, settings["method"]))
    if "revision" in fields and (commit := _HUB_COMMIT.fullmatch(manifest.model_revision or "")):
        settings["revision"] = commit[1]
    lines = [f"evalray {manifest.suite}"]
    for name, value in settings.items():
        field = fields.get(name)
        # A default from a factory can differ between machines, so that setting is spelt out.
        fixed = field and not field.is_required() and not field.default_factory
        is_default = field and fixed and value == to_jsonable_python(field.default)
        if not is_default and name not in _ABOUT_THE_FOLDER:
            lines += _flags(name, value)
    return " \\\n  ".join(lines)


def as_texts(value: Any) -> list[str]:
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
    return [f"{flag_of(name)} {_quote(text)}" for text in as_texts(value)]


def _quote(text: str) -> str:
    if printable(text) == text:
        return shlex.quote(text)
    # Control characters would not survive the page and the clipboard; $'...' spells them out.
    raw = text.encode("utf-8", "surrogateescape")
    plain = set(range(32, 127)) - set(b"\\'!")
    return "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in raw) + "'"


_PACKAGE = "evalray.report"


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def asset(name: str) -> Markup:
    return Markup((files(_PACKAGE) / "assets" / name).read_text(encoding="utf-8"))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(_PACKAGE, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_defused,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": format_number,
        "largest": format_largest,
        "whole": "{:,.0f}".format,
        "brief": _brief,
        "share": lambda part, whole: f"{part / (whole or 1):.1%}",
        "scale": _scale,
        "setting": _setting,
        "command": command_for,
        "scatter": scatter,
        "sha256": _sha256,
    }
    environment.tests |= {
        "name": lambda part: isinstance(part, Name),
        "distribution": lambda chart: isinstance(chart, Distribution),
        "finite": lambda value: value is not None and math.isfinite(value),
    }
    environment.globals |= {"sketch": sketch, "interval_axis": interval_axis}
    return environment


def _defused(value: Any) -> Any:
    """Escaping stops markup; this stops the control characters that would reorder a line."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _brief(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:z.3g}"


def _scale(metric: Metric) -> str:
    low, high = metric.minimum, metric.maximum
    if low is None:
        return "any value" if high is None else f"up to {high:g}"
    return f"{low:g} or more" if high is None else f"{low:g} to {high:g}"


def _setting(value: Any) -> str:
    return "\n".join(as_texts(value)) or "–"


def _sha256(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
