"""The user's own class or function, named as `module:name` or `path/to/file.py:name`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
from pydantic import BaseModel

from evalray._util.provenance import note_unpinned
from evalray.errors import InputError, describe, did_you_mean, is_ours
from evalray.hashing import digest

_ADVICE = "Write module:name, or path/to/file.py:name."
# Begins the name of a module that was loaded by its path.
_FROM_FILE = "evalray_user_"


def load_plugin(spec: str, flag: str) -> Any:
    """Import what `spec` names, so that it travels to workers with its code.

    `flag` is where the user typed it, and opens the message of a failure.
    """
    where, _, name = spec.strip().rpartition(":")
    if not (where and name.isidentifier()):
        raise InputError(f"{flag} {spec} names no code. {_ADVICE}")
    if where.endswith(".py") or not is_ours(where):
        # Its source is hashed, but not the weights, files and modules that it may load.
        note_unpinned(f"your code in {where}")
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    # A script that exits on import must not end the command with its own status.
    except (Exception, SystemExit) as error:
        problem = f"cannot import '{where}' ({describe(error)})"
        raise InputError(f"{flag} {spec}: {problem}. {_ADVICE}") from None
    if not hasattr(module, name):
        hint = did_you_mean(name, vars(module))
        raise InputError(f"{flag} {spec}: '{where}' has no '{name}'.{hint}")
    return getattr(module, name)


def home_of(own: type) -> str:
    """The module or the file by which `load_plugin` finds a class again."""
    file = getattr(sys.modules.get(own.__module__), "__file__", None)
    if not (file and own.__module__.startswith((_FROM_FILE, "__main__"))):
        return own.__module__
    path = Path(file)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def code_of(own: Any) -> str:
    """Hash the source of the module that defines a class, a function or an object's class.

    Put the hash in a run's identity, and the run will not resume after the module has changed.

    Args:
        own: The class, function or object.

    Returns:
        A short hash, or the qualified name where there is no source file, as in a notebook.
    """
    named: Any = own if hasattr(own, "__qualname__") else type(own)
    return _code_of_module(named)


def files_named(settings: Iterable[tuple[str, Any]]) -> dict[str, str | None]:
    """For each setting that is a text or a path, the hash of the file that it names, if any.

    The files that a list, a mapping or a nested model names are there too.
    """
    found: dict[str, str | None] = {}
    for name, value in settings:
        if isinstance(value, str | Path):
            found[name] = _content(value)
        else:
            inner = files_named((f"{name}.{key}", part) for key, part in _parts(value))
            found |= {key: content for key, content in inner.items() if content}
    return found


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict | BaseModel):
        return dict(value).items()
    if isinstance(value, set | frozenset):
        return enumerate(sorted(value, key=str))
    return enumerate(value) if isinstance(value, list | tuple) else ()


def _content(setting: str | Path) -> str | None:
    with suppress(OSError, ValueError):
        if Path(setting).is_file():
            with Path(setting).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


@cache
def _code_of_module(named: Any) -> str:
    """Read once: a class that is loaded stays as it was, however its file changes."""
    try:
        return digest(inspect.getsource(sys.modules[named.__module__]))
    except (OSError, TypeError):
        return str(named.__qualname__)


def _import_module(name: str) -> ModuleType:
    # An installed command, unlike `python script.py`, does not look in the current folder.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    module = importlib.import_module(name)
    installed = "site-packages" in Path(getattr(module, "__file__", None) or "").parts
    if not installed and not is_ours(name):
        # Workers may not have the file, so its classes travel whole.
        cloudpickle.register_pickle_by_value(module)
    return module


def _import_file(path: Path) -> ModuleType:
    source = importlib.util.decode_source(path.read_bytes())
    name = _FROM_FILE + digest(source)
    if name not in sys.modules:
        found = importlib.util.spec_from_file_location(name, path)
        assert found is not None
        module = sys.modules[name] = importlib.util.module_from_spec(found)
        try:
            # The loader would read the file again, or trust bytecode of the same size and second.
            exec(compile(source, found.origin or path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        cloudpickle.register_pickle_by_value(module)
    return sys.modules[name]
