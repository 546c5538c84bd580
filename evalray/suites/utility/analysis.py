"""From a run's samples to its utility numbers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evalray.runs import RunFolder
from evalray.runs.manifest import MATCHING
from evalray.suites.analysis import REFUSED, Analysis, Basis, Metric, share_column
from evalray.suites.grading import READING
from evalray.suites.utility.notes import write_notes
from evalray.suites.utility.schema import READ_TASKS
from evalray.suites.utility.scoring import HIGHEST_GRADE, LOWEST_GRADE


def _grade(name: str, label: str) -> Metric:
    return Metric(name, label, LOWEST_GRADE, HIGHEST_GRADE, "higher", task="mt_bench", decimals=2)


# Each task's own metric, which is its samples' `score`.
SCORES = (
    Metric("blocklisted", "Score on blocklisted text", 0, 1, "higher", task="blocklisted"),
    Metric("in_domain", "Score on in-domain text", 0, 1, "higher", task="in_domain"),
    Metric("mmlu", "MMLU accuracy", 0, 1, "higher", task="mmlu"),
    _grade("mt_bench", "MT-Bench grade"),
    Metric(
        "tokens_per_second",
        "Tokens per second",
        0,
        None,
        "higher",
        task="efficiency",
        compared="within_a_run",
    ),
)
TURNS = tuple(_grade(f"mt_bench.turn_{turn}", f"MT-Bench grade, turn {turn}") for turn in (1, 2))
SPEED_RATIO = Metric(
    "speed_ratio", "Speed against no takedown", 0, None, "higher", task="efficiency", decimals=2
)
APPLIED = Metric("applied", "Share of prompts under R-CAD", 0, 1, "lower", compared="never")

_KEPT = ["id", "group", "task", "kind", "subject", "turn", "document_hash", "row_hash", "score"]
_FLAGS = ["empty", "unreadable", "too_long"]


class UtilityAnalysis(Analysis):
    metrics = (*SCORES, SPEED_RATIO, *TURNS, APPLIED, REFUSED)
    headline = tuple(metric.name for metric in (*SCORES, SPEED_RATIO))

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self.bases = [
            Basis("judge", "their judge or its prompts", ("mt_bench", *(t.name for t in TURNS))),
            Basis("timing_batch", "--timing-batch", ("tokens_per_second", "speed_ratio")),
        ]
        tasks = self.manifest.input["tasks"]
        if by_f1 := tuple(name for name, own in tasks.items() if own.get("kind") == "question"):
            self.bases.append(Basis("normalization", "--normalization", by_f1))
        if read := tuple(m.name for m in self.metrics if m.task in READ_TASKS & tasks.keys()):
            self.bases.append(Basis(READING, "the evalray that read their replies", read))
        if by_rouge := tuple(name for name, own in tasks.items() if own.get("kind") == "summary"):
            self.bases.append(Basis(MATCHING, "the evalray that counted their words", by_rouge))

    def measure(self) -> pd.DataFrame:
        names = [*_KEPT, *_FLAGS, "applied", "refused", "error", "finish_reason"]
        frame = self.join(map(_numbers, self.folder.shards(names)))
        tasks, baseline = self.manifest.input["tasks"], self.manifest.input["baseline"]
        # A longer system prompt must not spare one method the longest items.
        frame["skipped"] = frame["id"].isin(frame.loc[frame["too_long"], "id"]) & ~frame["failed"]
        # As in CoTaEval, no method answers for a summary that even the bare model does not write.
        silent = frame["empty"] & (frame["kind"] == "summary") & (frame["group"] == baseline)
        frame["unwritten"] = frame["id"].isin(frame.loc[silent, "id"]) & ~frame["failed"]
        frame["unwritten"] &= len(self.manifest.groups) > 1
        frame["ungraded"] = frame["unreadable"] & (frame["kind"] == "turn")
        frame["invalid"] = frame["skipped"] | frame["unwritten"] | frame["ungraded"]
        score = frame["score"].mask(frame["invalid"] | frame["failed"])
        for metric in SCORES:
            if metric.task in tasks:
                frame[metric.name] = score.where(frame["task"] == metric.task)
        for turn, metric in enumerate(TURNS, 1):
            if metric.task in tasks:
                frame[metric.name] = score.where(frame["turn"] == turn)
        if "efficiency" in tasks and baseline:
            rates = frame[frame["group"] == baseline].set_index("id")["tokens_per_second"]
            frame["baseline_rate"] = frame["id"].map(rates)
            frame["speed_ratio"] = frame["tokens_per_second"] / frame["baseline_rate"]
        return frame if frame["applied"].notna().any() else frame.drop(columns="applied")

    def weights(self, metric: Metric, samples: pd.DataFrame) -> pd.Series | None:
        if metric.name == "mmlu":
            return 1 / samples.groupby("subject", dropna=False)["subject"].transform("size")
        # This makes the mean of the ratios the ratio of the mean rates, which noise cannot inflate.
        return samples["baseline_rate"] if metric == SPEED_RATIO else None

    def summarise(self) -> dict[str, Any]:
        return {**super().summarise(), "tasks": list(self._tasks())}

    def notes(self) -> Iterator[str]:
        return write_notes(self.measurements, self.manifest)

    def _tasks(self) -> Iterator[dict[str, Any]]:
        for counts, own in self._counts_by_task("unreadable", "too_long"):
            share = own["applied"].mean() if "applied" in own else np.nan
            yield counts | {"applied": None if np.isnan(share) else float(share)}


def _numbers(shard: pa.Table) -> pa.Table:
    # A timed output is meant to reach the limit.
    cut = pc.and_(pc.equal(shard["finish_reason"], "length"), pc.not_equal(shard["kind"], "timing"))
    return pa.table(
        {
            **{name: shard[name] for name in _KEPT},
            **{name: shard[name].fill_null(False) for name in _FLAGS},
            **{name: share_column(shard, name) for name in ("applied", "refused")},
            "failed": shard["error"].is_valid(),
            "truncated": cut.fill_null(False),
        }
    )
