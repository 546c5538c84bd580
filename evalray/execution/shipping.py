"""A stage on its way to the workers, with the files and modules that it needs there."""

import ast
import hashlib
import io
import pickle
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Protocol

import cloudpickle

from evalray._util.files import WorkerFile, atomic_write, cached, file_hash
from evalray.errors import EvalrayError, InputError
from evalray.hashing import digest
from evalray.models.checkpoint import Repository
from evalray.models.hub import content_revision
from evalray.suites.base import Stage

CHUNK_BYTES = 2**23
# Nodes have these, even where the driver runs them from a checkout.
_EVERYWHERE = {"evalray", "ray", "torch", "transformers", "vllm"}
_INSTALLED = {"site-packages", "dist-packages"}
_ADVICE = (
    "Put it on storage that every node sees at that path, copy it to each node, or name a model "
    "on the Hugging Face hub."
)


class DriverFiles(Protocol):
    def hash_of(self, path: Path) -> str: ...

    def read(self, path: Path, start: int, size: int) -> bytes: ...


@dataclass(frozen=True)
class _File:
    path: Path
    size: int
    modified: int

    def is_here(self, driver: DriverFiles) -> bool:
        with suppress(OSError):
            status = self.path.stat()
            return status.st_size == self.size and (
                status.st_mtime_ns == self.modified
                or file_hash(self.path) == driver.hash_of(self.path)
            )
        return False

    def copy_to(self, target: Path, driver: DriverFiles) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        # The caller holds the lock, so any draft is from a worker that died.
        for stale in target.parent.glob(".*.tmp"):
            stale.unlink()
        content = hashlib.sha256()
        with atomic_write(target) as draft, draft.open("wb") as file:
            for start in range(0, self.size, CHUNK_BYTES):
                chunk = driver.read(self.path, start, CHUNK_BYTES)
                content.update(chunk)
                file.write(chunk)
            if file.tell() != self.size or content.hexdigest() != driver.hash_of(self.path):
                raise EvalrayError(
                    f"{self.path} changed on its way to a worker. Run the command again."
                )


@dataclass(frozen=True)
class FileSnapshot:
    """A file, or some files of a folder, as they were when the run began."""

    path: Path
    files: tuple[_File, ...]

    @classmethod
    def of(cls, wanted: WorkerFile) -> "FileSnapshot":
        path = Path(wanted.path).absolute()
        paths = [path / name for name in wanted.names] or [path]
        if paths == [path] and path.is_dir():
            paths = sorted(filter(Path.is_file, path.rglob("*")))
        try:
            statuses = {one: one.stat() for one in paths}
        except OSError as error:
            raise InputError(
                f"The workers need {error.filename}, which cannot be read: {error.strerror}."
            ) from None
        return cls(
            path, tuple(_File(at, it.st_size, it.st_mtime_ns) for at, it in statuses.items())
        )

    def obtain(self, driver: DriverFiles) -> Path:
        """The original where this node sees it as the driver does, and otherwise a copy."""
        if all(file.is_here(driver) for file in self.files):
            return self.path
        files = {file.path.relative_to(self.path.parent): file for file in self.files}
        name = digest([(str(at), driver.hash_of(file.path)) for at, file in files.items()])
        with cached("carried", name) as folder:
            for at, file in files.items():
                copy = folder / at
                if not copy.is_file() or file_hash(copy) != driver.hash_of(file.path):
                    file.copy_to(copy, driver)
            return folder / self.path.name


def own_modules(used: Iterable[str]) -> list[WorkerFile]:
    """The files of these modules and of all that they import, unless they are installed."""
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


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.snapshots: list[FileSnapshot] = []
        self.models: set[Repository] = set()
        self.modules: set[str] = set()

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, WorkerFile):
            self.snapshots.append(FileSnapshot.of(item))
            return len(self.snapshots) - 1
        if isinstance(item, Repository) and item.pin is None:
            self.models.add(item)
        elif isinstance(item, ModuleType):
            self.modules.add(item.__name__)
        elif isinstance(item, type | FunctionType):
            self.modules.add(item.__module__ or "")
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, paths: list[Path]) -> None:
        super().__init__(io.BytesIO(content))
        self._paths = paths

    def persistent_load(self, index: int) -> Path:
        return self._paths[index]


@dataclass(frozen=True)
class SerializedStage:
    content: bytes
    snapshots: tuple[FileSnapshot, ...]
    modules: tuple[FileSnapshot, ...]
    # Local folders of weights. They are too large to send through the driver.
    models: frozenset[Repository]

    @classmethod
    def of(cls, stage: Stage) -> "SerializedStage":
        content = io.BytesIO()
        pickler = _Pickler(content)
        pickler.dump(stage)
        modules = tuple(map(FileSnapshot.of, own_modules(pickler.modules)))
        return cls(content.getvalue(), tuple(pickler.snapshots), modules, frozenset(pickler.models))

    @property
    def files(self) -> list[Path]:
        return [file.path for one in (*self.snapshots, *self.modules) for file in one.files]

    def check_models(self, host: str) -> None:
        for model in self.models:
            folder = Path(model.location)
            try:
                found = folder.is_dir() and content_revision(model.location, folder)
            except (InputError, OSError):
                found = False
            if found != model.revision:
                problem = "sees other files in" if found else "cannot see"
                raise InputError(f"The node {host} {problem} the model folder {folder}. {_ADVICE}")

    def open(self, driver: DriverFiles) -> Stage:
        for modules in self.modules:
            folder = modules.obtain(driver)
            if folder != modules.path:
                # Ahead of any other version that this node has.
                sys.path.insert(0, str(folder))
            elif str(folder) not in sys.path:
                sys.path.append(str(folder))
        paths = [one.obtain(driver) for one in self.snapshots]
        stage: Stage = _Unpickler(self.content, paths).load()
        return stage
