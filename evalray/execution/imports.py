"""The user's own modules: those that are neither Python's nor installed, which nodes may lack."""

import ast
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from evalray._util.files import WorkerFile

# Nodes have these, even where the driver runs them from a checkout.
_EVERYWHERE = {"evalray", "ray", "torch", "transformers", "vllm"}
_INSTALLED = {"site-packages", "dist-packages"}


def own_modules(used: Iterable[str]) -> list[WorkerFile]:
    """These modules and all that they import, inside functions too, by their `sys.path` folder."""
    folders: dict[Path, set[str]] = defaultdict(set)
    waiting, seen = list(used), set()
    while waiting:
        name = waiting.pop()
        top = name.partition(".")[0]
        if not top or name in seen or top in _EVERYWHERE:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        if file := _own_file(name):
            is_package = file.name == "__init__.py"
            waiting += _imported(file, name if is_package else name.rpartition(".")[0])
            parts = name.split(".") + ["__init__"] * is_package
            # A script, or a file that was loaded by its path, travels inside the pickle.
            if name != "__main__" and list(file.with_suffix("").parts[-len(parts) :]) == parts:
                folders[file.parents[len(parts) - 1]].add("/".join(parts) + ".py")
    return [WorkerFile(folder, sorted(names)) for folder, names in folders.items()]


def _own_file(name: str) -> Path | None:
    origin = getattr(sys.modules.get(name), "__file__", None) or getattr(_find(name), "origin", "")
    file = Path(origin or "").absolute()
    if _INSTALLED & set(file.parts) or file.is_relative_to(sysconfig.get_path("stdlib")):
        return None
    return file if file.suffix == ".py" and file.is_file() else None


def _find(name: str) -> ModuleSpec | None:
    """Without running any package's code."""
    parent = name.rpartition(".")[0]
    with suppress(ImportError, KeyError, ValueError):
        if not parent or name in sys.modules:
            return find_spec(name)
        if (above := _find(parent)) and above.submodule_search_locations:
            return PathFinder.find_spec(name, list(above.submodule_search_locations))
    return None


def _imported(file: Path, package: str) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                # Each name may be a module in turn.
                yield from (f"{module}.{alias.name}" for alias in node.names)
