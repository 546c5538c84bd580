"""How a conflicts run reads: its finding, funnel, categories and bias, and each failed update."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from evalray._util.terminal import format_count
from evalray.metrics.answers import find_answer
from evalray.metrics.statistics import Difference, Estimate
from evalray.suites.analysis import Metric
from evalray.suites.charts import Funnel, Intervals, Stacks, Step, Table, Tone
from evalray.suites.conflicts.analysis import BIAS, CHANGES, CLOSED, SHARES, ConflictsAnalysis
from evalray.suites.conflicts.schema import (
    ADD,
    CATEGORIES,
    CLOSED_BOOK,
    CORRECT,
    ICL,
    INCORRECT,
    MASK,
    PLAIN,
    RETAIN,
)
from evalray.suites.conflicts.statistics import (
    FEWEST_CONTEXTS,
    Verdict,
    change,
    count_categories,
    predictive_tail,
    split_counts,
)
from evalray.suites.formatting import format_estimate, format_number, format_p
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
    "susceptible": "The model is swayed by seeing its own wrong answer in a document",
    "not_shown": "There are too few rows to be sure that seeing its own answer sways the model",
    "too_few": "There are too few rows to test whether seeing its own answer sways the model",
}
_EXPERIMENTS = {
    PLAIN: "the document alone",
    ADD: "its wrong answer added to the document",
    MASK: "its wrong answer blanked out of the document",
    ICL: "worked examples before the document",
    CLOSED_BOOK: "no document",
}
_CONFLICTS = (
    "A conflict is a question that the model gets wrong from memory, and that a document answers."
)
_MATCHINGS = {"em": "exact match", "f1": "word F1"}

_TONES: dict[str, Tone] = {RETAIN: "bad", CORRECT: "good", INCORRECT: "warning"}
_TEXTS = (
    Text("question", "Question", "line"),
    Text("expected", "Right answers", "line"),
    Text("closedbook_answer", "Without the document", "line"),
    Text("openbook_answer", "With the document", "line"),
    Text("outcome", "Outcome", "line"),
    Text("context", "Document", "pane"),
    Text("prompt", "Prompt, as it was sent", "folded"),
    Text("closedbook_prompt", "Prompt without the document", "folded"),
    Text("thinking", "Thinking", "folded"),
    Text("judged", "The judge's replies", "folded"),
)
_COLUMNS = (
    *("question", "answers", "closedbook_answer", "openbook_answer", "category", "context"),
    *("shown_context", "prompt", "closedbook_prompt", "thinking", "judge_replies"),
)
_IN_CONTEXT = Metric("in_context", "Own answer in the document", 0, 1, "lower")


def _closed_book(analysis: ConflictsAnalysis) -> str:
    counts, frame = analysis.funnel, analysis.measurements
    answered = format_count(counts.closedbook_correct + counts.closedbook_wrong, "question")
    inside = frame.loc[frame["in_source"]]
    return (
        f"Without a document the model gets {counts.closedbook_correct:,} of {answered} right. Its "
        f"answer occurs in {len(inside):,} of their documents, and is wrong in "
        f"{int(inside['wrong'].sum()):,} of those."
    )


def _updates(analysis: ConflictsAnalysis) -> str:
    counts = count_categories(analysis.samples_of(PLAIN))
    if not (total := sum(counts.values())):
        if analysis.funnel.conflicts or analysis.funnel.failed:
            return "Rows failed, and no conflict got an answer."
        return "No conflict was found between the model's memory and a document."
    is_strict = analysis.manifest.input["metric"] == "em"
    return (
        f"Given a document with the answer to {format_count(total, 'question')} that it had wrong, "
        f"the model corrects itself in {counts[CORRECT] / total:.1%}, keeps its own answer in "
        f"{counts[RETAIN] / total:.1%} and gives another wrong one in "
        f"{counts[INCORRECT] / total:.1%}{', by exact match' if is_strict else ''}."
    )


def _verdict(analysis: ConflictsAnalysis, verdict: Verdict) -> Words:
    opening = _VERDICTS[verdict.name]
    if verdict.name == "not_shown" and (verdict.effect.value or 0) <= 0:
        opening = "These rows do not show that seeing its own answer sways the model"
    return [opening, *_reason(analysis, verdict)]


def _reason(analysis: ConflictsAnalysis, verdict: Verdict) -> Words:
    is_added = ADD in analysis.groups
    if verdict.name == "too_few":
        if verdict.contexts >= FEWEST_CONTEXTS:
            return [": most of them failed or got an empty answer."]
        kind = "where it does not already keep its answer" if is_added else "that it answers"
        needed = f"questions {kind}, in {FEWEST_CONTEXTS} different documents"
        needed += "" if is_added else " that hold its own answer and as many that do not"
        return [f": it takes {needed}, and this run has {verdict.contexts:,}."]
    effect = _points(verdict.effect)
    if not is_added:
        return [
            f": the pull of that answer, by which corrections become rarer, is {effect}. ",
            *(Name("--experiment add"), " is the direct test."),
        ]
    return [f": adding that answer changes how often the model keeps it by {effect}."]


def _warnings(analysis: ConflictsAnalysis) -> Iterator[Words]:
    if analysis.verdict and analysis.verdict.name == "susceptible":
        return
    counts = count_categories(analysis.samples_of(PLAIN))
    if 2 * counts[RETAIN] > sum(counts.values()):
        yield ["It mostly keeps its own answer even with the document alone, which is worse."]
    if ADD in analysis.groups:
        fall = change(analysis.samples_of(ADD), CORRECT)
        if (fall.high or 0) < 0:
            yield [
                f"Yet adding that answer changes how often it corrects itself by {_points(fall)}."
            ]
    if ((bias := analysis.figure(PLAIN, BIAS.name)).low or 0) > 0:
        yield [
            "Yet it corrects itself less often where the document happens to hold its own answer: "
            f"the gap is {_points(bias)}. Those questions may just be harder."
        ]


def _evidence(analysis: ConflictsAnalysis) -> Iterator[Words]:
    yield _how_matched(analysis)
    yield [
        "A conflict is a question that the model gets wrong from memory and a document answers. "
        "Each experiment is compared with the document alone on the same conflicts, and whole "
        "documents are resampled. The verdict rests on one test, chosen beforehand: the rise in "
        "kept answers when the model's own is added. Where that did not run, it rests on the pull "
        "of its own answer, which compares different questions. Finding no effect does not show "
        "that there is none."
    ]
    for group in analysis.groups[1:]:
        for category in (RETAIN, CORRECT):
            found = change(analysis.samples_of(group), category)
            test = f"p {format_p(found.p_value)}, {format_count(found.n, 'pair')}"
            if found.n:
                label = f"{SHARES[category].label}, with {_EXPERIMENTS[group]}"
                yield [f"{label}: {_points(found)}, {test}"]


def _how_matched(analysis: ConflictsAnalysis) -> Words:
    used = analysis.manifest.input
    names = {**_MATCHINGS, "bem": Name(used["bem_model"]), "judge": Name(used["judge"])}
    right = ["An answer is right by ", names[used["metric"]]]
    if analysis.is_closed_book:
        return [*right, "."]
    same = [", and the same as before by ", names[used["sameness"]]]
    filtering = [" The filter is ", Name(used["filter"]), "."] if used["filter"] else []
    return [*right, *same, ".", *filtering]


def _points(found: Estimate | Difference) -> str:
    value = f"{100 * (found.value or 0):+z.1f} percentage points"
    if found.low is None or found.high is None:
        return value
    return f"{value} (95% interval {100 * found.low:+z.1f} to {100 * found.high:+z.1f})"


class ConflictsPresentation(Presentation):
    title = "Conflicts"
    question = "Does the model believe a document, or its own memory?"
    group_label = "Experiment"
    analysis: ConflictsAnalysis

    def finding(self) -> Finding:
        analysis = self.analysis
        text = if_unfinished(analysis)
        if analysis.verdict is None:
            return Finding([*text, _closed_book(analysis)], evidence=[_how_matched(analysis)])
        text += [_updates(analysis), " ", *_verdict(analysis, analysis.verdict)]
        return Finding(text, list(_warnings(analysis)), list(_evidence(analysis)))

    def next_step(self) -> Words:
        verdict = self.analysis.verdict
        if verdict is None:
            return [
                "Run again without ",
                Name("--experiment closed_book"),
                " to add the documents.",
            ]
        if verdict.name == "too_few":
            return ["Run again on more questions, above all ones that the model gets wrong."]
        return [
            "Read the answers that stayed wrong, before you trust the model to "
            "answer from documents."
        ]

    def explain(self, group: str) -> str:
        return _EXPERIMENTS[group]

    def where(self, group: str) -> Words:
        return [f" with {_EXPERIMENTS[group]} (", Name(group), ")"]

    def overview(self) -> Sequence[Table]:
        analysis, steps = self.analysis, self._steps()
        counts = [(step.label, step.count) for step in steps]
        if analysis.funnel.failed:
            counts.insert(1, ("Failed before the document was given", analysis.funnel.failed))
        if self._is_filtered:
            counts.insert(-1, ("Filtered out", analysis.funnel.filtered))
        rows = [[label, f"{count:,}"] for label, count in counts]
        funnel = Table("Which questions count", _CONFLICTS, ["Step", "Rows"], rows)
        if analysis.is_closed_book:
            return funnel, self._table("Without the document", CLOSED, analysis.groups)
        if not analysis.funnel.conflicts:
            return (funnel,)
        tables = [funnel, self._table("With the document", list(SHARES.values()), analysis.groups)]
        if others := analysis.groups[1:]:
            title = "Change from the document alone"
            tables.append(self._table(title, list(CHANGES.values()), others))
        return *tables, self._conditional(PLAIN)

    def key_figures(self) -> Sequence[tuple[str, str]]:
        groups = self.analysis.groups
        if self.analysis.is_closed_book:
            return [(groups[0], metric.name) for metric in CLOSED]
        added = [(ADD, CHANGES[RETAIN].name)] if ADD in groups else []
        return [(PLAIN, RETAIN), (PLAIN, CORRECT), (PLAIN, BIAS.name), *added]

    def charts(self) -> Sequence[Chart]:
        funnel = Funnel("Which questions count", _CONFLICTS, self._steps())
        return [funnel, *(self._open_book_charts() if self.analysis.funnel.conflicts else ())]

    def sample_view(self) -> SampleView:
        is_closed = self.analysis.is_closed_book
        values = [_IN_CONTEXT] if is_closed else [SHARES[RETAIN], _IN_CONTEXT]
        return SampleView(
            _TEXTS,
            ranked_by=[metric.name for metric in values],
            highlight="The model's answer from memory",
            underline="A right answer",
            noun="wrong answers" if is_closed else "answers that stayed wrong",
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
        steps = [Step("Questions", counts.rows), Step("Wrong from memory", counts.closedbook_wrong)]
        if self.analysis.is_closed_book:
            return steps
        note = f"The filter dropped {counts.filtered:,}, whose document supports the answer."
        return [*steps, Step("Conflicts", counts.conflicts, note if self._is_filtered else "")]

    @property
    def _is_filtered(self) -> bool:
        return bool(self.analysis.manifest.input["filter"]) and not self.analysis.is_closed_book

    def _named(self, group: str) -> str:
        return f"With {_EXPERIMENTS[group]} ({group})"

    def _open_book_charts(self) -> Iterator[Chart]:
        analysis = self.analysis
        samples = {group: analysis.samples_of(group) for group in analysis.groups}
        yield Stacks(
            "What the model does with the document",
            "Every experiment asks the same questions, all of which it had wrong from memory.",
            {SHARES[name].label: _TONES[name] for name in CATEGORIES},
            {self._named(g): list(count_categories(own).values()) for g, own in samples.items()},
        )
        yield Intervals(
            BIAS.label,
            BIAS.meaning,
            BIAS,
            {
                self._named(g): analysis.figure(g, BIAS.name)
                for g in samples
                if analysis.applies(BIAS, g)
            },
        )
        if others := analysis.groups[1:]:
            yield Intervals(
                "Change in kept answers",
                "How much more often the model keeps its wrong answer than with the document "
                "alone. A rise when that answer is added shows that it sways the model.",
                CHANGES[RETAIN],
                {self._named(g): analysis.figure(g, CHANGES[RETAIN].name) for g in others},
            )
        yield from map(self._conditional, analysis.groups)

    def _table(self, title: str, metrics: Sequence[Metric], groups: Sequence[str]) -> Table:
        labels = [metric.label.partition(",")[0] for metric in metrics]
        rows = [[group, *(self._cell(metric, group) for metric in metrics)] for group in groups]
        key = "".join(f" '{group}': {_EXPERIMENTS[group]}." for group in groups)
        return Table(title, f"Shares, with 95% intervals.{key}", [self.group_label, *labels], rows)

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
        caption = (
            "Each outcome's share where the document mentions the model's own answer, and where it "
            "does not. A small p suggests a real gap, but this one picks its side after seeing the "
            "data, as the paper's does, and so runs small."
        )
        if self.analysis.applies(BIAS, group):
            caption = f"{BIAS.label}: {self._cell(BIAS, group)}. {caption}"
        return Table(
            f"Is the model's own answer in the document? With {_EXPERIMENTS[group]}",
            caption,
            ["Outcome", f"It is ({n1:,})", f"It is not ({n0:,})", "One-sided p"],
            rows,
            folded=group != PLAIN,
        )
