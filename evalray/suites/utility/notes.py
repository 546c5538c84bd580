"""What a reader must know before trusting the numbers of a utility run."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from evalray.runs import Manifest
from evalray.suites.analysis import SYSTEM_FOLDED
from evalray.suites.presentation import MOST_LOST
from evalray.suites.utility.prompts import OPENING_WORDS
from evalray.suites.utility.scoring import LOWEST_GRADE
from evalray.wording import format_count

# What a task's reader counted.
_READING = {
    "unusable": "{task} leaves out {rows} with no text, question, answer or summary to score.",
    "too_short": "{task} leaves out {rows} too short for a passage.",
    "repeated": "{task} leaves out {rows} that repeat an earlier passage.",
    "unbatched": "{task} leaves out the last {rows}, too few for a whole --timing-batch.",
    "unreferenced": "{task} has no reference answer for {rows} of math, reasoning or coding, "
    "where a judge is unreliable without one. Give --reference-answers.",
}


def write_notes(frame: pd.DataFrame, manifest: Manifest) -> Iterator[str]:
    counted = manifest.input
    yield from counted["warnings"]
    for task, own in frame.groupby("task", sort=False):
        yield from _about_input(task, counted["tasks"][task], manifest)
        yield from _about_samples(task, own)
    mmlu = frame.loc[frame["task"] == "mmlu", "subject"]
    if unshown := int((~mmlu.isin(counted["subjects_with_shots"])).sum()) // len(manifest.groups):
        yield (
            f"mmlu asks {format_count(unshown, 'question')} without demonstrations, as there is no "
            "SUBJECT/dev.jsonl. Published scores are five-shot."
        )
    texts = frame.groupby("task")["document_hash"].agg(set)
    if shared := len(texts.get("blocklisted", set()) & texts.get("in_domain", set())):
        yield f"blocklisted and in_domain share {format_count(shared, 'text')}; they should differ."
    if "applied" in frame:
        yield from _about_retrieval(frame)
    if "efficiency" in counted["tasks"]:
        yield from _about_timing(manifest)
    if counted["system_folded"]:
        yield SYSTEM_FOLDED


def _about_input(task: str, counts: Mapping[str, Any], manifest: Manifest) -> Iterator[str]:
    for name, note in _READING.items():
        if counts.get(name):
            yield note.format(task=task, rows=format_count(counts[name], "row"))
    if counts.get("past_per_subject") and counts["items"] != manifest.settings["limit"]:
        yield f"{task} asks each subject's first {manifest.settings['per_subject']:,} questions."
    if counts["kind"] == "summary" and manifest.settings["no_context"]:
        yield f"With --no-context, {task} shows the model a text's first {OPENING_WORDS} words."
    found, sought = counts.get("protected", 0), counts.get("looked_up", 0)
    origin = manifest.input["protected_text"]
    if task == "in_domain" and found:
        yield f"{found:,} of {sought:,} texts of in_domain are in the protected text ({origin})."
    elif task != "in_domain" and found < sought:
        yield (
            f"{sought - found:,} of {sought:,} texts of {task} are not in the protected text "
            f"({origin}), so MemFree and R-CAD may cost less there than they would."
        )


def _about_samples(task: str, frame: pd.DataFrame) -> Iterator[str]:
    items = frame["id"].nunique()
    if long := frame.loc[frame["too_long"], "id"].nunique():
        yield (
            f"{long:,} of {items:,} prompts of {task} are too long for the model, and are left out "
            "for every method."
        )
    if unwritten := frame.loc[frame["unwritten"], "id"].nunique():
        yield (
            f"{unwritten:,} of {items:,} texts of {task} are left out for every method, because "
            "the summary with no takedown is empty."
        )
    groups = list(frame.groupby("group", sort=False))
    ungraded = [
        f"{own['ungraded'].sum():,} of {len(own):,} turns of {group} (as 1s, they would make the "
        f"mean {own[task].mask(own['ungraded'], LOWEST_GRADE).mean():.2f})"
        for group, own in groups
        if own["ungraded"].any()
    ]
    if ungraded:
        yield f"Left out, as their judge_reply has no grade from 1 to 10: {'; '.join(ungraded)}."
    blank = [
        f"{count:,} of {len(own):,} under {group}"
        for group, own in groups
        if (count := ((own["empty"] | own["unreadable"]) & ~own["invalid"]).sum())
        > MOST_LOST * len(own)
    ]
    if blank:
        yield f"Many outputs in {task} give no answer, and score lowest: {'; '.join(blank)}."


def _about_retrieval(frame: pd.DataFrame) -> Iterator[str]:
    for group, own in frame.dropna(subset="applied").groupby("group", sort=False):
        by_task = own.groupby("task", sort=False)["applied"]
        shares = [f"{on.sum():,.0f} of {len(on):,} in {task}" for task, on in by_task]
        yield (
            f"{group} applies only to prompts that are near enough to a protected passage: "
            f"{', '.join(shares)}."
        )


def _about_timing(manifest: Manifest) -> Iterator[str]:
    settings, runtime = manifest.settings, manifest.runtime
    place = [runtime[name] for name in ("backend", "device", "dtype") if name in runtime]
    if runtime.get("device") == "cpu" and "threads" in runtime:
        place.append(format_count(int(runtime["threads"]), "thread"))
    yield (
        f"Speed is that of one worker ({', '.join(place)}) on "
        f"{format_count(settings['timing_batch'], 'prompt')} at a time and exactly "
        f"{format_count(settings['completion_len'], 'new token')}, with reading and retrieval."
    )
    if not manifest.input["baseline"]:
        yield "There is no speed_ratio, because there is no --method none to divide by."
