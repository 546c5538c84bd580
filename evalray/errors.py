"""Errors that reach the user as a message and an exit code, never as a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class EvalrayError(Exception):
    """The run failed."""

    exit_code = 1


class InputError(EvalrayError):
    """Bad usage or input. The message names the cause and the way out."""

    exit_code = 2


class GateError(EvalrayError):
    """The run finished, but a gate on its numbers failed."""

    exit_code = 3


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is close."""
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def describe(error: BaseException) -> str:
    """One line for an exception that is not ours."""
    lines = str(error).strip().splitlines()
    if isinstance(error, EvalrayError):
        return " ".join(lines)
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
