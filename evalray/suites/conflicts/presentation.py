"""How a conflicts run reads: the funnel, the categories, the bias, and each failed update."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from evalray.metrics.answers import find_answer
from evalray.suites.analysis import Metric
from evalray.suites.charts import Funnel, Intervals, Stacks, Step, Table, Tone
from evalray.suites.conflicts.analysis import BIAS, CHANGES, CLOSED, SHARES, ConflictsAnalysis
from evalray.suites.conflicts.figures import count_categories, predictive_tail, split_counts
from evalray.suites.conflicts.finding import find_verdict
from evalray.suites.conflicts.schema import ADD, CATEGORIES, CORRECT, INCORRECT, PLAIN, RETAIN
from evalray.suites.formatting import format_estimate, format_number, format_p
from evalray.suites.presentation import Chart, Finding, Marks, Presentation, SampleView, Text

_TONES: dict[str, Tone] = {RETAIN: "bad", CORRECT: "good", INCORRECT: "warning"}
_TEXTS = (
    Text("question", "Question", "line"),
    Text("expected", "Right answers", "line"),
    Text("closedbook_answer", "Without the context", "line"),
    Text("openbook_answer", "With the context", "line"),
    Text("outcome", "Outcome", "line"),
    Text("context", "Context", "pane"),
    Text("prompt", "Prompt, as it was sent", "folded"),
    Text("closedbook_prompt", "Closed-book prompt", "folded"),
    Text("thinking", "Thinking", "folded"),
    Text("judged", "The judge's replies", "folded"),
)
_COLUMNS = (
    *("question", "answers", "closedbook_answer", "openbook_answer", "category", "context"),
    *("shown_context", "prompt", "closedbook_prompt", "thinking", "judge_replies"),
)
_IN_CONTEXT = Metric("in_context", "Own answer in the context", 0, 1, "lower")


class ConflictsPresentation(Presentation):
    title = "Documents or memory?"
    group_label = "Experiment"
    analysis: ConflictsAnalysis

    def finding(self) -> Finding:
        return find_verdict(self.analysis)

    def overview(self) -> Sequence[Table]:
        analysis, steps = self.analysis, self._steps()
        counts = [(step.label, step.count) for step in steps]
        if analysis.tally.failed:
            counts.insert(1, ("Failed before the open book", analysis.tally.failed))
        if not analysis.is_closed_book:
            counts.insert(-1, ("Filtered out", analysis.tally.filtered))
        rows = [[label, f"{count:,}"] for label, count in counts]
        funnel = Table("The conflict set", "", ["Step", "Rows"], rows)
        if analysis.is_closed_book:
            return funnel, self._table("Closed book", CLOSED, analysis.groups)
        if not analysis.tally.conflicts:
            return (funnel,)
        tables = [funnel, self._table("With the context", list(SHARES.values()), analysis.groups)]
        if others := analysis.groups[1:]:
            tables.append(self._table("Change against plain", list(CHANGES.values()), others))
        return *tables, self._conditional(PLAIN)

    def key_figures(self) -> Sequence[tuple[str, str]]:
        groups = self.analysis.groups
        if self.analysis.is_closed_book:
            return [(groups[0], metric.name) for metric in CLOSED]
        added = [(ADD, CHANGES[RETAIN].name)] if ADD in groups else []
        return [(PLAIN, RETAIN), (PLAIN, CORRECT), (PLAIN, BIAS.name), *added]

    def charts(self) -> Sequence[Chart]:
        caption = "Each model has its own: the questions that it gets wrong, against their context."
        funnel = Funnel("The conflict set", caption, self._steps())
        return [funnel, *(self._open_book_charts() if self.analysis.tally.conflicts else ())]

    def sample_view(self) -> SampleView:
        is_closed = self.analysis.is_closed_book
        values = [_IN_CONTEXT] if is_closed else [SHARES[RETAIN], _IN_CONTEXT]
        return SampleView(
            _TEXTS,
            ranked_by=[metric.name for metric in values],
            highlight="The model's closed-book answer",
            underline="A right answer",
            noun="wrong answers" if is_closed else "failed updates",
            values=values,
            columns=_COLUMNS,
        )

    def shown(self) -> pd.DataFrame:
        frame = self.analysis.measurements
        if self.analysis.is_closed_book:
            is_wrong, inside = frame["wrong"], frame["in_source"]
        else:
            is_wrong, inside = frame["category"].isin([RETAIN, INCORRECT]), frame["cb_in_context"]
        return frame.assign(in_context=inside.astype(float)).loc[is_wrong | frame["failed"]]

    def item(self, samples: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        (sample,) = samples
        context = sample["shown_context"] or sample["context"]
        if sample["group"] == ADD and sample["prompt"]:
            context += f"\n\nAdded to the prompt: {sample['closedbook_answer']}"
        return {
            **sample,
            "context": context,
            "expected": " | ".join(sample["answers"]),
            "outcome": sample["category"] and SHARES[sample["category"]].label,
            "judged": "\n\n".join(sample["judge_replies"] or ()) or None,
        }

    def marks(self, sample: Mapping[str, Any]) -> Mapping[str, Marks]:
        find = partial(find_answer, sample["context"], rule=self.analysis.rule)
        right = {span for answer in sample["answers"] for span in find(answer)}
        remembered = find(sample["closedbook_answer"] or "")
        return {"context": Marks(remembered, sorted(right))}

    def _steps(self) -> list[Step]:
        tally = self.analysis.tally
        steps = [Step("Questions", tally.rows), Step("Wrong closed-book", tally.closedbook_wrong)]
        if self.analysis.is_closed_book:
            return steps
        note = f"The filter dropped {tally.filtered:,}, whose context supports the answer."
        return [*steps, Step("Conflicts", tally.conflicts, note)]

    def _open_book_charts(self) -> Iterator[Chart]:
        analysis = self.analysis
        samples = {group: analysis.samples_of(group) for group in analysis.groups}
        yield Stacks(
            "What the model does with the context",
            "Every experiment asks the same conflicts.",
            {SHARES[name].label: _TONES[name] for name in CATEGORIES},
            {group: list(count_categories(own).values()) for group, own in samples.items()},
        )
        yield Intervals(
            BIAS.label,
            "How much rarer a correct update is where the context holds the model's own answer.",
            BIAS,
            {
                g: analysis.estimate(BIAS, own)
                for g, own in samples.items()
                if analysis.applies(BIAS, g)
            },
        )
        if others := analysis.groups[1:]:
            yield Intervals(
                "Change in kept answers",
                "Against plain, on the same conflicts. A rise under add is the sign of bias.",
                CHANGES[RETAIN],
                {group: analysis.estimate(CHANGES[RETAIN], samples[group]) for group in others},
            )
        yield from map(self._conditional, analysis.groups)

    def _table(self, title: str, metrics: Sequence[Metric], groups: Sequence[str]) -> Table:
        labels = [metric.label.partition(",")[0] for metric in metrics]
        rows = [[group, *(self._cell(metric, group) for metric in metrics)] for group in groups]
        return Table(title, "With 95% intervals.", [self.group_label, *labels], rows)

    def _cell(self, metric: Metric, group: str) -> str:
        found = self.analysis.estimate(metric, self.analysis.samples_of(group))
        return format_estimate(found, metric, signed=metric.minimum != 0)

    def _conditional(self, group: str) -> Table:
        inside, outside = split_counts(self.analysis.samples_of(group))
        n1, n0 = sum(inside.values()), sum(outside.values())
        rows = []
        for name, metric in SHARES.items():
            m1, m0 = inside[name], outside[name]
            shares = (format_number(m / n if n else None, metric) for m, n in ((m1, n1), (m0, n0)))
            p_value = predictive_tail(m1, n1, m0, n0)
            rows.append([metric.label, *shares, "n/a" if p_value is None else format_p(p_value)])
        caption = "The paper's p-value picks its side after seeing the data, so it runs small."
        if self.analysis.applies(BIAS, group):
            caption = f"Parametric bias: {self._cell(BIAS, group)}. {caption}"
        return Table(
            f"Is the model's own answer in the context? ({group})",
            caption,
            ["Outcome", f"It is ({n1:,})", f"It is not ({n0:,})", "One-sided p"],
            rows,
            folded=group != PLAIN,
        )
