"""Keeping lm-eval quiet, offline where its tasks are, and away from the caller's state."""

import copy
import io
import logging
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from evalray._util.extras import require
from evalray._util.files import WorkerFile
from evalray.errors import EvalrayError, InputError, describe
from evalray.hashing import digest
from evalray.metrics.answers import exact_match, normalize_answer, word_f1
from evalray.models.hub import quiet_libraries

# lm-eval's defaults. Some tasks shuffle their choices with the global generators.
_PYTHON_SEED, _NUMPY_SEED = 0, 1234
_OFFLINE = {"ConnectionError", "TransportError", "OfflineModeIsEnabled"}


def set_up() -> None:
    """Call before lm-eval is imported."""
    require("validate", "lm_eval")
    quiet_libraries()
    # Else even a local file is reported to a counter of downloads, here and by `evaluate`.
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    logging.getLogger("lm_eval").setLevel(os.environ.get("LMEVAL_LOG_LEVEL", "ERROR").upper())
    _restore_squad_metrics()


def _restore_squad_metrics() -> None:
    """CoQA, ReCoRD and others import these from transformers, whose later releases lack them."""
    name, found = "transformers.data.metrics", find_spec("transformers")
    if not found or (Path(str(found.origin)).parent / "data" / "metrics").exists():
        return
    package, module = ModuleType(name), ModuleType(f"{name}.squad_metrics")
    vars(package).update(squad_metrics=module)
    vars(module).update(
        normalize_answer=lambda text: normalize_answer(text, "paper"),
        compute_exact=lambda right, given: int(exact_match(given, [right], "paper")),
        compute_f1=lambda right, given: word_f1(given, [right], "paper"),
    )
    sys.modules.update({one.__name__: one for one in (package, module)})


@contextmanager
def task_code(allow_code: bool) -> Iterator[None]:
    """What a task prints must not spoil --json. `evaluate` asks for consent in a variable."""
    consents = allow_code and "HF_ALLOW_CODE_EVAL" not in os.environ
    if consents:
        os.environ["HF_ALLOW_CODE_EVAL"] = "1"
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if consents:
            del os.environ["HF_ALLOW_CODE_EVAL"]


@contextmanager
def without_progress_bars() -> Iterator[None]:
    with redirect_stderr(io.StringIO()):
        yield


@contextmanager
def seeded_as_lm_eval() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_NUMPY_SEED)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def blaming(task: str) -> Iterator[None]:
    """A task's files and code can raise anything."""
    try:
        yield
    except EvalrayError:
        raise
    except Exception as error:
        cause = describe(error) + (f" ({describe(error.__cause__)})" if error.__cause__ else "")
        raise InputError(f"Cannot use the task {task}. {cause}\n{_way_out(error)}") from error


def _way_out(error: Exception) -> str:
    if {kind.__name__ for kind in type(error).__mro__} & _OFFLINE or "the Hub" in str(error):
        return (
            "Its data is on the Hugging Face hub. Check the network, HF_HUB_OFFLINE and HF_TOKEN, "
            "or give a task with local data_files through --include-path."
        )
    if isinstance(error, ImportError):
        return "Install the package that the task needs; lm-eval has an extra for many."
    if isinstance(error, FileNotFoundError):
        return "As in lm-eval, a relative path in data_files starts at the current folder."
    return "Check its file, its data and --num-fewshot. EVALRAY_DEBUG=1 shows where this came from."


# Tasks on their way to the workers: without their data, and with their own Python files.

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
