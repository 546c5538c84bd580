"""Sending lm-eval's tasks to the workers: without their data, and with their own Python files."""

import copy
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from evalray._util.files import WorkerFile
from evalray.hashing import digest
from evalray.suites.validate.lm_eval_setup import blaming

_DATA = ("dataset", "task_docs", "sampler", "_instances", "_training_docs", "_fewshot_docs")


@dataclass(frozen=True)
class TaskFile:
    """A file that a `!function` names. lm-eval loads it by its path, so pickle cannot find it."""

    # None for lm-eval's own, which every node has.
    folder: Path | None
    name: str

    def __reduce__(self) -> tuple[Callable[..., "TaskFile"], tuple[WorkerFile | None, str]]:
        beside = sorted(path.name for path in self.folder.glob("*.py")) if self.folder else ()
        return TaskFile, (WorkerFile(self.folder, beside) if self.folder else None, self.name)

    @property
    def path(self) -> Path:
        return (self.folder or _built_in()) / self.name


@dataclass(frozen=True)
class PackedTasks:
    content: bytes
    files: tuple[TaskFile, ...]

    @classmethod
    def of(cls, tasks: Iterable[Any]) -> "PackedTasks":
        content = io.BytesIO()
        packer = _Packer(content)
        bare = {task.task_name: _without_data(task) for task in tasks}
        with blaming(", ".join(bare)):
            packer.dump(bare)
        return cls(content.getvalue(), tuple(packer.files))

    def open(self) -> dict[str, Any]:
        tasks: dict[str, Any] = _Unpacker(self.content, self.files).load()
        return tasks

    def code(self) -> str:
        return digest([file.path.read_bytes().hex() for file in self.files])


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.files: dict[TaskFile, int] = {}

    def persistent_id(self, item: Any) -> tuple[int, str] | None:
        if isinstance(item, ModuleType):
            module, name = item, ""
        elif isinstance(item, type | FunctionType) and item.__module__ in sys.modules:
            module, name = sys.modules[item.__module__], item.__qualname__
        else:
            return None
        # lm-eval marks the modules that it loads.
        if "__mtime__" not in vars(module) or _find(module, name) is not item:
            return None
        path = Path(str(module.__file__))
        file = TaskFile(path.parent, path.name)
        if path.is_relative_to(_built_in()):
            file = TaskFile(None, path.relative_to(_built_in()).as_posix())
        return self.files.setdefault(file, len(self.files)), name


class _Unpacker(pickle.Unpickler):
    def __init__(self, content: bytes, files: Sequence[TaskFile]) -> None:
        super().__init__(io.BytesIO(content))
        self._files = files

    def persistent_load(self, reference: tuple[int, str]) -> Any:
        from lm_eval.tasks._yaml_loader import _load_module_with_cache

        place, name = reference
        return _find(_load_module_with_cache(self._files[place].path), name)


@dataclass(frozen=True)
class _HubMetric:
    """It holds locks and files, so each worker loads its own."""

    name: str

    def __reduce__(self) -> tuple[Any, tuple[str, bool]]:
        from lm_eval.api.registry import get_metric

        return get_metric, (self.name, True)


def _without_data(task: Any) -> Any:
    bare = copy.copy(task)
    vars(bare).update(dict.fromkeys(_DATA))
    bare._config = copy.copy(task.config)
    bare.config.custom_dataset = None
    bare._metric_fn_list = {
        name: _HubMetric(name) if _is_from_hub(function) else function
        for name, function in getattr(task, "_metric_fn_list", {}).items()
    }
    return bare


def _is_from_hub(function: Any) -> bool:
    return type(getattr(function, "__self__", None)).__module__.startswith("evaluate_modules")


def _find(module: ModuleType, name: str) -> Any:
    found: Any = module
    for part in filter(None, name.split(".")):
        found = getattr(found, part, None)
    return found


def _built_in() -> Path:
    import lm_eval

    return Path(lm_eval.__file__).resolve().parent / "tasks"
