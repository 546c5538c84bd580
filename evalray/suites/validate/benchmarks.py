"""Finding and loading benchmarks, and describing them so that a run can be read without lm-eval.

A task that would run foreign code is refused from its files alone, before any code of its own runs.
"""

import inspect
import json
import logging
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.api.group import Group
from lm_eval.api.registry import get_aggregation, metric_registry
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from evalray._util.files import cached_bytes
from evalray.errors import InputError, did_you_mean
from evalray.hashing import digest
from evalray.suites.validate.aggregate import AGGREGATIONS, OWN_CODE
from evalray.suites.validate.lm_eval_setup import blaming, task_code
from evalray.suites.validate.questions import questions_config
from evalray.suites.validate.settings import JUDGED, ValidateSettings

logger = logging.getLogger(__name__)


Config = Mapping[str, Any]
BUILT_IN = Path(lm_eval.tasks.__file__).parent
_SUFFIXES = (".yaml", ".yml")
_SCORING = ("output_type", "metric_list", "filter_list", "process_results", "repeats")
# The data counts by its content, wherever it lies.
_NOT_IDENTITY = ("dataset_path", "dataset_kwargs", "custom_dataset", "metadata")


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
                raise _runs_code(str(task))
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


def _runs_code(task: str) -> InputError:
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


@dataclass(frozen=True)
class Benchmark:
    """A task, or a group that has a score of its own."""

    name: str
    tasks: Sequence[Any]
    # Itself first, if it is a group, and then the groups inside it.
    groups: Sequence[Any] = ()
    # Its documents come from a table, and have its ids.
    is_table: bool = False

    @property
    def documents(self) -> int:
        return sum(
            len(task.task_docs if hasattr(task, "task_docs") else task.eval_docs)
            for task in self.tasks
        )

    def describe(self) -> dict[str, Any]:
        return {
            "subtasks": {task.task_name: _describe_task(task) for task in self.tasks},
            "aggregates": {one.name: _describe_group(one) for one in self.groups},
        }

    def scoring(self) -> str:
        """Equal where the metrics mean the same, whatever the prompts."""
        own = {task.task_name: [task.config[key] for key in _SCORING] for task in self.tasks}
        return _hash([own, [_describe_group(group) for group in self.groups]])

    def configuration(self) -> str:
        configs = (vars(task.config) for task in self.tasks)
        return _hash([{k: v for k, v in one.items() if k not in _NOT_IDENTITY} for one in configs])


def find_benchmarks(settings: ValidateSettings) -> tuple[TaskFinder, list[str]]:
    """The names to load from the catalogue, checked without touching their data."""
    catalogue = TaskFinder(settings.include_path)
    asked = [name for name in settings.names if name != JUDGED]
    names = [found for name in asked for found in catalogue.find(name)]
    if settings.include_path and not settings.benchmarks:
        names = catalogue.everything()
    for name in names:
        catalogue.check(name, settings.allow_code)
    return catalogue, list(dict.fromkeys(names))


def load_benchmarks(
    catalogue: TaskFinder, names: Sequence[str], settings: ValidateSettings
) -> list[Benchmark]:
    benchmarks = []
    # First, since a judge that cannot be reached then costs no finished work.
    if settings.data or JUDGED in settings.names:
        task = ConfigurableTask(config=questions_config(settings))
        benchmarks.append(Benchmark(task.task_name, [task], is_table=True))
    for name in names:
        logger.info("Loading %s", name)
        with blaming(name), task_code(settings.allow_code):
            loaded = catalogue.manager.load([name])
        roots = [loaded["groups"][name]] if name in loaded["groups"] else loaded["tasks"].values()
        found = [benchmark for root in roots for benchmark in _scored_parts(root)]
        if not found:
            raise InputError(f"{name} holds no task. List some under its `task`.")
        benchmarks += found
    holders: dict[str, str] = {}
    for benchmark in benchmarks:
        for task in benchmark.tasks:
            if other := holders.get(task.task_name):
                raise InputError(
                    f"The task {task.task_name} would run twice, in {other} and in "
                    f"{benchmark.name}. Name only one of them: a group reports its tasks too."
                )
            holders[task.task_name] = benchmark.name
            _set_up(task, settings)
    return benchmarks


def _scored_parts(part: Any) -> Iterator[Benchmark]:
    if not isinstance(part, Group):
        yield Benchmark(part.task_name, [part])
    elif part.has_aggregation and len(part):
        groups = [one for one in (part, *part.get_all_groups()) if one.has_aggregation]
        tasks = {task.task_name: task for task in part.get_all_tasks()}
        yield Benchmark(part.name, list(tasks.values()), groups)
    else:
        for member in part:
            yield from _scored_parts(member)


def _set_up(task: Any, settings: ValidateSettings) -> None:
    name = task.task_name
    if getattr(task, "UNSAFE_CODE", False) and not settings.allow_code:
        raise _runs_code(name)
    if getattr(task, "MULTIMODAL", False):
        raise InputError(f"The task {name} has images or sound, and evalray sends only text.")
    if not task.aggregation():
        raise InputError(f"The task {name} has no metric. Give it a metric_list.")
    # As in lm-eval, a task that says 0 takes no examples.
    own = task.config.num_fewshot
    asked = own if settings.num_fewshot is None or own == 0 else settings.num_fewshot
    task.set_config("num_fewshot", asked or 0)
    task.set_fewshot_seed(settings.seed)


def _describe_task(task: Any) -> dict[str, Any]:
    directions = task.higher_is_better()
    return {
        "output_type": task.OUTPUT_TYPE,
        "version": str(task.VERSION),
        "num_fewshot": task.config.num_fewshot,
        "filters": [one.name for one in task._filters],
        "metrics": {
            name: {
                "aggregation": _aggregation_name(function),
                "better": "lower" if directions.get(name) is False else "higher",
            }
            for name, function in task.aggregation().items()
        },
    }


def _aggregation_name(function: Any) -> str:
    return next((name for name in AGGREGATIONS if function is get_aggregation(name)), OWN_CODE)


def _describe_group(group: Any) -> dict[str, Any]:
    return {
        "subtasks": list(dict.fromkeys(task.task_name for task in group.get_all_tasks())),
        "metrics": [
            {"metric": one.metric, "filters": one.filter_list, "by_size": bool(one.weight_by_size)}
            for one in group.aggregate_metric_list
        ],
    }


def _hash(value: Any) -> str:
    return digest(json.dumps(value, default=_as_data))


def _as_data(value: Any) -> Any:
    """A function counts by its source. Any other object's text could hold its address."""
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    try:
        return inspect.getsource(value)
    except (OSError, TypeError):
        return type(value).__qualname__
