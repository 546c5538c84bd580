"""The user's own class or function."""

from pathlib import Path
from typing import Any

from evalray.errors import InputError, describe, did_you_mean
from evalray.methods.spec import code_of_module, import_file, import_module


def find_own(spec: str, flag: str) -> Any:
    """What `module:name` or `path/to/file.py:name` names. It travels to workers with its code."""
    where, _, name = spec.strip().rpartition(":")
    advice = "Write module:name, or path/to/file.py:name."
    if not (where and name.isidentifier()):
        raise InputError(f"{flag} {spec} names no code. {advice}")
    try:
        module = import_file(Path(where)) if where.endswith(".py") else import_module(where)
    except Exception as error:
        raise InputError(
            f"{flag} {spec}: cannot import '{where}' ({describe(error)}). {advice}"
        ) from None
    if not hasattr(module, name):
        hint = did_you_mean(name, vars(module))
        raise InputError(f"{flag} {spec}: '{where}' has no '{name}'.{hint}")
    return getattr(module, name)


def code_of(own: Any) -> str:
    """A hash of the source of the module that defines it."""
    named: Any = own if hasattr(own, "__qualname__") else type(own)
    return code_of_module(named)
