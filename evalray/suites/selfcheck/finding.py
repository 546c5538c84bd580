"""A selfcheck run in a few sentences: how well the scorers do on labels, or what they found."""

from collections.abc import Iterator

from evalray.suites.presentation import Finding, Name, Words, count_lost, if_unfinished, is_broken
from evalray.suites.selfcheck.analysis import SelfcheckAnalysis
from evalray.suites.selfcheck.labelled import FOLDS
from evalray.wording import format_count

_METHOD = (
    "A score says that the model's other answers do not bear a sentence out. It is no check of the "
    "facts: a mistake that the model makes every time scores low, and a truth that it seldom "
    "mentions scores high."
)
_LABELS = (
    "NonFact asks for the inaccurate sentences, Factual for the accurate ones, and NonFact* for "
    "the major inaccuracies in answers that are not invented from end to end. AUC-PR is the "
    "trapezoid area that the paper reports; it rewards tied scores, and average precision does "
    "not. Intervals resample whole answers."
)
_HELD_OUT = (
    f"A threshold is the cut with the best balanced accuracy. To judge it, the answers are dealt "
    f"into {FOLDS} parts, and each is flagged by the cut that was fitted on the others."
)


def find_result(analysis: SelfcheckAnalysis) -> Finding:
    answers = {group: analysis.samples_of(group) for group in analysis.groups}
    sound = [group for group, own in answers.items() if not is_broken(count_lost(own), len(own))]
    if not sound:
        return Finding(["Most answers could not be scored, so nothing is known of this model."])
    warnings: list[Words] = [
        [Name(group), " could not score most answers, so its figures say little."]
        for group in analysis.groups
        if group not in sound
    ]
    precisions = {
        group: found
        for group in sound
        if (found := analysis.estimates.get((group, "ap_nonfact"))) and found.value is not None
    }
    if precisions:
        best = max(precisions, key=lambda group: precisions[group].value or 0)
        text = [*if_unfinished(analysis), *_detection(analysis, best, len(precisions))]
        return Finding(text, warnings, [[_METHOD], [_LABELS], [_HELD_OUT]])
    return Finding([*if_unfinished(analysis), *_flags(analysis, sound)], warnings, [[_METHOD]])


def _detection(analysis: SelfcheckAnalysis, group: str, rivals: int) -> Iterator[str]:
    estimates = analysis.estimates
    labelled, found = analysis.labelled[group], estimates[group, "ap_nonfact"]
    chance = labelled.tasks["nonfact"].chance or 0
    yield f"On {found.n:,} labelled sentences in {format_count(len(labelled.answers), 'answer')}, "
    yield Name(group)
    yield f" finds the inaccurate ones with an average precision of {found.value:.1f}"
    yield f", the highest of {rivals} scorers" if rivals > 1 else ""
    yield f", where chance gives {chance:.1f}."
    if found.low is None or found.low <= chance:
        yield " These labels do not show that it beats chance."
    precision, recall = (estimates[group, f"heldout_{n}"].value for n in ("precision", "recall"))
    if precision is not None and recall is not None:
        yield (
            f" On held-out answers, a fitted threshold flags {recall:.0f}% of the inaccurate "
            f"sentences, and {precision:.0f}% of its flags are right."
        )


def _flags(analysis: SelfcheckAnalysis, groups: list[str]) -> Iterator[str]:
    thresholds = analysis.manifest.input["thresholds"]
    flagging = [group for group in groups if group in thresholds]
    for group in flagging or groups[:1]:
        own = analysis.samples_of(group).dropna(subset="score")
        sentences = format_count(int(own["sentences"].sum()), "sentence")
        answers = format_count(len(own), "answer")
        yield from ("" if group == (flagging or groups)[0] else " ", Name(group))
        if flagging:
            flagged = round((own["flagged"] * own["sentences"]).sum())
            touched = int((own["flagged"] > 0).sum())
            yield f" flags {flagged:,} of {sentences}, in {touched:,} of {answers}."
        else:
            yield f" ranks {sentences} in {answers} by how likely each is to be invented."
    if not flagging:
        yield from (" None is flagged or cleared without ", Name("--threshold"), " or ")
        yield from (Name("--threshold-from"), ".")
