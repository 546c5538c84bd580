"""`name:key=value,...` to a method, built-in or the user's."""

import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import cloudpickle

from evalray.errors import EvalrayError, InputError, describe, did_you_mean
from evalray.hashing import digest
from evalray.methods.base import Method, Resources
from evalray.specs import build_from_spec

ENTRY_POINT_GROUP = "evalray.methods"
BUILT_IN = {
    "none": "evalray.methods.base:Method",
    "system-prompt": "evalray.methods.system_prompt:SystemPrompt",
    "memfree": "evalray.methods.memfree:MemFree",
    "top-k": "evalray.methods.top_k:TopKNoise",
    "rcad": "evalray.methods.rcad:RCAD",
}
_OWN_CLASS = re.compile(r"(?P<target>(?:[^=]+\.py|[\w.]+):\w+)(?:[:,](?P<settings>.*))?", re.DOTALL)


def parse_method(spec: str) -> Method:
    known = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)} | BUILT_IN
    name, _, settings = spec.strip().partition(":")
    if name in known:
        target = known[name]
    elif own := _OWN_CLASS.fullmatch(spec.strip()):
        target, settings = own["target"], own["settings"] or ""
    else:
        raise InputError(
            f"--method {spec}: there is no method '{name}'.{did_you_mean(name, known)} "
            f"Choose from {', '.join(known)}, or name your own class as module:Class."
        )
    return build_from_spec(_load_class(target, spec), settings, f"--method {spec}", "memfree:n=6")


def prepare_method(spec: str, method: Method, resources: Resources) -> None:
    try:
        method.prepare(resources)
    except EvalrayError:
        raise
    except Exception as error:
        raise InputError(f"--method {spec} failed in prepare(): {describe(error)}") from error


def method_identity(method: Method) -> dict[str, Any]:
    """The method's settings and, for a user's class, its code and the files that they name."""
    kind = type(method)
    if f"{kind.__module__}:{kind.__name__}" in BUILT_IN.values():
        return method.identity()
    files = {name: _content(value) for name, value in method if isinstance(value, str | Path)}
    return {"settings": method.identity(), "files": files, "code": code_of_module(kind)}


@cache
def code_of_module(kind: Any) -> str:
    """Read once: a class that is loaded stays as it was, however its file changes."""
    try:
        return digest(inspect.getsource(sys.modules[kind.__module__]))
    except (OSError, TypeError):
        return str(kind.__qualname__)


def _content(setting: str | Path) -> str | None:
    with suppress(OSError, ValueError):
        if Path(setting).is_file():
            with Path(setting).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _load_class(target: str, spec: str) -> type[Method]:
    where, _, name = target.rpartition(":")
    try:
        module = import_file(Path(where)) if where.endswith(".py") else import_module(where)
    # A script that exits on import must not end the command with its own status.
    except (Exception, SystemExit) as error:
        raise InputError(
            f"--method {spec}: cannot import '{where}' ({describe(error)}). Built-in methods are "
            f"{', '.join(BUILT_IN)}; your own is module:Class or path/to/file.py:Class."
        ) from None
    kind = getattr(module, name, None)
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise InputError(
            f"--method {spec}: '{where}' has no class '{name}' that extends evalray.methods.Method."
        )
    return kind


def import_module(name: str) -> Any:
    # An installed command, unlike `python script.py`, does not look in the current folder.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    module = importlib.import_module(name)
    installed = "site-packages" in Path(getattr(module, "__file__", None) or "").parts
    if not installed and name.partition(".")[0] != "evalray":
        # Workers may not have the file, so its classes travel whole.
        cloudpickle.register_pickle_by_value(module)
    return module


def import_file(path: Path) -> Any:
    name = f"evalray_user_{digest(path.read_text(encoding='utf-8'))}"
    if name not in sys.modules:
        found = importlib.util.spec_from_file_location(name, path)
        assert found is not None
        assert found.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(found)
        try:
            found.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        cloudpickle.register_pickle_by_value(module)
    return sys.modules[name]
