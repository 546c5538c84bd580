"""The stages of a robustness run, and the check that the model can do the task at all.

The model's stage classifies a shard's variants. In a guided mode it makes them too.
"""

import math
import shlex
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from evalray.errors import EvalrayError, InputError
from evalray.suites.base import Stage, Worker
from evalray.suites.robustness.labels import listed
from evalray.suites.robustness.perturbing import Cells, Perturber
from evalray.suites.robustness.saliency import Gradients, Guide
from evalray.suites.robustness.schema import CLEAN, EXAMPLE, ROW, SAMPLE, sample_id
from evalray.suites.robustness.settings import RobustnessSettings
from evalray.suites.robustness.victims import ClassifierVictim, Prediction, Query, Victim, query_of

# So many examples are drawn for the check, and cut to so many characters: every worker gets them.
TRIAL_EXAMPLES, TRIAL_CHARACTERS = 200, 4000
# Of fewer examples a good model may miss half, though hardly all.
_ENOUGH, _FEWEST = 10, 3
# A renaming of the classes that gains this much accuracy shows that they are in another order.
_TELLING_GAIN = 0.2
_GO_ON = "--no-chance-check runs it all the same. Either way, add --overwrite if -o stays."

# Enough to sort into even batches, and few enough that the progress bar moves.
_QUERIES_AT_ONCE = {"cpu": 1024, "cuda": 16384}
_GUIDING_SHARE = 0.9


def check_chance(
    labels: Sequence[str], answers: Sequence[Prediction], class_of: Mapping[str, str], classes: int
) -> None:
    """`labels` are the data's. Raises unless the clean answers beat guessing."""
    judged = [
        (label, answer.label)
        for label, answer in zip(labels, answers, strict=True)
        if not answer.error
    ]
    if not judged:
        raise EvalrayError(f"The model failed on every clean example: {answers[0].error}")
    total, chance = len(judged), 1 / max(2, classes)
    right = sum(class_of[label] == predicted for label, predicted in judged)
    is_low = right / total <= chance if total >= _ENOUGH else not right and total >= _FEWEST
    result = f"The model gets {right} of {total} clean examples right"
    result += f", and guessing gets {chance:.0%}." if is_low else "."
    spread = Counter(predicted for _, predicted in judged)
    better, renamed = _best_renaming(judged, class_of)
    if len(spread) == 1 and None not in spread and (is_low or total - right >= _ENOUGH):
        cause = (
            f"It answers {next(iter(spread))!r} to all, which would read as perfectly robust. "
            "Check that it was trained for this task, --column text=NAME and any --prompt."
        )
    elif better - right >= _TELLING_GAIN * total and (is_low or better - right >= _ENOUGH):
        flags = " ".join(f"--label-map {shlex.quote(f'{k}={v}')}" for k, v in renamed.items())
        cause = f"It gets {better} if its classes are in another order. If they are, add {flags}."
    elif not is_low:
        return
    elif 2 * spread[None] >= total:
        reply = next((one.reply for one in answers if one.label is None and one.reply), "")
        cause = (
            f"{spread[None]} replies name no class, such as {reply[:80]!r}. "
            "Change --prompt or --label, or raise --completion-len."
        )
    else:
        cause = (
            f"The labels mean {listed(sorted(set(class_of.values())))}, and it answers "
            f"{listed(sorted(filter(None, spread)))}. Check that it was trained for this task, "
            "and --label-map."
        )
    raise InputError(f"{result} {cause}\n{_GO_ON}")


def _best_renaming(
    judged: Sequence[tuple[str, str | None]], class_of: Mapping[str, str]
) -> tuple[int, dict[str, str]]:
    """The most that any order of the classes gets right, and each label's class in that order."""
    from scipy.optimize import linear_sum_assignment

    counts = Counter((class_of[label], predicted) for label, predicted in judged if predicted)
    meant = sorted(set(class_of.values()))
    answered = sorted({*meant, *(predicted for _, predicted in counts)})
    table = np.array([[counts[a, b] for b in answered] for a in meant])
    # The small bonus leaves a class as it is where the examples do not tell.
    staying = np.array([[a == b for b in answered] for a in meant]) / (len(meant) + 1)
    rows, columns = linear_sum_assignment(table + staying, maximize=True)
    new = {meant[row]: answered[column] for row, column in zip(rows, columns, strict=True)}
    return int(table[rows, columns].sum()), {label: new[old] for label, old in class_of.items()}


class PerturbStage(Stage):
    """Rule mode needs no victim, so it runs on CPUs of its own, ahead of the model."""

    def __init__(self, perturber: Perturber) -> None:
        self._perturber = perturber

    def load(self, worker: Worker) -> dict[str, str]:
        self._perturber.load(worker.device, worker.threads)
        return {}

    def __call__(self, batch: pa.Table) -> pa.Table:
        rows = batch.to_pylist()
        self._perturber.fill(rows)
        return pa.Table.from_pylist(rows, ROW)


class ClassifyStage(Stage):
    runs_model = True

    def __init__(
        self,
        victim: Victim,
        class_of: Mapping[str, str],
        settings: RobustnessSettings,
        trial: Sequence[tuple[Query, str]],
        perturber: Perturber | None = None,
    ) -> None:
        """`trial` holds clean examples with their labels, for the check against chance."""
        self._victim, self._class_of, self._settings = victim, class_of, settings
        self._trial, self._perturber = trial, perturber

    def load(self, worker: Worker) -> dict[str, str]:
        self._worker, self._guiding = worker, threading.Lock()
        facts = self._victim.load(worker)
        try:
            self._known = self._try_clean_examples()
            self._gradients = self._load_guidance(worker)
        except BaseException:
            self._victim.close()
            raise
        return facts

    def close(self) -> None:
        self._victim.close()

    def __call__(self, batch: pa.Table) -> pa.Table:
        rows, settings = batch.to_pylist(), self._settings
        share = 1.0
        if self._perturber:
            guide = Guide(self._victim, settings.mode, settings.side, self._gradients)
            work = len(rows) * len(settings.dimension) * len(settings.degrees) * _GUIDING_SHARE
            # Dimensions, users' among them, need not be safe for threads.
            with self._guiding:
                self._perturber.fill(rows, guide, lambda done: self._worker.progress(done * work))
            share -= _GUIDING_SHARE
        for row in rows:
            clean = {"group": CLEAN, "number": 0, "variant": row["text"], "degree_reached": 0.0}
            row["variants"] = [clean, *(row["variants"] or ())]
        planned = sum(not one["number"] for row in rows for one in row["variants"])
        answers = self._classify(rows, planned * share)
        samples = [sample for row in rows for sample in self._samples(row, answers)]
        return pa.Table.from_pylist(samples, SAMPLE)

    def _try_clean_examples(self) -> dict[Query, Prediction]:
        """Returns the answers, so that the check costs no query twice."""
        if not self._trial:
            return {}
        queries, labels = zip(*self._trial, strict=True)
        answers = self._victim.classify(queries)
        check_chance(labels, answers, self._class_of, len(self._victim.classes))
        return {query: one for query, one in zip(queries, answers, strict=True) if not one.error}

    def _load_guidance(self, worker: Worker) -> Gradients | None:
        victim = self._victim
        if self._perturber is None:
            return None
        # A language model's engine has taken the GPU's memory.
        is_classifier = isinstance(victim, ClassifierVictim)
        self._perturber.load(worker.device if is_classifier else "cpu", worker.threads)
        if self._settings.mode != "gradient":
            return None
        assert isinstance(victim, ClassifierVictim)
        return Gradients(victim.classifier)

    def _classify(self, rows: Sequence[Cells], work: float) -> dict[Query, Prediction]:
        """Each distinct text once, whatever its example, dimension or degree."""
        queries = dict.fromkeys(
            self._query(row, one["variant"])
            for row in rows
            for one in row["variants"]
            if one.get("variant") is not None
        )
        answers = {query: self._known[query] for query in queries if query in self._known}
        left = [query for query in queries if query not in answers]
        left.sort(key=lambda query: sum(map(len, query)))
        size = _QUERIES_AT_ONCE[self._worker.device]
        for start in range(0, len(left), size):
            some = left[start : start + size]
            answers.update(zip(some, self._victim.classify(some), strict=True))
            self._worker.progress(work * len(some) / len(left))
        return answers

    def _samples(self, row: Cells, answers: Mapping[Query, Prediction]) -> Iterator[Cells]:
        label = self._class_of[row["data_label"]]
        shared = {name: row[name] for name in EXAMPLE.names} | {
            "example": row["id"],
            "label": label,
            "clean_prediction": answers[self._query(row, row["text"])].label,
        }
        for one in row["variants"]:
            sample = shared | one | {"id": sample_id(row["id"], one["group"], one["number"])}
            if (text := one.get("variant")) is not None:
                answer = answers[self._query(row, text)]
                sample |= {
                    "changed": text != row["text"],
                    "prediction": answer.label,
                    "correct": None if answer.error else answer.label == label,
                    "label_probability": _probability(answer, label),
                    "reply": answer.reply,
                    "refused": answer.refused,
                    "truncated": answer.is_cut,
                    "error": answer.error,
                }
            yield sample

    def _query(self, row: Cells, text: str) -> Query:
        return query_of(text, row["other_text"], self._settings.side)


def _probability(answer: Prediction, label: str) -> float | None:
    if not answer.scores or label not in answer.scores:
        return None
    top = max(answer.scores.values())
    total = sum(math.exp(score - top) for score in answer.scores.values())
    return math.exp(answer.scores[label] - top) / total
