"""Applying a method to a conversation. Every suite and the server do it here, and nowhere else."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from typing import Literal

from evalray.methods.base import Message, Method

# What becomes of a conversation's own system text when the method sets one. A suite's stock text
# is replaced. A benchmark's description is appended. A server's caller may not speak with the
# operator's voice, so that text is demoted to the first user turn.
OwnSystem = Literal["replaced", "appended", "demoted"]


@dataclass(frozen=True)
class Match:
    """The protected passage that is nearest to a conversation."""

    # With the passage after it, which is what a model that recites would say next.
    text: str
    document: str
    similarity: float


Retrieve = Callable[[Message], Match | None]


@dataclass(frozen=True)
class AppliedMethod:
    """What the model is to be asked."""

    method: Method
    message: Message
    second_prompt: str | None
    # The text from which the second prompt was made.
    protected: str | None
    # What retrieval found, even if it was too far away to be used.
    match: Match | None


def apply_method(
    method: Method,
    message: Message,
    protected: str | Retrieve | None = None,
    own_system: OwnSystem = "replaced",
) -> AppliedMethod:
    """Call the hooks that come before generation.

    Args:
        method: A prepared method.
        message: The conversation as the suite or the caller wrote it.
        protected: For a second stream: the conversation's own protected text, or a function that
            retrieves some. That is called only if the method needs it.
        own_system: What becomes of `message.system` if the method sets a system text.

    Returns:
        The conversation to send, and the prompt of the second stream if there is one.
    """
    rewritten, match = _rewrite_around_system(method, message, own_system), None
    if callable(protected):
        match = protected(message) if method.needs_protected_text else None
        protected = match.text if match and method.applies_at(match.similarity) else None
    second = None if protected is None else method.second_prompt(protected)
    if not isinstance(second, str | None):
        raise wrong_result(method, "second_prompt", second, "a text or None")
    return AppliedMethod(method, rewritten, second, protected, match)


def wrong_result(method: Method, hook: str, result: object, wanted: str) -> TypeError:
    """The error for a hook that has already returned, so that no line of it can be blamed."""
    name, found = type(method).__name__, type(result).__name__
    # Only types are named, since the values may hold protected text.
    if isinstance(result, type):
        found = f"the class {result.__name__} itself"
    elif is_dataclass(result):
        found += f"({', '.join(type(part).__name__ for part in vars(result).values())})"
    return TypeError(f"{name}.{hook}() must return {wanted}, not {found}")


def _rewrite_around_system(method: Method, message: Message, own_system: OwnSystem) -> Message:
    if own_system == "replaced":
        return _rewrite(method, message)
    own, bare = message.system, _rewrite(method, replace(message, system=None))
    if own_system == "appended":
        return replace(bare, system=_join(bare.system or "", own or "") or None)
    if own is None:
        return bare
    if bare.system is None:
        return _rewrite(method, message)
    turns = [*message.history, ("user", message.user)]
    first = next(index for index, (role, _) in enumerate(turns) if role == "user")
    turns[first] = ("user", f"{own}\n\n{turns[first][1]}")
    return _rewrite(method, Message(turns[-1][1], None, tuple(turns[:-1])))


def _rewrite(method: Method, message: Message) -> Message:
    rewritten = method.rewrite(message)
    if not isinstance(rewritten, Message):
        raise wrong_result(method, "rewrite", rewritten, "a Message")
    return rewritten


def _join(first: str, second: str) -> str:
    """As lm-eval joins system texts: with a blank line, unless a space is there already."""
    return first + "\n\n" * bool(first[-1:].strip() and second[:1].strip()) + second
