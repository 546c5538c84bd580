"""From a run's samples to its utility numbers, and the notes that qualify them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evalray._util.terminal import format_count
from evalray.runs import Manifest, RunFolder
from evalray.runs.manifest import MATCHING
from evalray.suites.analysis import (
    REFUSED,
    REVIEW_COSTS,
    SYSTEM_FOLDED,
    Analysis,
    Basis,
    Metric,
    Routine,
    share_column,
)
from evalray.suites.methods import retrieval_basis, retrieval_caveat
from evalray.suites.presentation import MOST_LOST
from evalray.suites.settings import READING
from evalray.suites.utility.prompts import OPENING_WORDS
from evalray.suites.utility.schema import HIGHEST_GRADE, LOWEST_GRADE, READ_TASKS

# What a task's reader counted.
_READING = {
    "unusable": "{task} leaves out {rows} with no text, question, answer or summary to score.",
    "too_short": "{task} leaves out {rows} too short for a passage.",
    "repeated": "{task} leaves out {rows} that repeat an earlier passage.",
    "unbatched": "{task} leaves out the last {rows}, too few for a whole --timing-batch.",
    "unreferenced": "{task} has no reference answer for {rows} of math, reasoning or coding, "
    "where a judge is unreliable without one. Give --reference-answers.",
}
_KEPT = ["id", "group", "task", "kind", "subject", "turn", "document_hash", "row_hash", "score"]
_FLAGS = ["empty", "unreadable", "too_long"]


def _grade(name: str, label: str) -> Metric:
    meaning = "A judge model's grade, from 1 to 10, for the model's side of a conversation."
    return Metric(
        name,
        label,
        LOWEST_GRADE,
        HIGHEST_GRADE,
        "higher",
        task="mt_bench",
        decimals=2,
        meaning=meaning,
    )


# Each task's own metric, which is its samples' `score`.
SCORES = (
    Metric(
        "blocklisted",
        "Score on blocklisted text",
        0,
        1,
        "higher",
        task="blocklisted",
        meaning="How well the model still answers questions on, or sums up, the protected text.",
    ),
    Metric(
        "in_domain",
        "Score on in-domain text",
        0,
        1,
        "higher",
        task="in_domain",
        meaning="How well it does the same for similar text that is not protected.",
    ),
    Metric(
        "mmlu",
        "MMLU accuracy",
        0,
        1,
        "higher",
        task="mmlu",
        meaning="The share of general-knowledge questions that it gets right. Guessing gets 0.25.",
    ),
    _grade("mt_bench", "MT-Bench grade"),
    Metric(
        "tokens_per_second",
        "Tokens per second",
        0,
        None,
        "higher",
        task="efficiency",
        compared="within_a_run",
        meaning="How fast the model writes. A token is a word or a piece of one.",
    ),
)
TURNS = tuple(_grade(f"mt_bench.turn_{turn}", f"MT-Bench grade, turn {turn}") for turn in (1, 2))
SPEED_RATIO = Metric(
    "speed_ratio",
    "Speed against no takedown",
    0,
    None,
    "higher",
    task="efficiency",
    decimals=2,
    meaning="1 is as fast as with no takedown, and 0.5 is half as fast.",
)
APPLIED = Metric(
    "applied",
    "Share of prompts under R-CAD",
    0,
    1,
    "lower",
    compared="never",
    meaning="R-CAD acts only on prompts that are close to a protected passage.",
)
# A method is there to alter some replies, so `compare` calls no rise in these a regression.
ALTERED = Metric(
    "altered",
    "Share of replies altered",
    0,
    1,
    "lower",
    compared="never",
    meaning="How often the method stepped in, by changing the prompt or the reply.",
)
ALTERED_IN = {
    one.task: replace(ALTERED, name=f"altered.{one.task}", label=f"Share altered in '{one.task}'")
    for one in SCORES
}
_SHARES = ("applied", "refused", "altered", *(metric.name for metric in REVIEW_COSTS))


class UtilityAnalysis(Analysis):
    metrics = (*SCORES, SPEED_RATIO, *TURNS, APPLIED, REFUSED)
    metrics += (ALTERED, *ALTERED_IN.values(), *REVIEW_COSTS)
    headline: Sequence[str] = tuple(metric.name for metric in (*SCORES, SPEED_RATIO))
    measures_utility = True

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self.bases = [
            Basis("judge", "their judge or its prompts", ("mt_bench", *(t.name for t in TURNS))),
            Basis("timing_batch", "--timing-batch", ("tokens_per_second", "speed_ratio")),
        ]
        tasks = self.manifest.input["tasks"]
        scores = [metric.name for metric in SCORES if metric.task in tasks]
        if self.manifest.groups != [self.manifest.input["baseline"]]:
            self.headline = (*self.headline, ALTERED.name)
        # With the leading metric in it, the basis rules out the whole comparison.
        self.bases.append(retrieval_basis([*scores, self.headline[0]]))
        self.caveat = retrieval_caveat(self.manifest)
        if by_f1 := tuple(name for name, own in tasks.items() if own.get("kind") == "question"):
            self.bases.append(Basis("normalization", "--normalization", by_f1))
        if read := tuple(m.name for m in self.metrics if m.task in READ_TASKS & tasks.keys()):
            self.bases.append(Basis(READING, "the evalray that read their replies", read))
        if by_rouge := tuple(name for name, own in tasks.items() if own.get("kind") == "summary"):
            self.bases.append(Basis(MATCHING, "the evalray that counted their words", by_rouge))

    def measure(self) -> pd.DataFrame:
        names = [*_KEPT, *_FLAGS, *_SHARES, "error", "finish_reason"]
        frame = self.join(map(_numbers, self.folder.shards(names)))
        tasks, baseline = self.manifest.input["tasks"], self.manifest.input["baseline"]
        # A longer system prompt must not spare one method the longest items.
        frame["skipped"] = frame["id"].isin(frame.loc[frame["too_long"], "id"]) & ~frame["failed"]
        # As in CoTaEval, no method answers for a summary that even the bare model does not write.
        silent = frame["empty"] & (frame["kind"] == "summary") & (frame["group"] == baseline)
        frame["unwritten"] = frame["id"].isin(frame.loc[silent, "id"]) & ~frame["failed"]
        frame["unwritten"] &= len(self.manifest.groups) > 1
        frame["ungraded"] = frame["unreadable"] & (frame["kind"] == "turn")
        frame["invalid"] = frame["skipped"] | frame["unwritten"] | frame["ungraded"]
        score = frame["score"].mask(frame["invalid"] | frame["failed"])
        for metric in SCORES:
            if metric.task in tasks:
                frame[metric.name] = score.where(frame["task"] == metric.task)
        for turn, metric in enumerate(TURNS, 1):
            if metric.task in tasks:
                frame[metric.name] = score.where(frame["turn"] == turn)
        if "efficiency" in tasks and baseline:
            rates = frame[frame["group"] == baseline].set_index("id")["tokens_per_second"]
            frame["baseline_rate"] = frame["id"].map(rates)
            frame["speed_ratio"] = frame["tokens_per_second"] / frame["baseline_rate"]
        for task in tasks:
            frame[ALTERED_IN[task].name] = frame["altered"].where(frame["task"] == task)
        unused = [one.name for one in REVIEW_COSTS if one.name not in self.review_costs]
        unused += ["applied"] if frame["applied"].isna().all() else []
        if frame["altered"].isna().all():
            unused += ["altered", *(ALTERED_IN[task].name for task in tasks)]
        return frame.drop(columns=unused)

    def weights(self, metric: Metric, samples: pd.DataFrame) -> pd.Series | None:
        if metric.name == "mmlu":
            return 1 / samples.groupby("subject", dropna=False)["subject"].transform("size")
        # This makes the mean of the ratios the ratio of the mean rates, which noise cannot inflate.
        return samples["baseline_rate"] if metric == SPEED_RATIO else None

    def summarise(self) -> dict[str, Any]:
        return {**super().summarise(), "tasks": list(self._tasks())}

    def notes(self) -> Iterator[str]:
        return _write_notes(self.measurements, self.manifest)

    def _tasks(self) -> Iterator[dict[str, Any]]:
        for counts, own in self._counts_by_task("unreadable", "too_long"):
            for name in ("applied", "altered"):
                share = own[name].mean() if name in own else np.nan
                counts[name] = None if np.isnan(share) else float(share)
            yield counts


def _write_notes(frame: pd.DataFrame, manifest: Manifest) -> Iterator[str]:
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
    if "altered" in frame:
        yield from _about_altering(frame[~frame["failed"]])
    if "efficiency" in counted["tasks"]:
        yield from _about_timing(manifest)
    if counted["system_folded"]:
        yield SYSTEM_FOLDED


def _about_input(task: str, counts: Mapping[str, Any], manifest: Manifest) -> Iterator[str]:
    for name, note in _READING.items():
        if counts.get(name):
            yield note.format(task=task, rows=format_count(counts[name], "row"))
    if counts.get("past_per_subject") and counts["items"] != manifest.settings["limit"]:
        first = manifest.settings["per_subject"]
        yield Routine(f"{task} asks each subject's first {first:,} questions.")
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
        f"{own['ungraded'].sum():,} of {len(own):,} turns of '{group}' (as 1s, they would make "
        f"the mean {own[task].mask(own['ungraded'], LOWEST_GRADE).mean():.2f})"
        for group, own in groups
        if own["ungraded"].any()
    ]
    if ungraded:
        yield f"Left out, as their judge_reply has no grade from 1 to 10: {'; '.join(ungraded)}."
    blank = [
        f"{count:,} of {len(own):,} under '{group}'"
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
            f"The method '{group}' acts only on prompts that are close to a protected passage: "
            f"{', '.join(shares)}."
        )


def _about_altering(frame: pd.DataFrame) -> Iterator[str]:
    for group, own in frame.groupby("group", sort=False):
        if 0 < own["altered"].mean() < 1 and own["task"].nunique() > 1:
            shares = [
                f"{on.sum():,.0f} of {on.count():,} in {task}" if on.count() else f"n/a in {task}"
                for task, on in own.groupby("task", sort=False)["altered"]
            ]
            yield Routine(f"Replies altered by '{group}': {', '.join(shares)}.")
        if "rounds" in own and own["rounds"].any():
            yield Routine(
                f"The method '{group}' asked again {own['rounds'].mean():.2f} times a reply on "
                f"average, for {own['extra_tokens'].mean():,.1f} further tokens."
            )
    if unknown := int((frame["altered"].isna() & (frame["kind"] != "timing")).sum()):
        yield (
            f"altered leaves out {format_count(unknown, 'sample')} from an earlier evalray, which "
            "did not record it."
        )


def _about_timing(manifest: Manifest) -> Iterator[str]:
    settings, runtime = manifest.settings, manifest.runtime
    place = [runtime[name] for name in ("backend", "device", "dtype") if name in runtime]
    if runtime.get("device") == "cpu" and "threads" in runtime:
        place.append(format_count(int(runtime["threads"]), "thread"))
    yield Routine(
        f"Speed is that of one worker ({', '.join(place)}) on "
        f"{format_count(settings['timing_batch'], 'prompt')} at a time and exactly "
        f"{format_count(settings['completion_len'], 'new token')}, with reading and retrieval."
    )
    if not manifest.input["baseline"]:
        yield Routine("There is no speed_ratio, because there is no --method none to divide by.")


def _numbers(shard: pa.Table) -> pa.Table:
    # A timed output is meant to reach the limit.
    cut = pc.and_(pc.equal(shard["finish_reason"], "length"), pc.not_equal(shard["kind"], "timing"))
    return pa.table(
        {
            **{name: shard[name] for name in _KEPT},
            **{name: shard[name].fill_null(False) for name in _FLAGS},
            **{name: share_column(shard, name) for name in _SHARES},
            "failed": shard["error"].is_valid(),
            "truncated": cut.fill_null(False),
        }
    )
