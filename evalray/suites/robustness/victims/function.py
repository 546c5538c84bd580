"""A user's function as the victim: a list of texts in, and a label or scores for each out."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

from evalray.errors import InputError, describe
from evalray.suites.base import Worker
from evalray.suites.robustness.labels import as_number, by_name, find_class, listed
from evalray.suites.robustness.victims.base import Prediction, Query, Victim
from evalray.suites.stages import isolate_failures

_BATCH = 256
# A probability of zero has no logarithm.
_LEAST_PROBABILITY = 1e-30
_SHAPES = "For each text return a label, a class number, a list of scores or a dict of them."


class FunctionVictim(Victim):
    kind = "function"

    def __init__(
        self,
        function: Callable[..., Any],
        revision: str,
        classes: Sequence[str],
        is_declared: bool,
        batch_size: int | None,
    ) -> None:
        """Classes that are not declared are the data's, which may lack some and have no order."""
        self._function, self._is_declared = function, is_declared
        self.revision, self.classes = revision, tuple(classes)
        self._batch = batch_size or _BATCH

    def load(self, worker: Worker) -> dict[str, str]:
        # Users' code need not be safe for threads.
        self._lock = threading.Lock()
        return {}

    def classify(self, queries: Sequence[Query]) -> list[Prediction]:
        distinct = list(dict.fromkeys(queries))
        answers: dict[Query, Prediction] = {}
        for start in range(0, len(distinct), self._batch):
            batch = distinct[start : start + self._batch]
            found = isolate_failures(
                self._call, batch, lambda error: Prediction(error=describe(error))
            )
            answers.update(zip(batch, found, strict=True))
        return [answers[query] for query in queries]

    def _call(self, batch: Sequence[Query]) -> list[Prediction]:
        with self._lock:
            results = _as_python(self._function(*map(list, zip(*batch, strict=True))))
        if not isinstance(results, list) or len(results) != len(batch):
            got = f"{len(results)} results" if isinstance(results, list) else repr(results)[:80]
            raise InputError(f"The function got {len(batch)} texts and returned {got}. {_SHAPES}")
        return [self._read(_as_python(result)) for result in results]

    def _read(self, result: Any) -> Prediction:
        match result:
            case None:
                return Prediction(error="The function returned None.")
            # What a transformers pipeline returns, without and with top_k.
            case {"label": label}:
                return Prediction(self._named(label))
            case [{"label": _, "score": _}, *_] if len(result) > 1:
                return self._read({one["label"]: one["score"] for one in result})
            case str() | Integral():
                return Prediction(self._named(result))
            case Mapping() if len(result) > 1:
                return _scored(list(map(self._named, result)), list(result.values()))
            case list() if len(result) > 1:
                return _scored(self._numbered(len(result)), result)
        raise InputError(f"The function returned {repr(result)[:80]} for a text. {_SHAPES}")

    def _named(self, label: Any) -> str:
        name = str(int(label)) if isinstance(label, Integral) else str(label).strip()
        if self._is_declared:
            if found := find_class(name, self.classes):
                return found
            raise InputError(
                f"The function returned {name[:80]!r}, and the classes are {listed(self.classes)}. "
                "Give one --label for each class."
            )
        number = as_number(name)
        if number is not None and all(map(str.isdecimal, self.classes)):
            return str(number)
        return by_name(name, self.classes) or name

    def _numbered(self, count: int) -> Sequence[str]:
        if self._is_declared and count == len(self.classes):
            return self.classes
        if not self._is_declared and all(map(str.isdecimal, self.classes)):
            return list(map(str, range(count)))
        raise InputError(
            f"The function returns {count} scores for a text. Name the class of each, in their "
            "order, with --label NAME."
        )


def _as_python(value: Any) -> Any:
    """Arrays, tensors, tuples and generators as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) or hasattr(value, "__next__") else value


def _scored(classes: Sequence[str], values: Sequence[Any]) -> Prediction:
    try:
        scores = list(map(float, values))
    except (TypeError, ValueError):
        raise InputError(
            f"The function returned {repr(values)[:80]} for a text. {_SHAPES}"
        ) from None
    if any(math.isnan(score) or score == math.inf for score in scores):
        return Prediction(error="The function returned a score that is NaN or infinite.")
    if min(scores) >= 0 and math.isclose(sum(scores), 1, abs_tol=0.01):
        scores = [math.log(max(score, _LEAST_PROBABILITY)) for score in scores]
    floor = math.log(_LEAST_PROBABILITY)
    return Prediction.of(classes, [floor if score == -math.inf else score for score in scores])
