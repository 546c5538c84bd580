"""How a selfcheck run reads: its tables and curves, and each answer with its sentences shaded."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from evalray.metrics.bootstrap import Floats
from evalray.suites.analysis import Metric
from evalray.suites.charts import Curves, Line, Panel, Scale, Table
from evalray.suites.formatting import format_estimate, format_number
from evalray.suites.presentation import (
    Chart,
    Excerpt,
    Finding,
    Marks,
    Presentation,
    SampleView,
    Text,
)
from evalray.suites.selfcheck.analysis import SelfcheckAnalysis
from evalray.suites.selfcheck.finding import find_result
from evalray.suites.selfcheck.labelled import TASKS
from evalray.suites.selfcheck.scorers import kind_of
from evalray.suites.selfcheck.shading import COLUMNS, Shading, shaded_answer
from evalray.suites.selfcheck.suspects import find_suspects

_TEXTS = (
    Text("prompt", "Prompt", "pane"),
    Text("response", "Answer", "pane"),
    Text("samples", "Samples", "folded"),
    Text("unreadable_replies", "Replies of the judge that could not be read", "folded"),
    Text("sent_prompt", "Prompt, as it was sent", "folded"),
    Text("thinking", "Thinking", "folded"),
)
_VALUES = (
    Metric("passage_score", "Score of the answer", 0, None, "lower", decimals=3),
    Metric("highest", "Highest score of a sentence", 0, None, "lower", decimals=3),
    Metric("flagged", "Share of sentences flagged", 0, 1, "lower"),
    Metric("mean_label", "Mean label, 1 for all invented", 0, 1, "lower"),
)
# Scores without a fixed scale are shaded between these quantiles of the run's.
_SHADED_BETWEEN = (0.05, 0.95)


class SelfcheckPresentation(Presentation):
    title = "Hallucination"
    group_label = "Scorer"
    analysis: SelfcheckAnalysis

    def finding(self) -> Finding:
        return find_result(self.analysis)

    def overview(self) -> Sequence[Table]:
        if self.analysis.has_labels:
            return (self._detection(), self._thresholds(), self._scores())
        return (self._scores(),)

    def excerpts(self) -> Mapping[str, Sequence[Excerpt]]:
        return find_suspects(self.analysis)

    def charts(self) -> Sequence[Chart]:
        if not self.analysis.has_labels:
            return (self._scores(),)
        curves = Curves(
            "Precision and recall",
            "Each point flags the sentences from one score up, or for Factual from one score down.",
            Scale("Recall", 0, 1),
            Scale("Precision", 0, 1),
            list(self._panels()),
        )
        return (curves, *self.overview())

    def sample_view(self) -> SampleView:
        frame, has_prompts = self.analysis.measurements, self.analysis.manifest.input["has_prompts"]
        return SampleView(
            [text for text in _TEXTS if text.column != "prompt" or has_prompts],
            ranked_by=["passage_score", "highest"],
            shade="darker: more likely invented",
            noun="answers",
            values=[one for one in _VALUES if one.name in frame and frame[one.name].notna().any()],
            joined_by="passage",
            columns=COLUMNS,
        )

    def item(self, samples: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        return shaded_answer(samples, self._shadings[samples[0]["group"]])

    def marks(self, sample: Mapping[str, Any]) -> Mapping[str, Marks]:
        return {"response": Marks(shaded=sample["shades"])}

    @cached_property
    def _shadings(self) -> dict[str, Shading]:
        shadings = {}
        for group, scorer in self.analysis.manifest.input["scorers"].items():
            scores: Floats = np.concatenate([[], *self.analysis.samples_of(group)["scores"]])
            low, high = 0.0, 1.0
            if scorer["midpoint"] is None and not np.isnan(scores).all():
                low, high = np.nanquantile(scores, _SHADED_BETWEEN)
            name = self.analysis.manifest.identity["scorers"][group]["scorer"]
            shadings[group] = Shading(low, high, reads_meaning=name in ("nli", "prompt", "mqag"))
        return shadings

    def _cell(self, group: str, name: str, with_interval: bool = False) -> str:
        metric = next(one for one in self.analysis.metrics if one.name == name)
        found = self.analysis.figure(group, name)
        if with_interval:
            return format_estimate(found, metric)
        return format_number(found.value, metric)

    def _scores(self) -> Table:
        read = self.analysis.manifest.input
        rows = []
        for group in self.analysis.groups:
            low, high = read["scorers"][group]["range"]
            given = read["thresholds"].get(group)
            flags = [
                f"{given['value']:.4g}" if given else "n/a",
                self._cell(group, "flagged", True),
            ]
            rows.append(
                [
                    *(group, f"{self.analysis.estimates[group, 'score'].n:,}"),
                    self._cell(group, "score", True),
                    f"{low:g} up" if high is None else f"{low:g} to {high:g}",
                    *(flags if read["thresholds"] else ()),
                ]
            )
        columns = ["scorer", "sentences", "mean score", "scale"]
        columns += ["threshold", "share flagged"] if read["thresholds"] else []
        meanings = {kind_of(group): one["meaning"] for group, one in read["scorers"].items()}
        caption = "Higher is more likely invented. 95% intervals are in brackets."
        caption += "".join(f" {name}: {meaning}" for name, meaning in meanings.items())
        return Table("Scores", caption, columns, rows)

    def _detection(self) -> Table:
        rows = [
            [
                group,
                *(
                    f"{self._cell(group, f'auc_pr_{task}')} / {self._cell(group, f'ap_{task}')}"
                    for task in TASKS
                ),
                *(self._cell(group, name) for name in ("pearson", "spearman")),
            ]
            for group in self.analysis.groups
        ]
        chances = map(self._chance, TASKS)
        rows.append(["chance", *("n/a" if c is None else f"{c:.2f}" for c in chances), "0", "0"])
        return Table(
            "Against the labels",
            "AUC-PR / average precision of sentences, and correlations of answers, times 100.",
            ["scorer", *TASKS.values(), "Pearson", "Spearman"],
            rows,
        )

    def _thresholds(self) -> Table:
        rows = [
            [
                group,
                "n/a" if own.threshold is None else f"{own.threshold:.4g}",
                self._cell(group, "heldout_balanced_accuracy", with_interval=True),
                *(self._cell(group, f"heldout_{name}") for name in ("precision", "recall")),
            ]
            for group, own in self.analysis.labelled.items()
        ]
        return Table(
            "Fitted thresholds",
            "Judged on held-out answers. Another run flags by them with --threshold-from RUN.",
            ["scorer", "flags above", "balanced accuracy", "precision", "recall"],
            rows,
        )

    def _chance(self, task: str) -> float | None:
        """Over the sentences of the scorer that lost the fewest."""
        tasks = (own.tasks[task] for own in self.analysis.labelled.values())
        return max(tasks, key=lambda one: len(one.scores)).chance

    def _panels(self) -> Iterator[Panel]:
        for task, title in TASKS.items():
            curves = {
                g: own.tasks[task].ranking.curve() for g, own in self.analysis.labelled.items()
            }
            lines = [
                Line(group, x.tolist(), y.tolist()) for group, (x, y) in curves.items() if len(x)
            ]
            if lines:
                yield Panel(title, lines, {"chance": (self._chance(task) or 0) / 100})
