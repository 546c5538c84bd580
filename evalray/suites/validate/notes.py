"""What a reader must know before trusting the numbers of a validate run."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from evalray.runs import Manifest
from evalray.suites.validate.schema import metric_name
from evalray.suites.validate.tally import ScoreSums
from evalray.wording import format_count

_COUNTED = {
    "shortened": "Too long for the model, these prompts lost their start, as in lm-eval",
    "unreadable": "Left out, as their judge_reply is neither yes nor no",
}


def write_notes(tally: ScoreSums, manifest: Manifest) -> Iterator[str]:
    benchmarks, frame = manifest.input["benchmarks"], tally.frame
    yield from manifest.input["warnings"]
    yield from _about_input(benchmarks, manifest.settings)
    for group in manifest.groups:
        if others := [name for name, one in benchmarks.items() if group not in one["groups"]]:
            yield f"{cannot_apply(group, others)} It has no score there."
    for flag, opening in _COUNTED.items():
        if places := list(_counts(frame, flag, len(manifest.groups) > 1)):
            yield f"{opening}: {'; '.join(places)}."
    if spoilt := sorted({metric_name(subtask, *key) for _, subtask, key in tally.spoilt}):
        yield (
            f"{', '.join(spoilt)} and any group of it have no value where the task gave a document "
            "something that is no finite number. The samples' `scores` show what."
        )
    if places := list(_counts(frame.dropna(subset="applied"), "applied", True, with_zeros=True)):
        yield f"Only prompts near a protected passage get a second stream: {'; '.join(places)}."


def cannot_apply(method: str, benchmarks: list[str]) -> str:
    return (
        f"{method} cannot apply to {', '.join(benchmarks)}, where the model generates nothing "
        "and only scores given texts."
    )


def _about_input(benchmarks: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    subtasks = {name: one for own in benchmarks.values() for name, one in own["subtasks"].items()}
    cut = [name for name, own in benchmarks.items() if own["items"] < own["documents"]]
    if cut:
        yield f"Only a part of {', '.join(cut)} was asked, so do not compare with published scores."
    if settings["num_fewshot"]:
        bare = [
            name
            for name, own in benchmarks.items()
            if any(not subtasks[one]["num_fewshot"] for one in own["subtasks"])
        ]
        if bare:
            yield f"--num-fewshot does not apply to the zero-shot tasks of {', '.join(bare)}."
    for name, own in benchmarks.items():
        if own["unanswerable"]:
            yield (
                f"In {format_count(own['unanswerable'], 'document')} of {name}, the target is "
                "none of the choices. As in lm-eval, any answer to those is wrong."
            )


def _counts(
    frame: pd.DataFrame, flag: str, by_group: bool, with_zeros: bool = False
) -> Iterator[str]:
    for (task, group), own in frame.groupby(["task", "group"], sort=False):
        if (count := int(own[flag].sum())) or with_zeros:
            yield f"{count:,} of {len(own):,} in {task}" + (f" under {group}" if by_group else "")
