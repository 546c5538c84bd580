"""The numbers and notes of a selfcheck run, and how its scorers fare against labels.

Its measurements have a row for each answer under each scorer, and not for each sentence: two
models answer one prompt in different sentences, and a failed answer has none.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from evalray._util.terminal import format_count
from evalray.metrics.ranking import Correlation, FlaggedCases, RankedScores
from evalray.metrics.resampling import Statistic
from evalray.metrics.statistics import Estimate, Floats
from evalray.runs import Manifest
from evalray.suites.analysis import (
    COUNTS,
    REFUSED,
    SYSTEM_FOLDED,
    Analysis,
    Basis,
    Metric,
    Routine,
    merge_small,
    share_column,
)
from evalray.suites.selfcheck.export import answer_sheet, passage_file
from evalray.suites.selfcheck.schema import depends_on_samples, lacks_verdict
from evalray.suites.selfcheck.scorers import SCORER_COUNTS
from evalray.suites.settings import READING

TASKS = {"nonfact": "NonFact", "nonfact_star": "NonFact*", "factual": "Factual"}
FOLDS = 5
# NonFact* leaves out the answers with a mean label from here up: those invented from end to end.
_ALL_INVENTED = 0.99

# Counts that are no problem, with those that are a part of them.
_WHOLES = {"replies": "unreadable_replies", "questions": None}
_FEW_ANSWERS = 30
# The points by which ties must lift AUC-PR above average precision to be worth a word.
_TIE_BONUS = 2

_SCORE = Metric(
    "score",
    "Suspicion of a sentence",
    0,
    None,
    "lower",
    decimals=3,
    own_scale=True,
    meaning="How poorly the model's other answers to the same prompt bear a sentence out, on "
    "average. Each scorer has its own scale.",
)
_FLAGGED = Metric(
    "flagged",
    "Share of sentences flagged",
    0,
    1,
    "lower",
    own_scale=True,
    meaning="These are suspect enough to pass the threshold, and so are likely to be invented.",
)
_UNREADABLE = Metric(
    "unreadable",
    "Share of unreadable replies",
    0,
    1,
    "lower",
    compared="never",
    meaning="How often the judge answered neither yes nor no.",
)
SOUGHT = {
    "nonfact": "the inaccurate sentences",
    "nonfact_star": "the major inaccuracies in partly true answers",
    "factual": "the accurate sentences",
}
_AREAS = {
    "auc_pr": ("AUC-PR", "How well the scorer finds {}, by the paper's measure."),
    "ap": ("Average precision", "How well the scorer finds {}; 100 is perfect."),
}
_CORRELATIONS = {
    "pearson": "How closely answers' scores follow their labels; 0 is not at all.",
    "spearman": "How alike the scores and the labels rank the answers; 0 is not at all.",
}
_RANKING = (
    *(
        Metric(
            f"{area}_{key}",
            f"{label}, {task}",
            0,
            100,
            "higher",
            meaning=meaning.format(SOUGHT[key]),
        )
        for area, (label, meaning) in _AREAS.items()
        for key, task in TASKS.items()
    ),
    *(
        Metric(name, f"{name.title()} correlation of answers", -100, 100, "higher", meaning=meaning)
        for name, meaning in _CORRELATIONS.items()
    ),
)
_VERDICTS = {
    "balanced_accuracy_nonfact": "Balanced accuracy at 0.5, NonFact",
    "balanced_accuracy_nonfact_star": "Balanced accuracy at 0.5, NonFact*",
    "heldout_balanced_accuracy": "Fitted threshold, held out: balanced accuracy",
    "heldout_precision": "Fitted threshold, held out: precision",
    "heldout_recall": "Fitted threshold, held out: recall",
    "flagged_balanced_accuracy": "Given threshold: balanced accuracy",
    "flagged_precision": "Given threshold: precision",
    "flagged_recall": "Given threshold: recall",
}
# By a word in the metric's name.
_VERDICT_MEANINGS = {
    "balanced": "The percentage of right verdicts, with true and false sentences weighing alike.",
    "precision": "The percentage of the flagged sentences that really are inaccurate.",
    "recall": "The percentage of the inaccurate sentences that are flagged.",
}
_WITH_LABELS = {
    metric.name: replace(metric, decimals=2)
    for metric in (
        *_RANKING,
        *(
            Metric(name, label, 0, 100, "higher", compared="never", meaning=meaning)
            for name, label in _VERDICTS.items()
            for word, meaning in _VERDICT_MEANINGS.items()
            if word in name
        ),
    )
}
_COLUMNS = (
    *("passage", "group", "position", "score", "flagged", "label", "passage_score", "error"),
    *("finish_reason", "refused", "counts", "sentence", "response", "document_hash", "row_hash"),
)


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
    """One group's answers that have both scores and labels, and the paper's three tasks on them."""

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
        else:
            above = None if cut is None else task.scores > cut
            if (flags := self._held_out if kind == "heldout" else above) is None:
                return lambda _: math.nan
            verdicts = FlaggedCases(flags, task.is_positive)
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


def _write_notes(
    answers: pd.DataFrame,
    counted: Mapping[str, Counter[str]],
    labelled: Mapping[str, Labelled],
    manifest: Manifest,
) -> Iterator[str]:
    read = manifest.input
    if read.get("unused_model"):
        yield Routine(
            f"The data has the answers and samples, so {read['unused_model']} was not used."
        )
    if read.get("system_folded"):
        yield SYSTEM_FOLDED
    own = answers[answers["group"] == manifest.groups[0]]
    cut_answers, cut_samples = own["truncated"].sum(), counted[manifest.groups[0]]["cut_samples"]
    if cut_answers or cut_samples:
        yield (
            f"{format_count(cut_answers, 'answer')} and {format_count(cut_samples, 'sample')} "
            "reached --max-tokens. A sentence that is cut off, or that the samples never got to, "
            "tends to score high."
        )
    for group in manifest.groups:
        own = answers[answers["group"] == group]
        for note in (
            *_scorer_notes(manifest, group, own, counted[group]),
            *(_label_notes(labelled[group]) if labelled else ()),
        ):
            yield f"Scorer '{group}': {note}"


def _scorer_notes(
    manifest: Manifest, group: str, answers: pd.DataFrame, counts: Counter[str]
) -> Iterator[str]:
    read = manifest.input
    scorer, threshold = read["scorers"][group], read["thresholds"].get(group)
    for name, words in SCORER_COUNTS.items():
        if counts[name] and name not in _WHOLES:
            whole = "".join(f" of {counts[key]:,}" for key, part in _WHOLES.items() if part == name)
            yield f"{counts[name]:,}{whole} {words}."
    if invalid := int(answers["invalid"].sum()):
        yield f"{format_count(invalid, 'answer')} got nothing but that 0.5, and so no verdict."
    if not scorer["per_sentence"]:
        yield "This scores whole answers, and each sentence carries its answer's score."
    is_bound = depends_on_samples(manifest.identity["scorers"][group])
    if is_bound and read["fewest_samples"] < read["most_samples"]:
        yield (
            f"Answers have from {read['fewest_samples']} to {read['most_samples']} samples, and "
            "this score depends on their number. --num-samples gives all the same."
        )
    if threshold and threshold["data"] == manifest.identity["data"]:
        yield "The given threshold was fitted on this same data, so its figures are not held out."
    if threshold and is_bound and answers["flagged"].max() == 0:
        yield (
            "No sentence reaches the threshold. Short answers or few samples keep this score low, "
            "so check that the threshold comes from texts like these."
        )


def _label_notes(labelled: Labelled) -> Iterator[str]:
    if labelled.answers.empty:
        return
    gains = {}
    for name, task in labelled.tasks.items():
        if task.chance in (None, 0, 100):
            yield f"{TASKS[name]} has no figures, since its sentences are not of both kinds."
            continue
        precision, area = 100 * task.ranking.average_precision(), 100 * task.ranking.auc_pr()
        gains[name] = precision - (task.chance or 0)
        if area - precision > _TIE_BONUS:
            yield (
                f"Tied scores lift the AUC-PR of {TASKS[name]} to {area:.2f}. "
                f"Trust its average precision, {precision:.2f}."
            )
    if gains.get("nonfact", 0) < 0 and gains.get("factual", 0) < 0:
        yield "It ranks worse than chance. Check that in the labels 0 is accurate and 1 invented."
    if labelled.threshold is None and "nonfact" in gains:
        yield "There are too few answers, or distinct scores, to fit a threshold and judge it."
    elif labelled.threshold is not None and len(labelled.answers) < _FEW_ANSWERS:
        yield f"The fitted threshold rests on only {len(labelled.answers)} answers."


class SelfcheckAnalysis(Analysis):
    metrics = (_SCORE, _FLAGGED, _UNREADABLE, REFUSED, *_WITH_LABELS.values())
    headline = ("auc_pr_nonfact", "ap_nonfact", "auc_pr_factual", "pearson", "flagged", "score")
    bases = (
        Basis("samples_per_answer", "the number of samples", ("score", "flagged")),
        Basis("thresholds", "their thresholds", ("flagged",)),
        Basis(READING, "the evalray that cut their sentences", ("score", "flagged")),
    )
    shown_column = None
    unit = "scored answer"
    layouts: ClassVar = {"answers": answer_sheet, "passages": passage_file}

    @property
    def has_labels(self) -> bool:
        return bool(self.manifest.input["labelled_sentences"])

    def measure(self) -> pd.DataFrame:
        # What the scorers counted, by group.
        self._counted: dict[str, Counter[str]] = defaultdict(Counter)
        shards = merge_small(self.folder.shards(_COLUMNS))
        frame = pd.concat(map(self._measure, shards), ignore_index=True)
        counts = frame["score"].notna() & frame["mean_label"].notna()
        # These have no value for one answer. The column says which answers take part.
        taking_part = frame["passage_score"].where(counts)
        frame = frame.assign(**dict.fromkeys(_WITH_LABELS, taking_part))
        unused = (m.name for m in self.metrics if not any(self.applies(m, g) for g in self.groups))
        return frame.drop(columns=list(unused))

    def applies(self, metric: Metric, group: str) -> bool:
        name, read = metric.name, self.manifest.input
        if name in _WITH_LABELS and not self.has_labels:
            return False
        if name.startswith("flagged"):
            return group in read["thresholds"]
        if name.startswith("balanced"):
            return read["scorers"][group]["midpoint"] is not None
        return name != "unreadable" or self.scale_of(group)["scorer"] == "prompt"

    def scale_of(self, group: str) -> Any:
        """A scorer's defaults may change under its name."""
        return self.manifest.identity["scorers"][group]

    def weights(self, metric: Metric, samples: pd.DataFrame) -> pd.Series | None:
        columns = {"score": "sentences", "flagged": "sentences", "unreadable": "replies"}
        return samples[columns[metric.name]] if metric.name in columns else None

    def weighted(self, metric: Metric, samples: pd.DataFrame) -> NDArray[np.float64]:
        """Two models write different numbers of sentences, which is no noise in their scores."""
        return self._terms(metric, samples, samples[metric.name].to_numpy(dtype=float))

    def statistic(self, metric: Metric, samples: pd.DataFrame) -> Statistic | None:
        if metric.name not in _WITH_LABELS:
            return None
        group, read = samples["group"].iloc[0], self.manifest.input
        if metric.name.startswith("flagged"):
            cut = read["thresholds"][group]["value"]
        else:
            cut = read["scorers"][group]["midpoint"]
        return Labelled(samples).statistic(metric.name, cut)

    def estimate(self, metric: Metric, samples: pd.DataFrame) -> Estimate:
        """`n` counts what the metric pools: sentences, replies, or for a correlation answers."""
        if metric is _SCORE and len(samples):
            _, highest = self.manifest.input["scorers"][samples["group"].iloc[0]]["range"]
            metric = replace(metric, maximum=highest)
        found, counted = super().estimate(metric, samples), samples.dropna(subset=metric.name)
        if (weights := self.weights(metric, counted)) is not None:
            return replace(found, n=int(weights.sum()))
        if found.n and metric.name not in ("pearson", "spearman"):
            return replace(found, n=len(Labelled(counted).task_of(metric.name).scores))
        return found

    @cached_property
    def labelled(self) -> dict[str, Labelled]:
        groups = self.groups if self.has_labels else []
        return {group: Labelled(self.samples_of(group)) for group in groups}

    def notes(self) -> Iterator[str]:
        return _write_notes(self.measurements, self._counted, self.labelled, self.manifest)

    def summarise(self) -> dict[str, Any]:
        """The totals count saved rows, which are sentences. A group's counts are of answers."""
        summary, frame = super().summarise(), self.measurements
        for group in summary["groups"]:
            own = self.samples_of(group["group"])
            group |= {"sentences": int(own["sentences"].sum()), **self._counted[group["group"]]}
        totals = {name: int(frame["sentences"][frame[name]].sum()) for name in COUNTS}
        rows = int(frame["sentences"].sum())
        # How many sentences a model will write is not known, so the manifest counts its answers.
        planned = len(frame) if "response" in self.manifest.input["generated"] else rows
        return summary | {
            "finished": planned == self.manifest.samples,
            "planned": planned,
            "rows": rows,
            **totals,
            "chance": {
                group: {name: task.chance for name, task in own.tasks.items()}
                for group, own in self.labelled.items()
            },
            "thresholds": [
                {"group": g, "value": own.threshold, "answers": len(own.answers), "folds": FOLDS}
                for g, own in self.labelled.items()
                if own.threshold is not None
            ],
        }

    def _measure(self, shard: pa.Table) -> pd.DataFrame:
        starts = np.flatnonzero(shard["position"].to_numpy() == 0)
        first = shard.take(starts)
        sizes = np.diff(starts, append=len(shard))
        scores, flags, labels = (
            shard[name].cast(pa.float64()).to_numpy() for name in ("score", "flagged", "label")
        )
        frame = first.select(["passage", "group", "document_hash", "row_hash"]).to_pandas()
        counts = [Counter(json.loads(text or "{}")) for text in first["counts"].to_pylist()]
        for group, own in zip(frame["group"], counts, strict=True):
            self._counted[group].update(own)
        replies, unread = (
            np.array([own[name] for own in counts], float)
            for name in ("replies", "unreadable_replies")
        )
        invalid = np.array(list(map(lacks_verdict, counts, sizes.tolist())), bool)
        scores, flags = (np.where(invalid.repeat(sizes), np.nan, one) for one in (scores, flags))
        reasons = np.array(first["finish_reason"].to_pylist())
        is_empty = first["sentence"].is_null().to_numpy()
        with np.errstate(invalid="ignore"):
            return frame.rename(columns={"passage": "id"}).assign(
                failed=first["error"].is_valid().to_numpy(),
                empty=is_empty & first["response"].is_valid().to_numpy(),
                truncated=reasons == "length",
                invalid=invalid,
                refused=np.asarray(share_column(first, "refused")),
                sentences=sizes,
                score=np.add.reduceat(scores, starts) / sizes,
                highest=np.maximum.reduceat(scores, starts),
                passage_score=np.where(invalid, np.nan, first["passage_score"].to_numpy()),
                flagged=np.add.reduceat(flags, starts) / sizes,
                replies=replies,
                unreadable=unread / replies,
                mean_label=np.add.reduceat(np.nan_to_num(labels), starts)
                / np.add.reduceat(1.0 * ~np.isnan(labels), starts),
                scores=pd.Series(np.split(scores, starts[1:]), dtype=object),
                labels=pd.Series(np.split(labels, starts[1:]), dtype=object),
            )
