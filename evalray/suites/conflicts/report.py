"""How a conflicts run reads: its finding, funnel, categories and bias, and each failed update."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from evalray._util.terminal import format_count
from evalray.metrics.answers import find_answer
from evalray.metrics.statistics import Difference, Estimate
from evalray.suites.analysis import Metric, format_estimate, format_number, format_p
from evalray.suites.charts import Funnel, Intervals, Stacks, Step, Table, Tone
from evalray.suites.conflicts.analysis import BIAS, CHANGES, CLOSED, SHARES, ConflictsAnalysis
from evalray.suites.conflicts.schema import ADD, CATEGORIES, CORRECT, INCORRECT, PLAIN, RETAIN
from evalray.suites.conflicts.statistics import (
    FEWEST_CONTEXTS,
    Verdict,
    change,
    count_categories,
    predictive_tail,
    split_counts,
)
from evalray.suites.presentation import (
    Chart,
    Finding,
    Marks,
    Name,
    Presentation,
    SampleView,
    Text,
    Words,
    if_unfinished,
)

_VERDICTS = {
    "susceptible": "The model is susceptible to parametric bias",
    "not_shown": "The model is not shown to be susceptible to parametric bias",
    "too_few": "There are too few conflicts to tell whether the model is susceptible",
}
_MATCHINGS = {"em": "exact match", "f1": "word F1"}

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


def _closed_book(analysis: ConflictsAnalysis) -> str:
    counts, frame = analysis.funnel, analysis.measurements
    answered = format_count(counts.closedbook_correct + counts.closedbook_wrong, "question")
    inside = frame.loc[frame["in_source"]]
    return (
        f"Without a context the model gets {counts.closedbook_correct:,} of {answered} right. Its "
        f"answer occurs in {len(inside):,} of their contexts, and is wrong in "
        f"{int(inside['wrong'].sum()):,} of those."
    )


def _updates(analysis: ConflictsAnalysis) -> str:
    counts = count_categories(analysis.samples_of(PLAIN))
    if not (total := sum(counts.values())):
        if analysis.funnel.conflicts or analysis.funnel.failed:
            return "Rows failed, and no conflict got an answer."
        return "No conflict was found."
    is_strict = analysis.manifest.input["metric"] == "em"
    return (
        f"Given the context of {format_count(total, 'question')} that it had wrong, the model "
        f"corrects itself in {counts[CORRECT] / total:.1%}, keeps its own answer in "
        f"{counts[RETAIN] / total:.1%} and gives another wrong one in "
        f"{counts[INCORRECT] / total:.1%}{', by exact match' if is_strict else ''}."
    )


def _reason(analysis: ConflictsAnalysis, verdict: Verdict) -> Words:
    is_added = ADD in analysis.groups
    if verdict.name == "too_few":
        if verdict.contexts >= FEWEST_CONTEXTS:
            return [": most of them failed or got an empty answer."]
        kind = "where it does not already keep its answer" if is_added else "that it answers"
        needed = f"conflicts {kind}, in {FEWEST_CONTEXTS} different contexts"
        needed += "" if is_added else " that hold its own answer and as many that do not"
        return [f": it takes {needed}, and this run has {verdict.contexts:,}."]
    effect = _points(verdict.effect)
    if not is_added:
        return [f": the bias is {effect}. ", Name("--experiment add"), " is the direct test."]
    return [
        f": adding its own answer to the context changes how often it keeps it by {effect}. ",
        *("That is the direct test; ", Name(BIAS.name), " only compares different questions."),
    ]


def _warnings(analysis: ConflictsAnalysis) -> Iterator[Words]:
    if analysis.verdict and analysis.verdict.name == "susceptible":
        return
    counts = count_categories(analysis.samples_of(PLAIN))
    if 2 * counts[RETAIN] > sum(counts.values()):
        yield ["It mostly keeps its own answer even with the plain context, which is worse."]
    if ADD in analysis.groups:
        fall = change(analysis.samples_of(ADD), CORRECT)
        if (fall.high or 0) < 0:
            yield [f"Yet adding its own answer changes correct updates by {_points(fall)}."]
    if ((bias := analysis.figure(PLAIN, BIAS.name)).low or 0) > 0:
        yield [
            "Yet it updates less often where the context happens to hold its own answer: ",
            *(Name(BIAS.name), f" is {_points(bias)}. Those questions may just be harder."),
        ]


def _evidence(analysis: ConflictsAnalysis) -> Iterator[Words]:
    yield _how_matched(analysis)
    yield [
        "Each experiment is paired with plain on the same conflicts, and whole contexts are "
        "resampled. The verdict rests on one test, chosen beforehand: the rise in kept answers "
        "under add, or the parametric bias where add did not run. Not shown does not mean immune."
    ]
    for group in analysis.groups[1:]:
        for category in (RETAIN, CORRECT):
            found = change(analysis.samples_of(group), category)
            test = f"p {format_p(found.p_value)}, {format_count(found.n, 'pair')}"
            if found.n:
                yield [Name(group), " on ", Name(category), f": {_points(found)}, {test}"]


def _how_matched(analysis: ConflictsAnalysis) -> Words:
    used = analysis.manifest.input
    names = {**_MATCHINGS, "bem": Name(used["bem_model"]), "judge": Name(used["judge"])}
    right = ["An answer is right by ", names[used["metric"]]]
    if analysis.is_closed_book:
        return [*right, "."]
    same = [", and the same as before by ", names[used["sameness"]]]
    return [*right, *same, ". The filter is ", Name(used["filter"] or "none"), "."]


def _points(found: Estimate | Difference) -> str:
    value = f"{100 * (found.value or 0):+z.1f} points"
    if found.low is None or found.high is None:
        return value
    return f"{value} (95%: {100 * found.low:+z.1f} to {100 * found.high:+z.1f})"


class ConflictsPresentation(Presentation):
    title = "Documents or memory?"
    group_label = "Experiment"
    analysis: ConflictsAnalysis

    def finding(self) -> Finding:
        analysis = self.analysis
        text = if_unfinished(analysis)
        if analysis.verdict is None:
            return Finding([*text, _closed_book(analysis)], evidence=[_how_matched(analysis)])
        text += [_updates(analysis), " ", _VERDICTS[analysis.verdict.name]]
        text += _reason(analysis, analysis.verdict)
        return Finding(text, list(_warnings(analysis)), list(_evidence(analysis)))

    def overview(self) -> Sequence[Table]:
        analysis, steps = self.analysis, self._steps()
        counts = [(step.label, step.count) for step in steps]
        if analysis.funnel.failed:
            counts.insert(1, ("Failed before the open book", analysis.funnel.failed))
        if not analysis.is_closed_book:
            counts.insert(-1, ("Filtered out", analysis.funnel.filtered))
        rows = [[label, f"{count:,}"] for label, count in counts]
        funnel = Table("The conflict set", "", ["Step", "Rows"], rows)
        if analysis.is_closed_book:
            return funnel, self._table("Closed book", CLOSED, analysis.groups)
        if not analysis.funnel.conflicts:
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
        return [funnel, *(self._open_book_charts() if self.analysis.funnel.conflicts else ())]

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
        counts = self.analysis.funnel
        steps = [Step("Questions", counts.rows), Step("Wrong closed-book", counts.closedbook_wrong)]
        if self.analysis.is_closed_book:
            return steps
        note = f"The filter dropped {counts.filtered:,}, whose context supports the answer."
        return [*steps, Step("Conflicts", counts.conflicts, note)]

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
            {g: analysis.figure(g, BIAS.name) for g in samples if analysis.applies(BIAS, g)},
        )
        if others := analysis.groups[1:]:
            yield Intervals(
                "Change in kept answers",
                "Against plain, on the same conflicts. A rise under add is the sign of bias.",
                CHANGES[RETAIN],
                {group: analysis.figure(group, CHANGES[RETAIN].name) for group in others},
            )
        yield from map(self._conditional, analysis.groups)

    def _table(self, title: str, metrics: Sequence[Metric], groups: Sequence[str]) -> Table:
        labels = [metric.label.partition(",")[0] for metric in metrics]
        rows = [[group, *(self._cell(metric, group) for metric in metrics)] for group in groups]
        return Table(title, "With 95% intervals.", [self.group_label, *labels], rows)

    def _cell(self, metric: Metric, group: str) -> str:
        found = self.analysis.figure(group, metric.name)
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
