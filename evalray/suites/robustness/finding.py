"""A robustness run's result in a few sentences."""

import pandas as pd

from evalray.metrics.statistics import LEVEL, Difference, paired_difference
from evalray.suites.analysis import holm_corrected
from evalray.suites.formatting import format_interval, format_number
from evalray.suites.presentation import Finding, Name, Words, if_unfinished, listed
from evalray.suites.robustness.analysis import AVERAGE, RobustnessAnalysis
from evalray.suites.robustness.schema import CLEAN
from evalray.wording import format_count


def find_weakness(analysis: RobustnessAnalysis) -> Finding:
    summary = analysis.summary
    clean = analysis.figure(CLEAN, "average")
    if clean.value is None:
        return Finding(["No clean example got a verdict, so nothing can be said of the model."])
    text = if_unfinished(analysis)
    text += [
        f"The model gets {clean.value:.1%} of {format_count(clean.n, 'clean example')} right; "
        f"always giving the commonest class gets {summary['majority']['rate']:.1%}."
    ]
    ranked = analysis.weakest_first()
    if unscored := [name for name in analysis.dimensions if name not in ranked]:
        text += [" No variant was made and classified under ", *_names(unscored), "."]
    if not ranked:
        return Finding(text)
    changes = {name: _change(analysis.measurements, name) for name in ranked}
    tests = zip(ranked, holm_corrected(changes.values()), strict=True)
    harmful = [name for name, test in tests if test.p_value < LEVEL and (test.value or 0) < 0]
    weakest = ranked[0]
    degree, lowest, unchanged = next(
        (degree, group, share)
        for degree, group in zip(analysis.degrees, analysis.groups_of(weakest), strict=True)
        if (share := analysis.figure(group, "unchanged").value) is not None and share < 1
    )
    average, worst = (analysis.figure(lowest, name).value or 0 for name in ("average", "worst"))
    text += [" The lowest final score is under " if len(ranked) > 1 else " Under ", Name(weakest)]
    score = format_number(analysis.figure(weakest, "average").value, AVERAGE)
    text += [
        f"{':' if len(ranked) > 1 else ' the final score is'} {score}. At degree {degree:g} "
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
    return list(listed([[Name(name)] for name in names]))
