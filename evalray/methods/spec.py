"""`name:key=value,...` to a method, built-in or the user's."""

import hashlib
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from evalray.errors import EvalrayError, InputError, describe, did_you_mean
from evalray.methods.base import Method, Resources
from evalray.own_code import code_of, import_own, split_own
from evalray.plugins import build_from_spec

ENTRY_POINT_GROUP = "evalray.methods"
BUILT_IN = {
    "none": "evalray.methods.base:Method",
    "system-prompt": "evalray.methods.system_prompt:SystemPrompt",
    "memfree": "evalray.methods.memfree:MemFree",
    "top-k": "evalray.methods.top_k:TopKNoise",
    "rcad": "evalray.methods.rcad:RCAD",
}


def parse_method(spec: str) -> Method:
    known = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)} | BUILT_IN
    name, _, settings = spec.strip().partition(":")
    if name in known:
        target = known[name]
    elif own := split_own(spec):
        target, settings = own
    else:
        raise InputError(
            f"--method {spec}: there is no method '{name}'.{did_you_mean(name, known)} "
            f"Choose from {', '.join(known)}, or name your own class as module:Class."
        )
    return build_from_spec(_load_class(target, spec), settings, f"--method {spec}", "memfree:n=6")


def prepare_method(spec: str, method: Method, resources: Resources) -> None:
    try:
        method.prepare(resources)
    except EvalrayError:
        raise
    except Exception as error:
        raise InputError(f"--method {spec} failed in prepare(): {describe(error)}") from error


def method_identity(method: Method) -> dict[str, Any]:
    """The method's settings and, for a user's class, its code and the files that they name."""
    kind = type(method)
    if f"{kind.__module__}:{kind.__name__}" in BUILT_IN.values():
        return method.identity()
    files = {name: _content(value) for name, value in method if isinstance(value, str | Path)}
    return {"settings": method.identity(), "files": files, "code": code_of(kind)}


def _content(setting: str | Path) -> str | None:
    with suppress(OSError, ValueError):
        if Path(setting).is_file():
            with Path(setting).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _load_class(target: str, spec: str) -> type[Method]:
    where, _, name = target.rpartition(":")
    advice = (
        f"Built-in methods are {', '.join(BUILT_IN)}; your own is module:Class or "
        "path/to/file.py:Class."
    )
    kind = getattr(import_own(where, f"--method {spec}", advice), name, None)
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise InputError(
            f"--method {spec}: '{where}' has no class '{name}' that extends evalray.methods.Method."
        )
    return kind
