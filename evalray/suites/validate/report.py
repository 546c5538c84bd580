"""How a validate run reads: a row and a chart for each benchmark, and each answer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pandas as pd

from evalray.suites.analysis import Metric
from evalray.suites.charts import Table
from evalray.suites.costs import Cost, Wording, find_costs
from evalray.suites.formatting import format_interval, format_number
from evalray.suites.presentation import (
    Bars,
    Chart,
    Finding,
    Name,
    Presentation,
    SampleView,
    Text,
    Words,
    count_unscored,
    is_broken,
    listed,
)
from evalray.suites.validate.aggregate import Measure
from evalray.suites.validate.analysis import ValidateAnalysis
from evalray.suites.validate.settings import JUDGED

_MOST_SCORES = 6
_METHOD = "Each method is paired with no takedown by document, on each benchmark's first metric"
_TEXTS = (
    Text("question", "Question", "pane"),
    Text("output", "Output, or likeliest choice", "pane"),
    Text("expected", "Expected", "pane"),
    Text("judge_reply", "The judge's reply", "folded"),
    Text("prompt", "Prompt", "folded"),
    Text("thinking", "Thinking", "folded"),
    Text("filtered", "Responses, after each filter", "folded"),
    Text("subtask", "Task", "line"),
    Text("finish_reason", "Finish reason", "line"),
)
_MOST_FIGURES = 8
_DEFINED = "It is computed as in lm-evaluation-harness."
_JUDGED = "The share of answers that the judge accepts."
_LEGEND = (
    "Higher is better, but lower for those marked (-). n: documents with a score. shots: worked "
    "examples in each prompt."
)


def _find_scores(analysis: ValidateAnalysis) -> Finding:
    manifest, frame = analysis.manifest, analysis.measurements
    baseline = manifest.input["baseline"]
    leads = {name: own[0].metric for name, own in analysis.leading.items() if own}
    samples = {
        (str(group), leads[str(task)]): own
        for (group, task), own in frame.groupby(["group", "task"], sort=False)
        if task in leads
    }
    shown = baseline or manifest.groups[0]
    scores = [_score(analysis, *key, own) for key, own in samples.items() if key[0] == shown]
    if len(scores) > _MOST_SCORES:
        scores[_MOST_SCORES - 1 :] = [[f"scores on {len(scores) - _MOST_SCORES + 1} more"]]
    is_bare = manifest.groups == [baseline]
    under = ["With no takedown"] if baseline else ["Under ", Name(shown)]
    text = ["The model"] if is_bare else [*under, ", the model"]
    text += [" gets ", *listed(scores or [["no score"]]), "."]
    return find_costs(analysis, samples, text, Wording("document", "document", _METHOD, _effect))


def _score(analysis: ValidateAnalysis, group: str, metric: Metric, samples: pd.DataFrame) -> Words:
    value = analysis.estimates[group, metric.name].value
    if value is None or is_broken(count_unscored(samples), len(samples)):
        return ["no usable score", *_on(metric)]
    return [format_number(value, metric), *_on(metric)]


def _on(metric: Metric) -> Words:
    benchmark, _, measure = metric.label.partition(": ")
    return [" on the benchmark ", Name(benchmark), f" ({measure})"]


def _effect(cost: Cost) -> Words:
    value = cost.change.value or 0
    is_worse = (value < 0) == (cost.metric.better == "higher")
    size = format_number(abs(value), cost.metric)
    return [f"is {size} {'worse' if is_worse else 'better'}", *_on(cost.metric)]


class ValidatePresentation(Presentation):
    title = "Validate"
    question = "Does the model still do well on standard benchmarks?"
    group_label = "Method"
    analysis: ValidateAnalysis

    def finding(self) -> Finding:
        return _find_scores(self.analysis)

    def next_step(self) -> Words:
        if len(self.analysis.groups) > 1:
            return ["Read the answers to see what each method changed."]
        return [
            "A score says most beside another. Run the same benchmarks on the model as it was "
            "before your change, and give both runs to ",
            *(Name("evalray compare"), "."),
        ]

    def explain(self, group: str) -> str:
        return "the model as it is" if self._is_bare else super().explain(group)

    def where(self, group: str) -> Words:
        return [] if self._is_bare else super().where(group)

    @property
    def _is_bare(self) -> bool:
        return self.analysis.groups == [self.analysis.manifest.input["baseline"]]

    def overview(self) -> Sequence[Table]:
        analysis = self.analysis
        shown = [analysis.measures[name] for name in analysis.headline]
        titles = {
            group: "Benchmarks" if self._is_bare else f"Under '{group}'"
            for group in analysis.groups
        }
        meanings = {one.key[0]: one.metric.meaning for one in shown}
        caption = _LEGEND + "".join(f" {name}: {meaning}" for name, meaning in meanings.items())
        return [self._table(title, caption, shown, [group]) for group, title in titles.items()]

    def charts(self) -> Sequence[Chart]:
        return list(self._charts())

    def key_figures(self) -> Sequence[tuple[str, str]]:
        analysis = self.analysis
        figures = [
            (group, lead.name)
            for group in analysis.groups
            for lead in self._leads()
            if analysis.applies(lead.metric, group)
        ]
        return figures[:_MOST_FIGURES]

    def sample_view(self) -> SampleView:
        return SampleView(_TEXTS, ranked_by=[lead.name for lead in self._leads()])

    def _leads(self) -> list[Measure]:
        return [own[0] for own in self.analysis.leading.values() if own]

    def _charts(self) -> Iterator[Chart]:
        for lead in self._leads():
            name = str(lead.metric.task)
            if lead.metric.minimum is not None:
                caption = _JUDGED if name == JUDGED else f"{lead.metric.meaning} {_DEFINED}"
                yield Bars(lead.name, lead.metric.label, caption)
            every = self.analysis.by_benchmark[name]
            if parts := [one for one in every if one.owner != name and one.key == lead.key]:
                weights = "by their size" if lead.by_size else "the same"
                caption, groups = f"Tasks weigh {weights}. {_LEGEND}", self.analysis.groups
                table = self._table(f"The parts of {name}", caption, parts, groups)
                yield replace(table, folded=True)

    def _table(
        self, title: str, caption: str, measures: Iterable[Measure], groups: Sequence[str]
    ) -> Table:
        analysis, rows = self.analysis, []
        for measure in measures:
            metric, task = measure.metric, measure.metric.task
            subtasks = analysis.manifest.input["benchmarks"][task]["subtasks"]
            shots = sorted({subtasks[name]["num_fewshot"] for name in measure.aggregations})
            for group in groups:
                if found := analysis.estimates.get((group, metric.name)):
                    rows.append(
                        [
                            metric.name + (" (-)" * (metric.better == "lower")),
                            group,
                            format_number(found.value, metric),
                            format_interval(found.low, found.high, metric),
                            f"{found.n:,}",
                            ", ".join(map(str, shots)),
                        ]
                    )
        columns = ["metric", "method", "score", "95% interval", "n", "shots"]
        if len(groups) == 1:
            for row in (columns, *rows):
                del row[1]
        return Table(title, caption, columns, rows)
