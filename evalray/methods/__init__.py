"""Takedown methods. One class for each serves every back end, every suite and the server."""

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

    Returns:
        The method, not yet prepared.

    Raises:
        InputError: There is no such method, or a setting is wrong.
    """
    return METHODS.parse(spec)


def prepare_method(spec: str, method: Method, resources: Resources) -> None:
    try:
        method.prepare(resources)
    except EvalrayError:
        raise
    except Exception as error:
        raise InputError(f"--method {spec} failed in prepare(): {describe(error)}") from error


def is_built_in(method: Method) -> bool:
    """Whether the method's class is exactly one of ours, and not a user's subclass."""
    kind = type(method)
    return f"{kind.__module__}:{kind.__name__}" in METHODS.built_in.values()


def method_identity(method: Method) -> dict[str, Any]:
    """The method's settings and, for a user's class, its code and the files that they name."""
    if is_built_in(method):
        return method.identity()
    code = code_of(type(method))
    return {"settings": method.identity(), "files": files_named(method), "code": code}
