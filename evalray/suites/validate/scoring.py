"""A document's responses through its task's own filters and metrics."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

from evalray.errors import InputError, describe
from evalray.suites.validate.lm_eval_setup import blaming, set_up, task_code
from evalray.suites.validate.schema import is_accuracy
from evalray.suites.validate.task_serialization import PackedTasks

Columns = dict[str, Any]
_DIED = "The task's own code ended the process that was scoring this document."


@dataclass(frozen=True)
class Answered:
    subtask: str
    document: Mapping[str, Any]
    # Each request's type, arguments and responses.
    requests: Sequence[tuple[str, tuple[Any, ...], list[Any]]]


class TaskScorer:
    """Tasks are not made for threads, so callers take turns.

    Some time their work with signals, which only a main thread may set, and then take the error
    for a wrong answer. So on any other thread, tasks with code of their own get a process.
    """

    def __init__(self, packed: PackedTasks, allow_code: bool) -> None:
        self._packed, self._allow_code = packed, allow_code
        self._lock = threading.Lock()
        self._tasks: dict[str, Any] | None = None
        self._line: Connection | None = None

    def score(self, answered: Answered) -> Columns:
        is_aside = self._packed.files or self._allow_code
        with self._lock:
            if is_aside and threading.current_thread() is not threading.main_thread():
                return self._score_aside(answered)
            return self._score_here(answered)

    def close(self) -> None:
        if self._line:
            self._line.close()
            self._line = None
            self._process.wait()

    def _score_here(self, answered: Answered) -> Columns:
        with task_code(self._allow_code):
            if self._tasks is None:
                with blaming(answered.subtask):
                    self._tasks = self._packed.open()
            try:
                return _score(self._tasks[answered.subtask], answered)
            except Exception as error:
                return {"error": f"The task could not score this. {describe(error)}"}

    def _score_aside(self, answered: Answered) -> Columns:
        try:
            line = self._line or self._start()
            line.send(answered)
            reply: Columns | InputError = line.recv()
        except (EOFError, OSError):
            self.close()
            return {"error": _DIED}
        if isinstance(reply, InputError):
            raise reply
        return reply

    def _start(self) -> Connection:
        """Not through multiprocessing, which would run the caller's script again."""
        line, theirs = Pipe()
        with theirs:
            code = f"from {__name__} import serve; serve({theirs.fileno()})"
            self._process = subprocess.Popen(
                [sys.executable, "-c", code],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._line = line
        line.send((self._packed, self._allow_code))
        return line


def serve(descriptor: int) -> None:
    """Ends when the line closes, so it cannot outlive a worker that is killed."""
    set_up()
    with suppress(EOFError, OSError, KeyboardInterrupt), Connection(descriptor) as line:
        scorer = TaskScorer(*line.recv())
        while True:
            try:
                line.send(scorer.score(line.recv()))
            except InputError as error:
                line.send(error)


def _score(task: Any, answered: Answered) -> Columns:
    from lm_eval.api.instance import Instance

    task._instances = instances = [
        Instance(kind, answered.document, arguments, place, resps=responses)
        for place, (kind, arguments, responses) in enumerate(answered.requests)
    ]
    task.apply_filters()
    filtered = {
        name: [instance.filtered_resps[name] for instance in instances]
        for name in instances[0].filtered_resps
    }
    scores = {name: task.process_results(answered.document, own) for name, own in filtered.items()}
    first = next(iter(scores.values()))
    lead = next(filter(is_accuracy, first), next(iter(first), ""))
    value = json.loads(as_json(first.get(lead)))
    is_mean = getattr(task.aggregation().get(lead), "__name__", "mean").endswith("mean")
    return {
        "filtered": as_json(filtered),
        "scores": as_json(scores),
        "derived_from": as_json(_derived(task, {name for own in scores.values() for name in own})),
        "score": float(value) if is_mean and isinstance(value, int | float) else None,
    }


def _derived(task: Any, names: set[str]) -> dict[str, str]:
    """A metric's function may give several, such as pass@1. lm-eval copies its rules to them."""
    functions, directions = task.aggregation(), task.higher_is_better()
    rules = {name: (function, directions.get(name)) for name, function in functions.items()}
    listed = [one["metric"] for one in task.config.metric_list or ()]
    declared = [getattr(metric, "__name__", metric) for metric in listed]
    return {
        name: source
        for name in sorted((names & rules.keys()).difference(declared))
        for source in declared
        if rules.get(source) == rules[name]
    }


def as_json(value: Any) -> str:
    return json.dumps(value, default=_plain)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, set | map) else str(value)
