"""A robustness run's result in a few sentences."""

import pandas as pd

from evalray.metrics.statistics import LEVEL, Difference, holm, paired_difference
from evalray.suites.formatting import format_count, format_interval, format_number
from evalray.suites.presentation import Finding, Name, Words
from evalray.suites.robustness.analysis import AVERAGE
from evalray.suites.robustness.figures import Figures
from evalray.suites.robustness.schema import CLEAN


def find_weakness(figures: Figures) -> Finding:
    analysis, summary = figures.analysis, figures.summary
    clean = figures.of(CLEAN, "average")
    if clean.value is None:
        return Finding(["No clean example got a verdict, so nothing can be said of the model."])
    text: list[str] = [
        f"The model gets {clean.value:.1%} of {format_count(clean.n, 'clean example')} right; "
        f"always giving the commonest class gets {summary['majority']['rate']:.1%}."
    ]
    ranked = figures.weakest_first()
    if unscored := [name for name in analysis.dimensions if name not in ranked]:
        text += [" No variant was made and classified under ", *_names(unscored), "."]
    if not ranked:
        return Finding(text)
    changes = {name: _change(analysis.measurements, name) for name in ranked}
    corrected = holm(change.p_value for change in changes.values())
    harmful = [
        name
        for (name, change), p_value in zip(changes.items(), corrected, strict=True)
        if p_value < LEVEL and (change.value or 0) < 0
    ]
    weakest = ranked[0]
    degree, lowest, unchanged = next(
        (degree, group, share)
        for degree, group in zip(analysis.degrees, analysis.groups_of(weakest), strict=True)
        if (share := figures.of(group, "unchanged").value) is not None and share < 1
    )
    average, worst = (figures.of(lowest, name).value or 0 for name in ("average", "worst"))
    text += [" The lowest final score is under " if len(ranked) > 1 else " Under ", Name(weakest)]
    text += [
        f"{':' if len(ranked) > 1 else ' the final score is'} "
        f"{format_number(figures.of(weakest, 'average').value, AVERAGE)}. At degree {degree:g} "
        f"the model gets {average:.1%} of the variants right, and {worst:.1%} of the examples "
        "in all their variants",
        f", counting the {unchanged:.0%} that have none as they are." if unchanged else ".",
    ]
    if harmful:
        text += [" Accuracy is shown to fall under ", *_names(harmful), "."]
        if len(harmful) < len(ranked):
            text += [" Under the others, these examples leave it open."]
    else:
        text += [" No fall from the clean accuracy is shown, which is no proof that there is none."]
    change = changes[weakest]
    evidence: Words = [
        "Each dimension's final score is tested against the clean accuracy, example by example, "
        "with Holm's correction. Under ",
        Name(weakest),
        f" the difference is {format_number(change.value, AVERAGE, signed=True)} (95% interval "
        f"{format_interval(change.low, change.high, AVERAGE, signed=True)}). A degree measures "
        "characters, words or meaning, so dimensions are not equally hard at one degree.",
    ]
    return Finding(text, evidence=[evidence])


def _change(measurements: pd.DataFrame, dimension: str) -> Difference:
    clean, final = (measurements[measurements["group"] == name] for name in (CLEAN, dimension))
    documents, _ = pd.factorize(clean["document_hash"], sort=True)
    return paired_difference(clean["average"], final["average"], documents)


def _names(names: list[str]) -> Words:
    joints = ["", *[", "] * (len(names) - 2), " and "]
    return [
        part for joint, name in zip(joints, names, strict=False) for part in (joint, Name(name))
    ]
