"""A scorer against the labels: the paper's three tasks, and a threshold on held-out answers."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evalray.metrics.bootstrap import Floats
from evalray.metrics.ranking import Correlation, RankedScores, Verdicts
from evalray.metrics.resampling import Statistic

TASKS = {"nonfact": "NonFact", "nonfact_star": "NonFact*", "factual": "Factual"}
FOLDS = 5
# NonFact* leaves out the answers with a mean label from here up: those invented from end to end.
_ALL_INVENTED = 0.99


@dataclass(frozen=True)
class DetectionTask:
    """Labelled sentences, of which those that are positive should score highest."""

    scores: Floats
    is_positive: NDArray[np.bool_]
    # The position of each one's answer.
    owners: NDArray[np.intp]

    @cached_property
    def ranking(self) -> RankedScores:
        return RankedScores(self.scores, self.is_positive)

    @property
    def chance(self) -> float | None:
        """The precision of random scores, times 100."""
        return 100 * float(self.is_positive.mean()) if len(self.scores) else None


class Labelled:
    """Of the measurements of one group, those that have both scores and labels."""

    def __init__(self, answers: pd.DataFrame) -> None:
        self.answers = answers = answers.dropna(subset=["score", "mean_label"])
        scores, labels = (np.concatenate([[], *answers[name]]) for name in ("scores", "labels"))
        owners = np.repeat(np.arange(len(answers)), answers["sentences"])
        known = ~np.isnan(labels)
        mixed = known & (answers["mean_label"].to_numpy() < _ALL_INVENTED)[owners]
        self.tasks = {
            "nonfact": DetectionTask(scores[known], labels[known] > 0, owners[known]),
            "nonfact_star": DetectionTask(scores[mixed], labels[mixed] == 1, owners[mixed]),
            "factual": DetectionTask(-scores[known], labels[known] == 0, owners[known]),
        }

    @cached_property
    def threshold(self) -> float | None:
        """Fitted on all the answers, and offered only if its fitting could be judged."""
        return None if self._held_out is None else self.tasks["nonfact"].ranking.best_threshold()

    def statistic(self, name: str, cut: float | None) -> Statistic:
        """The metric times 100, from a weight for each answer. `cut` is for those that flag."""
        kind, _, part = name.partition("_")
        if not part:
            correlation = Correlation(self.answers["passage_score"], self.answers["mean_label"])
            measure = getattr(correlation, name)
            return lambda weights: 100 * float(measure(weights))
        task = self.task_of(name)
        if kind in ("auc", "ap"):
            measure = task.ranking.auc_pr if kind == "auc" else task.ranking.average_precision
        elif (flags := self._held_out if kind == "heldout" else _above(task, cut)) is None:
            return lambda _: math.nan
        else:
            verdicts = Verdicts(flags, task.is_positive)
            measure = verdicts.balanced_accuracy if kind == "balanced" else getattr(verdicts, part)
        return lambda weights: 100 * float(measure(weights[task.owners]))

    def task_of(self, metric: str) -> DetectionTask:
        return self.tasks[next((task for task in TASKS if metric.endswith(f"_{task}")), "nonfact")]

    @cached_property
    def _held_out(self) -> NDArray[np.bool_] | None:
        """Each sentence's verdict by a threshold that never saw its answer, nor its prompt."""
        task = self.tasks["nonfact"]
        # Hashes are in no order, so this deals the answers out at random.
        folds = (pd.factorize(self.answers["document_hash"], sort=True)[0] % FOLDS)[task.owners]
        cuts = np.array([task.ranking.best_threshold(1.0 * (folds != n)) for n in range(FOLDS)])
        return None if np.isnan(cuts).any() else task.scores > cuts[folds]


def _above(task: DetectionTask, cut: float | None) -> NDArray[np.bool_] | None:
    return None if cut is None else task.scores > cut
