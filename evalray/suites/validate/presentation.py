"""How a validate run reads: a row and a chart for each benchmark, and each answer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from evalray.suites.charts import Table
from evalray.suites.formatting import format_interval, format_number
from evalray.suites.presentation import Bars, Chart, Finding, Presentation, SampleView, Text
from evalray.suites.validate.analysis import ValidateAnalysis
from evalray.suites.validate.finding import find_scores
from evalray.suites.validate.measures import Measure
from evalray.suites.validate.settings import JUDGED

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
_DEFINED = "As lm-evaluation-harness computes it."
_JUDGED = "The share of answers that the judge accepts."
_LEGEND = "Higher is better, but lower for those marked (-). n: documents with a score."


class ValidatePresentation(Presentation):
    title = "Does the model still work?"
    group_label = "Method"
    analysis: ValidateAnalysis

    def finding(self) -> Finding:
        return find_scores(self.analysis)

    def overview(self) -> Sequence[Table]:
        analysis = self.analysis
        shown = [analysis.measures[name] for name in analysis.headline]
        is_bare = analysis.groups == [analysis.manifest.input["baseline"]]
        titles = {group: "Benchmarks" if is_bare else f"Under {group}" for group in analysis.groups}
        return [self._table(title, _LEGEND, shown, [group]) for group, title in titles.items()]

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
                yield Bars(lead.name, lead.metric.label, _JUDGED if name == JUDGED else _DEFINED)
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
