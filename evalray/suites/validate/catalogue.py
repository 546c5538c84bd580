"""Finding tasks by name, and refusing those that run foreign code, before any code of theirs."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.api.registry import metric_registry
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from evalray.errors import InputError, did_you_mean
from evalray.files import cached_bytes
from evalray.hashing import digest

Config = Mapping[str, Any]
BUILT_IN = Path(lm_eval.tasks.__file__).parent
_SUFFIXES = (".yaml", ".yml")


class TaskFinder:
    """The user's tasks, and lm-eval's where those do not suffice. The user's win."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.manager = TaskManager(include_defaults=False)
        self._index: dict[str, Any] = self.manager.task_index
        self._has_built_in = False
        # lm-eval passes over these files without a word.
        self._unreadable: list[str] = []
        for folder in folders:
            self._add_folder(folder)
        self._own = list(self._index)

    def everything(self) -> list[str]:
        """The user's tasks and groups that no group of theirs holds."""
        if self._unreadable:
            raise InputError(f"{self._unreadable[0]} Mend it, or name the tasks to run with -B.")
        names = [name for name in self._own if self._index[name].kind is not Kind.TAG]
        held = {_name(config) for name in names for config in list(self._configs(name))[1:]}
        return [name for name in names if name not in held]

    def find(self, name: str) -> list[str]:
        """The names that one of -B stands for."""
        if name.endswith(_SUFFIXES):
            return [self._add_file(Path(name).expanduser())]
        if name in self._index:
            return [name]
        self._add_built_in()
        if found := sorted(matching(self._index, name)):
            return found
        hint = " ".join(["", *self._unreadable[:1]]) or did_you_mean(name, self._index)
        raise InputError(
            f"There is no benchmark '{name}'.{hint} `lm-eval ls tasks` lists those of lm-eval, and "
            "--include-path FOLDER adds your own."
        )

    def check(self, name: str, allow_code: bool) -> None:
        """Loading HumanEval already fetches and runs code, so this reads only the files."""
        for config in list(self._configs(name)):
            task = _name(config)
            if config.get("unsafe_code") and not allow_code:
                raise runs_code(str(task))
            if (metric := next(_hub_metrics(config), None)) and not allow_code:
                hint = "" if metric in metric_registry else did_you_mean(metric, metric_registry)
                raise InputError(
                    f"The task {task} has the metric '{metric}', which lm-eval would fetch from "
                    f"the Hugging Face hub and run.{hint} To allow that, pass --allow-code."
                )

    def _configs(self, member: str | Config, above: Sequence[str] = ()) -> Iterator[Config]:
        """A task's, or a group's and then its members'. Functions are still only names."""
        inline = {} if isinstance(member, str) else member
        name = member if isinstance(member, str) else _name(inline)
        if name in above:
            raise InputError(f"The group {name} holds itself. Remove it from its own `task` list.")
        if name not in self._index and not inline.keys() & {"dataset_path", "custom_dataset"}:
            self._add_built_in()
        entry = self._index.get(str(name))
        if entry is None and not inline:
            hint = " ".join(["", *self._unreadable[:1]]) or did_you_mean(str(name), self._index)
            raise InputError(f"The group {above[-1]} holds '{name}', which is no task.{hint}")
        own = (entry.cfg or {}) if entry else inline
        yield {**own, **inline}
        members = sorted(entry.tags) if entry and entry.kind is Kind.TAG else []
        if entry.kind is Kind.GROUP if entry else "group" in inline:
            members = own.get("task") or []
            if not isinstance(members, list) or not all(isinstance(m, str | dict) for m in members):
                raise InputError(f"In the group {name}, `task` must be a list of its tasks.")
        for one in members:
            yield from self._configs(one, (*above, str(name)))

    def _add_folder(self, location: str) -> None:
        folder = Path(location).expanduser()
        if not folder.is_dir():
            raise InputError(f"--include-path {location} is no folder. Give a task's file with -B.")
        found: dict[str, Any] = {}
        for path in sorted(folder.resolve().rglob("*")):
            is_hidden = any(part[0] == "." for part in path.relative_to(folder.resolve()).parts)
            if path.suffix not in _SUFFIXES or is_hidden:
                continue
            try:
                config = _read(path)
            except InputError as error:
                self._unreadable.append(str(error))
                continue
            name = _name(config)
            if (other := found.get(str(name))) and other.yaml_path:
                raise InputError(f"{other.yaml_path} and {path} both define {name}. Rename one.")
            if isinstance(name, str):
                TaskIndex.process_cfg(config, path, found)
        if not found:
            cause = self._unreadable[0] if self._unreadable else "Each needs `task:` or `group:`."
            raise InputError(f"--include-path {location} holds no task's YAML file. {cause}")
        self._index |= found

    def _add_file(self, path: Path) -> str:
        config = _read(path)
        if not isinstance(name := _name(config), str):
            raise InputError(f"{path} names no task. Give it a line `task: NAME`.")
        self._index.pop(name, None)
        TaskIndex.process_cfg(config, path.resolve(), self._index)
        return name

    def _add_built_in(self) -> None:
        if not self._has_built_in:
            self._has_built_in = True
            self._index |= _built_in_index() | self._index


def runs_code(task: str) -> InputError:
    return InputError(
        f"The task {task} runs code that the model writes, with your rights and no sandbox. "
        "On machines where that is safe, pass --allow-code."
    )


def _name(config: Config) -> Any:
    """A task that is a Python class may have a `group` too."""
    return config.get("task") if "class" in config else config.get("group") or config.get("task")


def _read(path: Path) -> dict[str, Any]:
    try:
        config: dict[str, Any] = load_yaml(path, resolve_func=False)
    except Exception as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}.") from None
    return config


def _hub_metrics(config: Config) -> Iterator[str]:
    """lm-eval takes any metric that it does not know, a misspelt one too, for one of the hub."""
    listed = None if config.get("process_results") else config.get("metric_list")
    for entry in listed if isinstance(listed, list) else ():
        name = str(entry.get("metric", "")) if isinstance(entry, dict) else ""
        # A `!function` has become a path.
        is_foreign = name and not Path(name).is_absolute() and name not in metric_registry
        if is_foreign or (name and entry.get("hf_evaluate")):
            yield name


def _built_in_index() -> dict[str, Any]:
    """Cached, since lm-eval parses its 14,000 files for it."""
    files = sorted(path for path in BUILT_IN.rglob("*yaml"))
    name = digest(lm_eval.__version__, [(str(at), at.stat().st_mtime_ns) for at in files])
    content = cached_bytes("lm-eval", name, lambda: pickle.dumps(TaskIndex.build([BUILT_IN])))
    return dict(pickle.loads(content))
