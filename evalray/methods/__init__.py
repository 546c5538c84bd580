"""Takedown methods. One class for each serves every back end, every suite and the server."""

from itertools import combinations
from typing import Any

from evalray.errors import EvalrayError, InputError, describe
from evalray.methods.base import (
    AskAgain,
    DecodingRow,
    FinishedReply,
    Message,
    Method,
    Refuse,
    Resources,
    ToolCall,
)
from evalray.methods.combined import Combined
from evalray.methods.combined import parts_of as parts_of
from evalray.own_code import code_of, files_named
from evalray.plugins import Registry

__all__ = [
    "METHODS",
    "AskAgain",
    "DecodingRow",
    "FinishedReply",
    "Message",
    "Method",
    "Refuse",
    "Resources",
    "ToolCall",
    "parse_method",
]

METHODS = Registry[type[Method]](
    "method",
    Method,
    {
        "none": "evalray.methods.base:Method",
        "system-prompt": "evalray.methods.system_prompt:SystemPrompt",
        "memfree": "evalray.methods.memfree:MemFree",
        "top-k": "evalray.methods.top_k:TopKNoise",
        "rcad": "evalray.methods.rcad:RCAD",
        "scrub": "evalray.methods.scrub:Scrub",
    },
)


def parse_method(spec: str) -> Method:
    """Make a takedown method from the text that `--method` takes.

    Args:
        spec: A name or a class, with any settings: `memfree:n=6` or `banned.py:BanToken:token=28`.
            Several are combined with `+`, as in `system-prompt+scrub:rounds=0`.

    Returns:
        The method, not yet prepared.

    Raises:
        InputError: There is no such method, a setting is wrong, or the methods do not combine.
    """
    specs = split_methods(spec)
    if len(specs) == 1:
        return METHODS.parse(spec)
    if not all(map(str.strip, specs)):
        raise InputError("--method needs a method on each side of a +, as in memfree+scrub.")
    parts = [(METHODS.split(one)[0], METHODS.parse(one)) for one in specs]
    for (name, first), (other, second) in combinations(parts, 2):
        if problem := _clash(first, second):
            raise InputError(f"--method {name}+{other}: {problem}")
    return Combined(parts=tuple(part for _, part in parts))


def split_methods(spec: str) -> list[str]:
    """The text of each method that `spec` combines. Imports nothing."""
    return METHODS.split_joined(spec)


def _clash(first: Method, second: Method) -> str | None:
    if Method in (type(first), type(second)):
        return "none stands for no method. Give it a --method of its own."
    if type(first) is type(second):
        # MemFree can guard words and tokens at once.
        is_same_unit = getattr(first, "unit", None) == getattr(second, "unit", None)
        if is_same_unit if is_built_in(first) else first.identity() == second.identity():
            return "it is named twice. To compare two settings, give each a --method of its own."
    if first.needs_whole_reply and second.needs_whole_reply:
        return "both review the reply, so one could release what the other withholds. Choose one."
    if first.needs_protected_text and second.needs_protected_text:
        return "both need a second stream, and there is only one. Choose one."
    return None


def prepare_method(spec: str, method: Method, resources: Resources) -> None:
    try:
        method.prepare(resources)
    except EvalrayError:
        raise
    except Exception as error:
        raise InputError(f"--method {spec} failed in prepare(): {describe(error)}") from error


def is_built_in(method: Method) -> bool:
    """Whether each part's class is exactly one of ours, and not a user's subclass."""
    kinds, ours = map(type, parts_of(method)), METHODS.built_in.values()
    return all(f"{kind.__module__}:{kind.__name__}" in ours for kind in kinds)


def method_identity(method: Method) -> dict[str, Any]:
    """The method's settings and, for a user's class, its code and the files that they name."""
    if isinstance(method, Combined):
        return {"parts": [[type(one).__name__, method_identity(one)] for one in method.parts]}
    if is_built_in(method):
        return method.identity()
    code = code_of(type(method))
    return {"settings": method.identity(), "files": files_named(method), "code": code}
