"""Loading the benchmarks, and describing them so that their run can be read without lm-eval."""

import inspect
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from lm_eval.api.group import Group
from lm_eval.api.registry import get_aggregation
from lm_eval.api.task import ConfigurableTask

from evalray.errors import InputError
from evalray.hashing import digest
from evalray.suites.validate.aggregations import AGGREGATIONS, OWN_CODE
from evalray.suites.validate.catalogue import TaskFinder, runs_code
from evalray.suites.validate.library import blaming, task_code
from evalray.suites.validate.questions import questions_config
from evalray.suites.validate.settings import JUDGED, ValidateSettings

logger = logging.getLogger(__name__)

_SCORING = ("output_type", "metric_list", "filter_list", "process_results", "repeats")
# The data counts by its content, wherever it lies.
_NOT_IDENTITY = ("dataset_path", "dataset_kwargs", "custom_dataset", "metadata")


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
        raise runs_code(name)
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
