"""The settings in `name:key=value,...`, which is how methods and scorers are written."""

import re
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from evalray.errors import InputError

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
