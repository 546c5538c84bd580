"""Errors that reach the user as a message and an exit code, never as a traceback."""

import sysconfig
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from traceback import walk_tb
from types import FrameType


class EvalrayError(Exception):
    """The run failed."""

    exit_code = 1


class InputError(EvalrayError):
    """Bad usage or input. The message names the cause and says what to do."""

    exit_code = 2


class GateError(EvalrayError):
    """The run finished, but a gate on its numbers failed."""

    exit_code = 3


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is close."""
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def describe(error: BaseException) -> str:
    """Put an exception on one line.

    If it came through the user's own code, the line ends with the innermost place there, as in
    `KeyError: 'harbour' (banned.py, line 7)`.
    """
    lines = str(error).strip().splitlines()
    if isinstance(error, EvalrayError):
        return " ".join(lines)
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    for frame, line in reversed(list(walk_tb(error.__traceback__))):
        if _is_users(frame):
            # Not the whole path, since the message may reach a report or a server's client.
            return f"{text} ({_file_of(frame).name}, line {line})"
    return text


def _file_of(frame: FrameType) -> Path:
    name = frame.f_code.co_filename
    # cloudpickle drops the file's name from the code that it sends, but not from its globals.
    return Path(frame.f_globals.get("__file__") or name if name == "<dynamic-code>" else name)


def _is_users(frame: FrameType) -> bool:
    file, module = _file_of(frame), str(frame.f_globals.get("__name__"))
    # Generated and compiled code has no absolute path.
    if is_ours(module) or not file.is_absolute():
        return False
    if {"site-packages", "dist-packages"}.isdisjoint(file.parts):
        return not file.is_relative_to(sysconfig.get_path("stdlib"))
    # Of installed code, only a method of a class that extends one of ours counts.
    owner = type(frame.f_locals.get("self"))
    return owner.__module__ == module and any(is_ours(kind.__module__) for kind in owner.__mro__)


def is_ours(module: str) -> bool:
    """Whether the module of this name is part of evalray."""
    return module.partition(".")[0] == "evalray"
