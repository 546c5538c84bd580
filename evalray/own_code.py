"""The user's own class or function, named as `module:name` or `path/to/file.py:name`."""

import importlib
import importlib.util
import inspect
import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from evalray._util.provenance import note_unpinned
from evalray.errors import InputError, describe, did_you_mean
from evalray.hashing import digest

_WITH_SETTINGS = re.compile(r"((?:[^=]+\.py|[\w.]+):\w+)(?:[:,](.*))?", re.DOTALL)


def split_own(spec: str) -> tuple[str, str] | None:
    """The class and the settings in `module:Class:key=value,...`."""
    found = _WITH_SETTINGS.fullmatch(spec.strip())
    return (found[1], found[2] or "") if found else None


def load_plugin(spec: str, flag: str) -> Any:
    """What `spec` names. It travels to workers with its code."""
    where, _, name = spec.strip().rpartition(":")
    advice = "Write module:name, or path/to/file.py:name."
    if not (where and name.isidentifier()):
        raise InputError(f"{flag} {spec} names no code. {advice}")
    module = import_own(where, f"{flag} {spec}", advice)
    if not hasattr(module, name):
        hint = did_you_mean(name, vars(module))
        raise InputError(f"{flag} {spec}: '{where}' has no '{name}'.{hint}")
    return getattr(module, name)


def import_own(where: str, typed: str, advice: str) -> ModuleType:
    """`typed` opens the message of a failure, and `advice` ends it."""
    if not where.startswith("evalray.") or where.endswith(".py"):
        # Its source is hashed, but not the weights, files and modules that it may load.
        note_unpinned(f"your code in {where}")
    try:
        return _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    # A script that exits on import must not end the command with its own status.
    except (Exception, SystemExit) as error:
        problem = f"cannot import '{where}' ({describe(error)})"
        raise InputError(f"{typed}: {problem}. {advice}") from None


def code_of(own: Any) -> str:
    """A hash of the source of the module that defines it."""
    named: Any = own if hasattr(own, "__qualname__") else type(own)
    return _code_of_module(named)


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
    if not installed and name.partition(".")[0] != "evalray":
        # Workers may not have the file, so its classes travel whole.
        cloudpickle.register_pickle_by_value(module)
    return module


def _import_file(path: Path) -> ModuleType:
    source = importlib.util.decode_source(path.read_bytes())
    name = f"evalray_user_{digest(source)}"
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
