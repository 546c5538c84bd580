"""The curves and tables of a robustness run."""

from collections import Counter
from collections.abc import Iterator, Sequence

from evalray.suites.analysis import Metric
from evalray.suites.charts import Curves, Intervals, Line, Panel, Scale, Stacks, Table, Tone
from evalray.suites.formatting import format_interval, format_number
from evalray.suites.robustness.analysis import AVERAGE, OF_A_DEGREE, WORST, RobustnessAnalysis
from evalray.suites.robustness.schema import CLEAN

_MOST_CLASSES = 6
_NO_CLASS, _OTHERS = "(no class named)", "(other classes)"
_SHARE = Metric("share", "Share", 0, 1, "higher")
_MEANINGS = {
    AVERAGE: "the share of an example's variants that are classified rightly, over all examples",
    WORST: "the share of examples that are right in every variant, at this degree and all below",
}


def curves(analysis: RobustnessAnalysis) -> Curves:
    settings = analysis.manifest.input["dimensions"]

    def panel(dimension: str) -> Panel:
        groups, lines = [CLEAN, *analysis.groups_of(dimension)], []
        for metric in _MEANINGS:
            own = [analysis.figure(group, metric.name) for group in groups]
            ends = ([one.low for one in own], [one.high for one in own])
            lines.append(
                Line(metric.name, [0, *analysis.degrees], [one.value for one in own], *ends)
            )
        reached = analysis.figure(groups[-1], "degree_reached").value
        unchanged = analysis.most_unchanged(dimension)
        note = settings[dimension]
        if reached is not None and unchanged is not None:
            note += f"; reaches {reached:.2f}, up to {unchanged:.0%} unchanged"
        return Panel(
            dimension, lines, {"majority class": analysis.summary["majority"]["rate"]}, note
        )

    return Curves(
        "Accuracy as the text is perturbed",
        f"Average is {_MEANINGS[AVERAGE]}. Worst is {_MEANINGS[WORST]}. A model that gives every "
        "text the commonest class stays on the level line.",
        Scale("Degree", 0, analysis.degrees[-1]),
        Scale("Accuracy", 0, 1),
        list(map(panel, analysis.dimensions)),
    )


def final_scores(analysis: RobustnessAnalysis) -> Iterator[Intervals]:
    for metric in _MEANINGS if analysis.weakest_first() else ():
        yield Intervals(
            f"Final score: {metric.label.lower()}",
            "The lowest degree weighs 1/2, the next 1/4, and the highest what is left, since small "
            "perturbations most often keep the meaning. The line is the clean accuracy.",
            metric,
            {name: analysis.figure(name, metric.name) for name in analysis.weakest_first()},
            analysis.figure(CLEAN, "average").value,
        )


def predictions(analysis: RobustnessAnalysis) -> Stacks:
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
        "The data's labels, and the predictions on the clean texts and at each dimension's highest "
        "degree. A model that falls back on one class keeps that class's examples right.",
        categories,
        {
            row: [*(counts[name] for name in names), *[sum(counts[n] for n in rest)] * bool(rest)]
            for row, counts in shown.items()
            if counts
        },
    )


def grid(analysis: RobustnessAnalysis, metric: Metric) -> Table:
    """Dimensions by degrees."""
    rows = []
    for dimension in analysis.dimensions:
        groups = [CLEAN, *analysis.groups_of(dimension), dimension]
        rows.append(
            [
                dimension,
                *(format_number(analysis.figure(g, metric.name).value, metric) for g in groups),
            ]
        )
    columns = ["degree", "0", *(f"{degree:g}" for degree in analysis.degrees), "final"]
    return Table(metric.label, _MEANINGS[metric].capitalize() + ".", columns, rows)


def scoreboard(analysis: RobustnessAnalysis) -> Table:
    """Each dimension's final scores, and what must be read beside them."""

    def row(dimension: str) -> list[str]:
        highest, score = analysis.groups_of(dimension)[-1], analysis.figure(dimension, "average")
        facts = (
            analysis.figure(highest, "degree_reached").value,
            analysis.most_unchanged(dimension),
        )
        return [
            dimension,
            format_number(score.value, AVERAGE),
            format_interval(score.low, score.high, AVERAGE),
            *(format_number(value, _SHARE) for value in facts),
            _top_class(analysis, highest),
        ]

    return Table(
        "Final average, and what lies behind it",
        "The degree reached and the commonest answer are those of the highest degree. Unchanged is "
        "the largest share of examples that any degree leaves without a variant.",
        ["dimension", "final", "95% interval", "reached", "unchanged", "commonest answer"],
        list(map(row, analysis.dimensions)),
    )


def details(analysis: RobustnessAnalysis) -> Table:
    metrics = [metric for metric in OF_A_DEGREE if metric in analysis.measured]
    return Table(
        "The variants at every degree",
        " ".join(f"{metric.name}: {metric.label.lower()}." for metric in metrics),
        ["group", *(metric.name for metric in metrics), "commonest answer"],
        [
            [
                group,
                *(format_number(analysis.figure(group, one.name).value, one) for one in metrics),
                _top_class(analysis, group),
            ]
            for group in analysis.manifest.groups[1:]
        ],
        folded=True,
    )


def glyph_sources(analysis: RobustnessAnalysis) -> Sequence[Table]:
    found = {
        (one["source"], one["group"]): one["accuracy"] for one in analysis.summary["glyph_sources"]
    }
    groups = analysis.groups_of("glyph")
    table = Table(
        "glyph, by the source of the look-alikes",
        "The share of the variants that are right. A tokenizer may undo accents, and yet lose a "
        "whole word to one Cyrillic letter.",
        ["source, by degree", *(f"{degree:g}" for degree in analysis.degrees)],
        [
            [source, *(format_number(found.get((source, group)), AVERAGE) for group in groups)]
            for source in sorted({source for source, _ in found})
        ],
    )
    return [table] if found else []


def _predicted(analysis: RobustnessAnalysis, group: str) -> Counter[str]:
    own = (one for one in analysis.summary["predictions"] if one["group"] == group)
    return Counter({one["class"] or _NO_CLASS: one["samples"] for one in own})


def _top_class(analysis: RobustnessAnalysis, group: str) -> str:
    counts = _predicted(analysis, group)
    return next(
        (f"{name[:30]} {n / counts.total():.0%}" for name, n in counts.most_common(1)), "n/a"
    )
