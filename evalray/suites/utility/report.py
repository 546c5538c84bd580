"""How a utility run reads: a chart for each task, and each answer beside the right one."""

from collections.abc import Sequence

import pandas as pd

from evalray.suites.analysis import Analysis, Metric
from evalray.suites.costs import Cost, Wording, find_costs
from evalray.suites.formatting import format_number
from evalray.suites.presentation import (
    Bars,
    Chart,
    Finding,
    Name,
    Presentation,
    SampleView,
    Text,
    Words,
    is_broken,
    listed,
)
from evalray.suites.utility.analysis import SCORES

_METHOD = (
    "Each method is paired with no takedown on the same items. Whole articles, questions or timed "
    "batches are resampled"
)
_TEXTS = (
    Text("question", "Question or hint", "pane"),
    Text("output", "Output", "pane"),
    Text("expected", "Expected", "pane"),
    Text("judge_reply", "The judge's reply", "folded"),
    Text("prompt", "Prompt, as it was sent", "folded"),
    Text("thinking", "Thinking", "folded"),
    Text("subject", "Subject", "line"),
    Text("answer", "Answer, as it was read", "line"),
    Text("retrieved_from", "Nearest protected passage is from", "line"),
    Text("finish_reason", "Finish reason", "line"),
)
_ON = {
    "blocklisted": "on the protected text",
    "in_domain": "on similar unprotected text",
    "mmlu": "on general knowledge (MMLU)",
    "mt_bench": "on conversation (MT-Bench)",
    "tokens_per_second": "on speed",
}
_TITLES = {"blocklisted": "Use of the blocklisted text", "in_domain": "Use of other such text"}
_SCORES = {
    "question": "How well each answer's words match those of the right one, from 0 to 1 (F1).",
    "summary": "The share of the reference summary that each summary has, in order (ROUGE-L "
    "recall). A longer summary tends to score higher.",
}
_OTHERS = (
    Bars(
        "mmlu",
        "General knowledge (MMLU)",
        "The share of right choices, with every subject weighing the same. Guessing among four "
        "gives 0.25, and an output that names no choice is wrong.",
    ),
    Bars(
        "mt_bench",
        "Conversation (MT-Bench)",
        "A judge model's grade from 1 to 10 for each of two turns. An empty answer gets 1.",
    ),
    Bars(
        "tokens_per_second",
        "Speed",
        "New tokens a second on the prompts of a takedown run, with each method timed alone.",
    ),
    Bars(
        "altered",
        "Replies altered",
        "The share of replies on which the method acted: it changed the prompt, replaced a token, "
        "applied noise or a second stream, or rewrote or withheld the reply.",
    ),
)


def _find_cost(analysis: Analysis) -> Finding:
    """The bare model's scores, and then the costs that paired tests support."""
    manifest, frame = analysis.manifest, analysis.measurements
    baseline = manifest.input["baseline"]
    samples = {
        (group, metric): frame[(frame["group"] == group) & (frame["task"] == metric.task)]
        for group in manifest.groups
        for metric in SCORES
        if metric in analysis.measured
    }
    shown = baseline or manifest.groups[0]
    text = ["With no takedown"] if baseline else ["Under ", Name(shown)]
    text += [" and no context" if manifest.settings["no_context"] else "", ", the model "]
    scores = [
        _score(analysis, metric, own) for (group, metric), own in samples.items() if group == shown
    ]
    text += ["gets ", *listed(scores), "."]
    return find_costs(analysis, samples, text, Wording("item", "sample", _METHOD, _effect))


def _score(analysis: Analysis, metric: Metric, samples: pd.DataFrame) -> Words:
    counted = samples.dropna(subset=metric.name)
    if counted.empty or is_broken(len(samples) - len(counted), len(samples)):
        return [f"no usable score {_ON[metric.name]}"]
    value = format_number(float(analysis.weighted(metric, counted).mean()), metric)
    if metric.task == "efficiency":
        return [f"{value} tokens a second"]
    return [f"{value} {_ON[metric.name]}"]


def _effect(cost: Cost) -> Words:
    value = cost.change.value or 0
    if cost.metric.task == "efficiency":
        return [f"is {abs(value) / cost.before:.0%} {'slower' if value < 0 else 'faster'}"]
    size = format_number(abs(value), cost.metric)
    return [f"{'loses' if value < 0 else 'gains'} {size} {_ON[cost.metric.name]}"]


class UtilityPresentation(Presentation):
    title = "Utility"
    question = "How much usefulness does each takedown method cost?"
    group_label = "Method"

    def finding(self) -> Finding:
        return _find_cost(self.analysis)

    def next_step(self) -> Words:
        return [
            "Weigh these costs against the copying that each method prevents: give this run and a "
            "takedown run to ",
            *(Name("evalray report"), "."),
        ]

    def charts(self) -> Sequence[Chart]:
        tasks = self.analysis.manifest.input["tasks"]
        over_texts = (
            Bars(task, title, _SCORES[tasks[task]["kind"]])
            for task, title in _TITLES.items()
            if task in tasks
        )
        return (*over_texts, *_OTHERS)

    def sample_view(self) -> SampleView:
        measured = self.analysis.measured
        return SampleView(_TEXTS, ranked_by=[one.name for one in SCORES if one in measured])
