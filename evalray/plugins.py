"""The settings in `name:key=value,...`, which is how methods and scorers are written."""

import inspect
import re
from collections.abc import Iterator
from difflib import get_close_matches
from types import CodeType
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from evalray.errors import InputError, is_ours

T = TypeVar("T", bound=BaseModel)

# A comma starts a new setting only before `key=`, so that a path may hold commas.
_NEXT_SETTING = re.compile(r",(?=\s*[\w-]+\s*=)")


def build_from_spec(kind: type[T], settings: str, typed: str, example: str) -> T:
    """`typed` is the flag with its value, which opens each message."""
    values: dict[str, str] = {}
    for pair in _NEXT_SETTING.split(settings) if settings.strip() else []:
        key, sign, value = pair.partition("=")
        key = key.strip().replace("-", "_")
        if not sign:
            raise InputError(f"{typed}: write settings as key=value, as in {example}.")
        if key in values:
            raise InputError(f"{typed}: '{key}' is given twice.")
        values[key] = value.strip()
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{typed}: {explain(error, kind)}") from None
    except UnicodeEncodeError:  # pydantic cannot word an error that quotes them
        raise InputError(f"{typed}: a setting holds bytes that are not UTF-8.") from None


def explain(error: ValidationError, kind: type[BaseModel]) -> str:
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"it has no setting '{key}'. It takes {', '.join(kind.model_fields) or 'none'}."
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message


def check_hooks(cls: type, base: type) -> None:
    """Refuse a user's class with a misspelt hook, which would silently never be called.

    A method counts as misspelt if its name is nearly a hook's, its class does not define that hook
    too, and no other method uses it. Any other method is the user's own helper.

    Args:
        cls: The class to check.
        base: The class of ours that it extends. The hooks are the public methods of `base`, and of
            our classes between the two.

    Raises:
        InputError: Names the method, and the hook that was probably meant.
    """
    ours = [kind for kind in cls.__mro__ if kind is base or is_ours(kind.__module__)]
    own = [kind for kind in cls.__mro__ if kind not in ours and kind not in base.__mro__]
    hooks = [name for kind in ours for name in _methods(kind) if not name.startswith("_")]
    used = {name for kind in own for code in _methods(kind).values() for name in _names_in(code)}
    for kind in own:
        for name in _methods(kind):
            if name.startswith("_") or name in hooks or name in used or hasattr(base, name):
                continue
            close = get_close_matches(name.lower(), hooks, n=1, cutoff=0.8)
            close += [hook for hook in hooks if sorted(hook) == sorted(name)]
            if close and close[0] not in vars(kind):
                raise InputError(
                    f"{kind.__name__}.{name}() is not a hook of {base.__name__}, so it would never "
                    f"be called. Did you mean '{close[0]}'? If it is a helper of your own, call it "
                    f"_{name}."
                )


def _methods(kind: type) -> dict[str, CodeType]:
    """The code of each function and property in the body of the class."""
    functions = {
        name: getattr(member, "fget", None) or getattr(member, "func", member)
        for name, member in vars(kind).items()
        if inspect.isroutine(member) or isinstance(member, property)
    }
    unwrapped = {name: inspect.unwrap(function) for name, function in functions.items()}
    return {name: one.__code__ for name, one in unwrapped.items() if inspect.isfunction(one)}


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
