"""How a utility run reads: a chart for each task, and each answer beside the right one."""

from collections.abc import Sequence

from evalray.suites.presentation import Bars, Chart, Finding, Presentation, SampleView, Text
from evalray.suites.utility.analysis import SCORES
from evalray.suites.utility.finding import find_cost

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
_TITLES = {"blocklisted": "Use of the blocklisted text", "in_domain": "Use of other such text"}
_SCORES = {
    "question": "The F1 of the words of each answer against those of the right one.",
    "summary": "ROUGE-L recall: the share of the reference summary that each summary has, in "
    "order. A longer summary tends to score higher.",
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
)


class UtilityPresentation(Presentation):
    title = "What a takedown costs"
    group_label = "Method"

    def finding(self) -> Finding:
        return find_cost(self.analysis)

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
