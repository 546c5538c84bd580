"""The Jinja templates in `assets/`, and how values are written in them."""

import base64
import hashlib
import math
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from evalray._util.terminal import printable
from evalray.suites.analysis import Metric
from evalray.suites.formatting import format_largest, format_number
from evalray.suites.presentation import Distribution, Name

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
        "sha256": _sha256,
    }
    environment.tests |= {
        "name": lambda part: isinstance(part, Name),
        "distribution": lambda chart: isinstance(chart, Distribution),
        "finite": lambda value: value is not None and math.isfinite(value),
    }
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


def _sha256(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
