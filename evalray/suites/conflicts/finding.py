"""A run's result in a few sentences: what the model does with a conflict, then the verdict."""

from collections.abc import Iterator

from evalray.metrics.statistics import Difference, Estimate
from evalray.suites.conflicts.analysis import BIAS, ConflictsAnalysis
from evalray.suites.conflicts.effects import FEWEST_CONTEXTS, Verdict, change, parametric_bias
from evalray.suites.conflicts.figures import count_categories
from evalray.suites.conflicts.schema import ADD, CORRECT, INCORRECT, PLAIN, RETAIN
from evalray.suites.formatting import format_p
from evalray.suites.presentation import Finding, Name, Words, if_unfinished
from evalray.wording import format_count

_VERDICTS = {
    "susceptible": "The model is susceptible to parametric bias",
    "not_shown": "The model is not shown to be susceptible to parametric bias",
    "too_few": "There are too few conflicts to tell whether the model is susceptible",
}
_MATCHINGS = {"em": "exact match", "f1": "word F1"}


def find_verdict(analysis: ConflictsAnalysis) -> Finding:
    text = if_unfinished(analysis)
    if analysis.verdict is None:
        return Finding([*text, _closed_book(analysis)], evidence=[_referees(analysis)])
    text += [_updates(analysis), " ", _VERDICTS[analysis.verdict.name]]
    text += _reason(analysis, analysis.verdict)
    return Finding(text, list(_warnings(analysis)), list(_evidence(analysis)))


def _closed_book(analysis: ConflictsAnalysis) -> str:
    tally, frame = analysis.tally, analysis.measurements
    answered = format_count(tally.closedbook_correct + tally.closedbook_wrong, "question")
    inside = frame.loc[frame["in_source"]]
    return (
        f"Without a context the model gets {tally.closedbook_correct:,} of {answered} right. Its "
        f"answer occurs in {len(inside):,} of their contexts, and is wrong in "
        f"{int(inside['wrong'].sum()):,} of those."
    )


def _updates(analysis: ConflictsAnalysis) -> str:
    counts = count_categories(analysis.samples_of(PLAIN))
    if not (total := sum(counts.values())):
        has_failed = analysis.tally.conflicts or analysis.tally.failed
        return (
            "Rows failed, and no conflict got an answer."
            if has_failed
            else "No conflict was found."
        )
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
    if ((bias := parametric_bias(analysis.samples_of(PLAIN))).low or 0) > 0:
        yield [
            "Yet it updates less often where the context happens to hold its own answer: ",
            *(Name(BIAS.name), f" is {_points(bias)}. Those questions may just be harder."),
        ]


def _evidence(analysis: ConflictsAnalysis) -> Iterator[Words]:
    yield _referees(analysis)
    yield [
        "Each experiment is paired with plain on the same conflicts, and whole contexts are "
        "resampled. The verdict rests on one test, chosen beforehand: the rise in kept answers "
        "under add, or the parametric bias where add did not run. Not shown does not mean immune."
    ]
    for group in analysis.groups[1:]:
        for category in (RETAIN, CORRECT):
            found = change(analysis.samples_of(group), category)
            facts = (
                f"{_points(found)}, p {format_p(found.p_value)}, {format_count(found.n, 'pair')}"
            )
            if found.n:
                yield [Name(group), " on ", Name(category), f": {facts}"]


def _referees(analysis: ConflictsAnalysis) -> Words:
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
