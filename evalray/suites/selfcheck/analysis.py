"""The numbers of a selfcheck run.

Its measurements have a row for each answer under each scorer, and not for each sentence: two
models answer one prompt in different sentences, and a failed answer has none.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from evalray.metrics.resampling import Statistic
from evalray.metrics.statistics import Estimate
from evalray.suites.analysis import COUNTS, REFUSED, Analysis, Basis, Metric, share_column
from evalray.suites.grading import READING
from evalray.suites.selfcheck.export import answer_sheet, passage_file
from evalray.suites.selfcheck.labelled import FOLDS, TASKS, Labelled
from evalray.suites.selfcheck.notes import write_notes
from evalray.suites.selfcheck.verdicts import lacks_verdict

SCORE = Metric("score", "Mean score of a sentence", 0, None, "lower", decimals=3, own_scale=True)
FLAGGED = Metric("flagged", "Share of sentences flagged", 0, 1, "lower", own_scale=True)
_UNREADABLE = Metric("unreadable", "Share of unreadable replies", 0, 1, "lower", compared="never")
_RANKING = (
    *(Metric(f"auc_pr_{key}", f"AUC-PR, {task}", 0, 100, "higher") for key, task in TASKS.items()),
    *(
        Metric(f"ap_{key}", f"Average precision, {task}", 0, 100, "higher")
        for key, task in TASKS.items()
    ),
    Metric("pearson", "Pearson correlation of answers", -100, 100, "higher"),
    Metric("spearman", "Spearman correlation of answers", -100, 100, "higher"),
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
_WITH_LABELS = {
    metric.name: replace(metric, decimals=2)
    for metric in (
        *_RANKING,
        *(Metric(*named, 0, 100, "higher", compared="never") for named in _VERDICTS.items()),
    )
}
_COLUMNS = (
    *("passage", "group", "position", "score", "flagged", "label", "passage_score", "error"),
    *("finish_reason", "refused", "counts", "sentence", "response", "document_hash", "row_hash"),
)


class SelfcheckAnalysis(Analysis):
    metrics = (SCORE, FLAGGED, _UNREADABLE, REFUSED, *_WITH_LABELS.values())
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
        frame = pd.concat(map(self._measure, self.folder.shards(_COLUMNS)), ignore_index=True)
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
        return (
            name != "unreadable" or self.manifest.identity["scorers"][group]["scorer"] == "prompt"
        )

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
        if metric is SCORE and len(samples):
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
        return write_notes(self.measurements, self._counted, self.labelled, self.manifest)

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
                {
                    "group": group,
                    "value": own.threshold,
                    "answers": len(own.answers),
                    "folds": FOLDS,
                }
                for group, own in self.labelled.items()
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
