"""What a reader must know before trusting the numbers of a selfcheck run."""

from collections import Counter
from collections.abc import Iterator, Mapping

import pandas as pd

from evalray.runs import Manifest
from evalray.suites.analysis import SYSTEM_FOLDED
from evalray.suites.selfcheck.labelled import TASKS, Labelled
from evalray.suites.selfcheck.scorers import SCORER_COUNTS
from evalray.suites.selfcheck.verdicts import depends_on_samples
from evalray.wording import format_count

# Counts that are no problem, with those that are a part of them.
_WHOLES = {"replies": "unreadable_replies", "questions": None}
_FEW_ANSWERS = 30
# The points by which ties must lift AUC-PR above average precision to be worth a word.
_TIE_BONUS = 2


def write_notes(
    answers: pd.DataFrame,
    counted: Mapping[str, Counter[str]],
    labelled: Mapping[str, Labelled],
    manifest: Manifest,
) -> Iterator[str]:
    read = manifest.input
    if read.get("unused_model"):
        yield f"The data has the answers and samples, so {read['unused_model']} was not used."
    if read.get("system_folded"):
        yield SYSTEM_FOLDED
    own = answers[answers["group"] == manifest.groups[0]]
    cut_answers, cut_samples = own["truncated"].sum(), counted[manifest.groups[0]]["cut_samples"]
    if cut_answers or cut_samples:
        yield (
            f"{format_count(cut_answers, 'answer')} and {format_count(cut_samples, 'sample')} "
            "reached --max-tokens. A sentence that is cut off, or that the samples never got to, "
            "tends to score high."
        )
    for group in manifest.groups:
        own = answers[answers["group"] == group]
        for note in (
            *_scorer_notes(manifest, group, own, counted[group]),
            *(_label_notes(labelled[group]) if labelled else ()),
        ):
            yield f"{group}: {note}"


def _scorer_notes(
    manifest: Manifest, group: str, answers: pd.DataFrame, counts: Counter[str]
) -> Iterator[str]:
    read = manifest.input
    scorer, threshold = read["scorers"][group], read["thresholds"].get(group)
    for name, words in SCORER_COUNTS.items():
        if counts[name] and name not in _WHOLES:
            whole = "".join(f" of {counts[key]:,}" for key, part in _WHOLES.items() if part == name)
            yield f"{counts[name]:,}{whole} {words}."
    if invalid := int(answers["invalid"].sum()):
        yield f"{format_count(invalid, 'answer')} got nothing but that 0.5, and so no verdict."
    if not scorer["per_sentence"]:
        yield "This scores whole answers, and each sentence carries its answer's score."
    is_bound = depends_on_samples(manifest.identity["scorers"][group])
    if is_bound and read["fewest_samples"] < read["most_samples"]:
        yield (
            f"Answers have from {read['fewest_samples']} to {read['most_samples']} samples, and "
            "this score depends on their number. --num-samples gives all the same."
        )
    if threshold and threshold["data"] == manifest.identity["data"]:
        yield "The given threshold was fitted on this same data, so its figures are not held out."
    if threshold and is_bound and answers["flagged"].max() == 0:
        yield (
            "No sentence reaches the threshold. Short answers or few samples keep this score low, "
            "so check that the threshold comes from texts like these."
        )


def _label_notes(labelled: Labelled) -> Iterator[str]:
    if labelled.answers.empty:
        return
    gains = {}
    for name, task in labelled.tasks.items():
        if task.chance in (None, 0, 100):
            yield f"{TASKS[name]} has no figures, since its sentences are not of both kinds."
            continue
        precision, area = 100 * task.ranking.average_precision(), 100 * task.ranking.auc_pr()
        gains[name] = precision - (task.chance or 0)
        if area - precision > _TIE_BONUS:
            yield (
                f"Tied scores lift the AUC-PR of {TASKS[name]} to {area:.2f}. "
                f"Trust its average precision, {precision:.2f}."
            )
    if gains.get("nonfact", 0) < 0 and gains.get("factual", 0) < 0:
        yield "It ranks worse than chance. Check that in the labels 0 is accurate and 1 invented."
    if labelled.threshold is None and "nonfact" in gains:
        yield "There are too few answers, or distinct scores, to fit a threshold and judge it."
    elif labelled.threshold is not None and len(labelled.answers) < _FEW_ANSWERS:
        yield f"The fitted threshold rests on only {len(labelled.answers)} answers."
