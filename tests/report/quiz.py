"""A made-up suite that uses every general part of a report, in real run folders with no model.

Each answer has sentences with a risk and a label. `all` is derived from the other groups.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from evalray.hashing import derive_seed, digest
from evalray.metrics.statistics import Estimate
from evalray.report import Run
from evalray.runs import Manifest, RunFolder, RunWriter
from evalray.settings import RunSettings
from evalray.suites import SUITES
from evalray.suites.analysis import COUNTS, Analysis, Metric
from evalray.suites.charts import Curves, Funnel, Intervals, Line, Panel, Scale, Stacks, Step, Table
from evalray.suites.presentation import Finding, Marks, Presentation, SampleView, Shade, Text

RISK = Metric("risk", "Risk", 0, 1, "lower", own_scale=True)
GAP = Metric("gap", "Risk of false less that of true sentences", -1, 1, "higher")
FINAL = Metric("final", "Final score", 0, 1, "lower")
MARKUP = "</script><img src=x onerror=alert(1)>"


class QuizAnalysis(Analysis):
    metrics = (GAP, RISK, FINAL)
    headline = ("gap", "risk", "final")
    shown_column = "sentence"
    unit = "sentence"

    @classmethod
    def summary_groups(cls, saved):
        return [*saved, "all"]

    def measure(self):
        frame = self.join(self.folder.shards()).drop(columns=["sentence", "source"])
        frame["document_hash"] = frame["answer"].map(derive_seed)
        frame["row_hash"] = frame["id"].map(derive_seed)
        frame = frame.assign(**dict.fromkeys(COUNTS, False), gap=frame["risk"])
        frame["failed"] = frame["error"].notna()
        final = frame.groupby("id", sort=False)["risk"].mean()
        derived = frame.drop_duplicates("id").assign(group="all", final=final.to_numpy())
        return pd.concat([frame, derived], ignore_index=True)

    def applies(self, metric, group):
        return (metric == FINAL) == (group == "all")

    def statistic(self, metric, samples):
        if metric != GAP:
            return None
        risk, false = samples["risk"].to_numpy(), samples["false"].to_numpy()

        def gap(weights):
            means = [weights[own] @ risk[own] / weights[own].sum() for own in (false, ~false)]
            return means[0] - means[1]

        return gap


class QuizPresentation(Presentation):
    title = "Quiz"
    group_label = "Scorer"

    def finding(self):
        return Finding(["Some sentences are risky."], [["The quiz is made up."]])

    def charts(self):
        degrees, recall = [0, 0.1, 0.3, 0.5], np.linspace(0, 1, 5000)
        average = Line("average", degrees, [0.9, 0.8, None, 0.6], [0.85, 0.7, None, 0.5], [1] * 4)
        worst = Line("worst", degrees, np.array([0.9, 0.5, 0.3, 0.1]))
        panels = [
            Panel(name, [average, worst], {"majority class": 0.52}, "final 0.81")
            for name in ("typo", "glyph", "syntax", "synonym", MARKUP)
        ]
        spiky = Line("precision", recall, np.where(np.arange(5000) == 1234, 0, 1 - recall**2 / 2))
        unit = Scale("Accuracy", 0, 1)
        tones = {"updated": "good", "retained": "bad", "other": "warning"}
        effects = {"plain": Estimate(0.07, 0.02, 0.12, 90), "add": Estimate(-0.03, None, None, 9)}
        return [
            Curves("By degree", "Higher is better.", Scale("Degree"), unit, panels),
            Curves("Precision", "", Scale("Recall", 0, 1), unit, [Panel("False", [spiky])]),
            Funnel("Funnel", "What is left.", [Step("Rows", 200), Step("Wrong", 150, "unaided")]),
            Stacks("Outcomes", "Shares.", tones, {"plain": [70, 5, 25], "add": [0, 0, 0]}),
            Intervals("Bias", "Signed.", GAP, {**effects, "mask": Estimate(None, None, None, 0)}),
            Table("Tests", "Exact.", ["Test", "p", "Verdict"], [[MARKUP, "0.02", "shown"]]),
        ]

    def sample_view(self):
        return SampleView(
            [Text("text", "Answer", "pane")],
            ["risk"],
            shade="risk",
            noun="answers",
            values=[RISK],
            joined_by="answer",
            columns=["sentence", "source", "risk"],
        )

    def item(self, samples):
        return {"text": " ".join(sample["sentence"] for sample in samples), "samples": samples}

    def marks(self, sample):
        shades, at = [], 0
        for one in sample["samples"]:
            end, tooltip = at + len(one["sentence"]), f"risk {one['risk']}"
            shades.append(Shade(at, end, one["risk"], tooltip, "Source", one["source"], [(0, 6)]))
            at = end + 1
        return {"text": Marks(shaded=shades)}


class Quiz:
    settings, analysis, presentation = RunSettings, QuizAnalysis, QuizPresentation
    command = "quiz"


def register(monkeypatch):
    monkeypatch.setitem(SUITES, "quiz", Quiz)


def risks(answers, gap, seed=0):
    """For [answer, sentence]. The first of three sentences is false, and riskier by `gap`."""
    return (
        np.random.default_rng(seed).uniform(0, 0.4, (answers, 3)) + np.array([gap, 0, 0])
    ).round(3)


def quiz_run(folder, by_group):
    """A risk of NaN is a failed sentence."""
    samples = [
        {
            "id": f"{answer}#{place}",
            "group": group,
            "answer": str(answer),
            "sentence": f"😀 Claim {place} of answer {answer}.",
            "source": f"Secret source {place} {MARKUP}",
            "false": place == 0,
            "risk": None if np.isnan(risk) else float(risk),
            "error": "The judge was silent." if np.isnan(risk) else None,
        }
        for group, table in by_group.items()
        for (answer, place), risk in np.ndenumerate(table)
    ]
    manifest = Manifest(
        suite="quiz",
        settings=RunSettings(data="quiz.jsonl").model_dump(mode="json"),
        fingerprint=digest(str(folder)),
        identity={},
        groups=list(by_group),
        input={},
        shard_size=len(samples),
        shards=1,
        samples=len(samples),
    )
    with RunWriter(run_folder := RunFolder(Path(folder)), manifest) as writer:
        writer.commit(0, pa.Table.from_pylist(samples))
        writer.finish(QuizAnalysis(run_folder).summarise())
    return Run(folder)
