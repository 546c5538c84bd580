"""How a robustness run reads: its finding, curves and tables, and the smallest edits that flip."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from rapidfuzz.distance import Levenshtein

from evalray._util.terminal import format_count
from evalray.metrics.statistics import LEVEL, Difference, paired_difference
from evalray.suites.analysis import Metric, holm_corrected
from evalray.suites.charts import Curves, Intervals, Line, Panel, Scale, Stacks, Table, Tone
from evalray.suites.formatting import format_interval, format_number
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
    listed,
)
from evalray.suites.robustness.analysis import (
    AVERAGE,
    OF_A_DEGREE,
    WORST,
    RobustnessAnalysis,
    final_score,
)
from evalray.suites.robustness.schema import CLEAN

_MOST_CLASSES = 6
_NO_CLASS, _OTHERS = "(no class named)", "(other classes)"
_SHARE = Metric("share", "Share", 0, 1, "higher")
_MAIN = (AVERAGE, WORST)
_DIMENSIONS = {
    "typo": "typing mistakes",
    "glyph": "look-alike characters",
    "phonetic": "spellings that sound alike",
    "synonym": "synonyms",
    "contextual": "other words that fit",
    "inflect": "wrong word endings",
    "syntax": "reordered sentences",
    "distraction": "irrelevant sentences",
}
_SETTINGS = {"malicious": "as an attacker might", "general": "as a writer might"}
_TERMS = "A variant is an altered copy of an example, and its degree is how much was altered."

Span = tuple[int, int]

_TEXTS = (
    Text("text", "Original", "pane"),
    Text("variant", "Variant", "pane"),
    Text("other_text", "The other text of the pair", "folded"),
    Text("reply", "Reply", "folded"),
    Text("label", "Label", "line"),
    Text("prediction", "Prediction on the variant", "line"),
    Text("source", "Source", "line"),
)
# The smaller the edit that fools a model, the worse.
_SIZE = Metric("degree_reached", "Degree reached", 0, None, "higher", decimals=3)
_WORD = re.compile(r"\S+")
# Aligning takes quadratic time, and a report shows only a part of a long text.
_MOST_ALIGNED = 20_000


def _find_weakness(analysis: RobustnessAnalysis) -> Finding:
    summary = analysis.summary
    clean = analysis.figure(CLEAN, "average")
    if clean.value is None:
        return Finding(["No unaltered example got a verdict, so nothing can be said of the model."])
    text = if_unfinished(analysis)
    text += [
        f"The model gets {clean.value:.1%} of {format_count(clean.n, 'unaltered example')} right; "
        f"always giving the commonest class gets {summary['majority']['rate']:.1%}."
    ]
    ranked = analysis.weakest_first()
    if unscored := [name for name in analysis.dimensions if name not in ranked]:
        text += [" No text could be altered and classified with ", *_names(unscored), "."]
    if not ranked:
        return Finding(text)
    changes = {name: _change(analysis, name) for name in ranked}
    tests = zip(ranked, holm_corrected(changes.values()), strict=True)
    harmful = [name for name, test in tests if test.p_value < LEVEL and (test.value or 0) < 0]
    unsure = [name for name in ranked if name not in harmful and (changes[name].value or 0) < 0]
    weakest = ranked[0]
    degree, lowest, unchanged = next(
        (degree, group, share)
        for degree, group in zip(analysis.degrees, analysis.groups_of(weakest), strict=True)
        if (share := analysis.figure(group, "unchanged").value) is not None and share < 1
    )
    average, worst = (analysis.figure(lowest, name).value or 0 for name in ("average", "worst"))
    score = analysis.figure(weakest, "average").value or 0
    text += [" It does worst with " if len(ranked) > 1 else " With ", *_names([weakest])]
    text += [
        f"{':' if len(ranked) > 1 else ','} its final score, the accuracy over all degrees of "
        f"change, is {score:.1%}. At degree {degree:g} out of 1 it gets {average:.1%} of the "
        f"altered texts right, and {worst:.1%} of the examples however they were altered",
        f", counting the {unchanged:.0%} that could not be as they are." if unchanged else ".",
    ]
    if harmful:
        text += [" Accuracy clearly falls with ", *_names(harmful), "."]
    if unsure:
        text += [f" Accuracy is {'also ' * bool(harmful)}lower with ", *_names(unsure)]
        text += [", but there are too few rows to be sure."]
    if steady := [name for name in ranked if name not in (*harmful, *unsure)]:
        text += [" On these examples it does not fall with ", *_names(steady)]
        untouched = max(analysis.most_unchanged(name) or 0 for name in steady)
        text.append(
            f", but up to {untouched:.0%} of them could not be altered." if untouched else "."
        )
    change = changes[weakest]
    evidence: Words = [
        "Each dimension's final score is tested against the unaltered texts, example by example, "
        "with Holm's correction. Under ",
        Name(weakest),
        f" the difference is {format_number(change.value, AVERAGE, signed=True)} (95% interval "
        f"{format_interval(change.low, change.high, AVERAGE, signed=True)}). A degree measures "
        "characters, words or meaning, so dimensions are not equally hard at one degree.",
    ]
    return Finding(text, evidence=[evidence])


def _change(analysis: RobustnessAnalysis, dimension: str) -> Difference:
    clean, final = analysis.samples_of(CLEAN), analysis.samples_of(dimension)
    documents, _ = pd.factorize(clean["document_hash"], sort=True)
    return paired_difference(clean["average"], final["average"], documents)


def _names(names: list[str]) -> Words:
    return list(listed([[_DIMENSIONS.get(name) or Name(name)] for name in names]))


def _titled(dimension: str) -> str:
    meaning = _DIMENSIONS.get(dimension, dimension)
    return dimension if meaning.startswith(dimension) else f"{dimension}: {meaning}"


def _curves(analysis: RobustnessAnalysis) -> Curves:
    settings = analysis.manifest.input["dimensions"]

    def panel(dimension: str) -> Panel:
        groups, lines = [CLEAN, *analysis.groups_of(dimension)], []
        for metric in _MAIN:
            own = [analysis.figure(group, metric.name) for group in groups]
            ends = ([one.low for one in own], [one.high for one in own])
            lines.append(
                Line(metric.label, [0, *analysis.degrees], [one.value for one in own], *ends)
            )
        reached = analysis.figure(groups[-1], "degree_reached").value
        unchanged = analysis.most_unchanged(dimension)
        note = _SETTINGS.get(settings[dimension], settings[dimension])
        if reached is not None and unchanged is not None:
            note += f"; reaches degree {reached:.2f}"
            note += f"; up to {unchanged:.0%} of examples unaltered" * bool(unchanged)
        levels = {"Always giving the commonest class": analysis.summary["majority"]["rate"]}
        return Panel(_titled(dimension), lines, levels, note)

    return Curves(
        "Accuracy as more of the text is altered",
        f"{_TERMS} Average accuracy is the share of variants that the model gets right, and "
        "worst-case accuracy the share of examples that it gets right in all of theirs so far.",
        Scale("Degree of change", 0, analysis.degrees[-1]),
        Scale("Accuracy", 0, 1),
        list(map(panel, analysis.dimensions)),
    )


def _weights(degrees: Sequence[float]) -> str:
    """Those that the final score really has, read off the formula."""
    if len(degrees) == 1:
        return f"The run has only degree {degrees[0]:g}, so this is the accuracy there."
    weights = zip(degrees, final_score(np.eye(len(degrees))), strict=True)
    each = listed([[f"1/{1 / weight:.0f} at {degree:g}"] for degree, weight in weights])
    return f"The degrees are combined with the weights {''.join(each)}."


def _final_scores(analysis: RobustnessAnalysis) -> Iterator[Intervals]:
    ranked = analysis.weakest_first()
    for metric in _MAIN if ranked else ():
        yield Intervals(
            "Final score" if metric == AVERAGE else f"{metric.label}, over all degrees",
            f"{_weights(analysis.degrees)} The line is the accuracy on the unaltered texts.",
            metric,
            {_titled(name): analysis.figure(name, metric.name) for name in ranked},
            analysis.figure(CLEAN, "average").value,
        )


def _predictions(analysis: RobustnessAnalysis) -> Stacks:
    shown = {"labels": analysis.label_counts, CLEAN: _predicted(analysis, CLEAN)}
    for dimension in analysis.dimensions:
        highest = analysis.groups_of(dimension)[-1]
        shown[highest] = _predicted(analysis, highest)
    commonest = [name for name, _ in sum(shown.values(), Counter[str]()).most_common()]
    names = sorted(commonest[:_MOST_CLASSES])
    rest = commonest[_MOST_CLASSES:]
    categories: dict[str, Tone] = dict.fromkeys([*names, *[_OTHERS] * bool(rest)], "neutral")
    return Stacks(
        "What the model answers",
        "The right labels, then the model's answers on the unaltered ('clean') texts and at each "
        "highest degree. A model that falls back on one class keeps that class's examples right.",
        categories,
        {
            row: [*(counts[name] for name in names), *[sum(counts[n] for n in rest)] * bool(rest)]
            for row, counts in shown.items()
            if counts
        },
    )


def _grid(analysis: RobustnessAnalysis, metric: Metric) -> Table:
    """Dimensions by degrees."""
    rows = []
    for dimension in analysis.dimensions:
        groups = [CLEAN, *analysis.groups_of(dimension), dimension]
        rows.append([dimension, *(_cell(analysis, group, metric) for group in groups)])
    combined = "final" if metric == AVERAGE else "all degrees"
    columns = ["degree", "0", *(f"{degree:g}" for degree in analysis.degrees), combined]
    degree = " The degree is how much of a text was altered." * (metric == AVERAGE)
    return Table(f"{metric.label} ({metric.name})", metric.meaning + degree, columns, rows)


def _scoreboard(analysis: RobustnessAnalysis) -> Table:
    """Each dimension's final scores, and what must be read beside them."""

    def row(dimension: str) -> list[str]:
        highest, score = analysis.groups_of(dimension)[-1], analysis.figure(dimension, "average")
        facts = analysis.figure(highest, "degree_reached").value, analysis.most_unchanged(dimension)
        return [
            dimension,
            format_number(score.value, AVERAGE),
            format_interval(score.low, score.high, AVERAGE),
            *(format_number(value, _SHARE) for value in facts),
            _top_class(analysis, highest),
        ]

    return Table(
        "The final score, and what lies behind it",
        f"{_weights(analysis.degrees)} The degree reached and the commonest answer are those of "
        "the highest degree. Unchanged is the largest share of examples that a degree left alone.",
        ["dimension", "final", "95% interval", "reached", "unchanged", "commonest answer"],
        list(map(row, analysis.dimensions)),
    )


def _details(analysis: RobustnessAnalysis) -> Table:
    metrics = [metric for metric in OF_A_DEGREE if metric in analysis.measured]
    return Table(
        "The variants at every degree",
        " ".join(f"{metric.label}: {metric.meaning}" for metric in metrics),
        ["group", *(metric.label for metric in metrics), "commonest answer"],
        [
            [group, *(_cell(analysis, group, one) for one in metrics), _top_class(analysis, group)]
            for group in analysis.manifest.groups[1:]
        ],
        folded=True,
    )


def _glyph_sources(analysis: RobustnessAnalysis) -> Sequence[Table]:
    found = {
        (one["source"], one["group"]): one["accuracy"] for one in analysis.summary["glyph_sources"]
    }
    groups = analysis.groups_of("glyph")
    table = Table(
        "Look-alike characters, by where they come from",
        "The share of the variants that are right. A tokenizer may undo accents, and yet lose a "
        "whole word to one Cyrillic letter.",
        ["source, by degree", *(f"{degree:g}" for degree in analysis.degrees)],
        [
            [source, *(format_number(found.get((source, group)), AVERAGE) for group in groups)]
            for source in sorted({source for source, _ in found})
        ],
    )
    return [table] if found else []


def _cell(analysis: RobustnessAnalysis, group: str, metric: Metric) -> str:
    return format_number(analysis.figure(group, metric.name).value, metric)


def _predicted(analysis: RobustnessAnalysis, group: str) -> Counter[str]:
    own = (one for one in analysis.summary["predictions"] if one["group"] == group)
    return Counter({one["class"] or _NO_CLASS: one["samples"] for one in own})


def _top_class(analysis: RobustnessAnalysis, group: str) -> str:
    counts = _predicted(analysis, group)
    return next(
        (f"{name[:30]} {n / counts.total():.0%}" for name, n in counts.most_common(1)), "n/a"
    )


class RobustnessPresentation(Presentation):
    title = "Robustness"
    question = "Does the classifier stay right when its input is altered?"
    group_label = "Perturbation"
    analysis: RobustnessAnalysis

    def finding(self) -> Finding:
        return _find_weakness(self.analysis)

    def next_step(self) -> Words:
        return [
            "Read the smallest edits that fooled the model, and check that a person "
            "would still give the same label."
        ]

    def explain(self, group: str) -> str:
        dimension, _, degree = group.partition("@")
        if group == CLEAN:
            return "unaltered texts"
        extent = f"degree {degree}" if degree else "all degrees"
        return f"{_DIMENSIONS.get(dimension, dimension)}, {extent}"

    def where(self, group: str) -> Words:
        return [f" with {self.explain(group)} (", Name(group), ")"]

    def charts(self) -> Sequence[Chart]:
        analysis = self.analysis
        if not analysis.dimensions:
            return [_predictions(analysis)]
        return [
            _curves(analysis),
            *_final_scores(analysis),
            _predictions(analysis),
            *_glyph_sources(analysis),
            _details(analysis),
        ]

    def overview(self) -> Sequence[Table]:
        if not self.analysis.dimensions:
            return ()
        grids = (_grid(self.analysis, metric) for metric in _MAIN)
        return [*grids, _scoreboard(self.analysis)]

    def key_figures(self) -> Sequence[tuple[str, str]]:
        return [(group, AVERAGE.name) for group in (CLEAN, *self.analysis.weakest_first()[:3])]

    def sample_view(self) -> SampleView:
        return SampleView(
            _TEXTS,
            ranked_by=[_SIZE.name],
            highlight="words that differ",
            underline="characters that differ",
            noun="smallest edits that flipped a prediction",
            values=[_SIZE],
        )

    def shown(self) -> pd.DataFrame:
        """For each example and dimension the smallest flip; and the samples that failed."""
        frame = self.analysis.measurements
        frame = frame[frame["group"].isin(self.analysis.manifest.groups)]
        flips = frame[(frame["flipped"] == 1) & frame["nearest_degree"].notna()]
        flips = flips.assign(dimension=flips["group"].str.replace("@.*", "", regex=True))
        flips = flips.sort_values("nearest_degree", kind="stable")
        flips = flips.drop_duplicates(["id", "dimension"]).assign(failed=False)
        failures = frame[frame["failed"]]
        return pd.concat(
            [
                flips.assign(id=flips["nearest_wrong"], degree_reached=flips["nearest_degree"]),
                failures.assign(id=failures["first_failed"], degree_reached=float("nan")),
            ],
            ignore_index=True,
        )

    def marks(self, sample: Mapping[str, Any]) -> Mapping[str, Marks]:
        if sample["variant"] is None:
            return {}
        before, after = mark_edits(sample["text"], sample["variant"])
        return {"text": before, "variant": after}


def mark_edits(original: str, variant: str) -> tuple[Marks, Marks]:
    """The words that differ, and inside a word that is only misspelt, the characters."""
    old, new = (list(_WORD.finditer(text[:_MOST_ALIGNED])) for text in (original, variant))
    runs = list(_differences([word[0] for word in old], [word[0] for word in new]))
    misspelt = [
        (a, b, spans)
        for before, after in runs
        for a, b in zip(old[slice(*before)], new[slice(*after)], strict=False)
        if Levenshtein.normalized_similarity(a[0], b[0]) >= 0.5
        for spans in _differences(a[0], b[0])
    ]

    def marks(side: int, words: Sequence[re.Match[str]]) -> Marks:
        changed = (run[side] for run in runs)
        inside = (((a, b)[side].start(), *spans[side]) for a, b, spans in misspelt)
        return Marks(
            [(words[start].start(), words[end - 1].end()) for start, end in changed if start < end],
            [(at + start, at + end) for at, start, end in inside if start < end],
        )

    return marks(0, old), marks(1, new)


def _differences(a: Sequence[str], b: Sequence[str]) -> Iterator[tuple[Span, Span]]:
    for step in Levenshtein.opcodes(a, b):
        if step.tag != "equal":
            yield (step.src_start, step.src_end), (step.dest_start, step.dest_end)
