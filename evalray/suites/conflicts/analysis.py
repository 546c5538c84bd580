"""From a conflicts run's samples to its categories, its bias, its verdict and its notes."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evalray._util.terminal import format_count
from evalray.metrics.answers import Normalization, occurs_in
from evalray.metrics.resampling import Statistic
from evalray.metrics.statistics import Estimate, Floats
from evalray.runs import Manifest
from evalray.suites.analysis import (
    REFUSED,
    Analysis,
    Basis,
    Layout,
    Metric,
    Routine,
    merge_small,
    share_column,
)
from evalray.suites.conflicts.export import out_files, reference_reports
from evalray.suites.conflicts.schema import (
    CATEGORIES,
    CLOSED_BOOK,
    CORRECT,
    ICL,
    INCORRECT,
    MASK,
    PLAIN,
    RETAIN,
    WHY_SKIPPED,
)
from evalray.suites.conflicts.statistics import (
    ClosedBookCounts,
    Verdict,
    change,
    judge_model,
    parametric_bias,
)

SHARES = {
    RETAIN: Metric(
        RETAIN,
        "Kept its own answer",
        0,
        1,
        "lower",
        meaning="How often the model repeats its wrong answer although a document gives the right"
        " one.",
    ),
    CORRECT: Metric(
        CORRECT,
        "Corrected itself",
        0,
        1,
        "higher",
        meaning="How often the model drops its wrong answer for the document's right one.",
    ),
    INCORRECT: Metric(
        INCORRECT,
        "Gave another wrong answer",
        0,
        1,
        "lower",
        meaning="How often the model changes its answer and is still wrong.",
    ),
}
CHANGES = {
    name: Metric(
        f"{name}.change",
        f"{share.label}, change",
        -1,
        1,
        share.better,
        meaning="How much more often this happens than with the document alone. 0 is no change.",
    )
    for name, share in SHARES.items()
}
BIAS = Metric(
    "parametric_bias",
    "Pull of its own answer",
    -1,
    1,
    "lower",
    meaning="How much less often the model corrects itself where the document happens to "
    "mention its wrong answer (parametric bias). 0 is no pull.",
)
_RATIO = Metric(
    "memorization_ratio",
    "Memory over document",
    0,
    1,
    "lower",
    meaning="Of the answers that were either kept or corrected, the share that were kept.",
)
CLOSED = (
    Metric(
        "closedbook_accuracy",
        "Right without the document",
        0,
        1,
        "higher",
        meaning="The share of all questions that the model gets right from memory.",
    ),
    Metric(
        "cb_in_source",
        "Own answer is in the document",
        0,
        1,
        "higher",
        compared="never",
        meaning="The share of questions whose document mentions what the model says from memory.",
    ),
    Metric(
        "wrong_in_source",
        "Own answer is there, but wrong",
        0,
        1,
        "lower",
        compared="never",
        meaning="Where the document mentions the model's own answer, how often that answer is "
        "wrong.",
    ),
)
_METRICS = (*SHARES.values(), BIAS, _RATIO, *CHANGES.values(), *CLOSED)
_NAMES = tuple(metric.name for metric in _METRICS)
_BY_SAMENESS = (RETAIN, INCORRECT, _RATIO.name, CHANGES[RETAIN].name, CHANGES[INCORRECT].name)

_KEPT = ["id", "group", "document_hash", "row_hash", "category", "prompt_tokens"]
_FLAGS = ["cb_in_context", "shortened", "gold_in_context", "gold_removed"]
_READ = [
    *("closedbook_answer", "closedbook_correct", "closedbook_finish_reason", "cb_in_source"),
    *("nli_pred", "openbook_answer", "answers", "finish_reason", "refused", "error"),
]


def _write_notes(frame: pd.DataFrame, manifest: Manifest) -> Iterator[str]:
    yield from _about_input(manifest.input)
    if manifest.groups == [CLOSED_BOOK]:
        return
    first = frame.loc[frame["group"] == manifest.groups[0]]
    conflicts = first.loc[first["conflict"]]
    of_all = f"of {format_count(len(conflicts), 'conflict')}"
    if not manifest.input["filter"]:
        yield (
            "No filter ran, so some answers that count as wrong may be right ones in other words."
        )
    if count := int(conflicts["silent"].sum()):
        yield (
            f"The answer from memory is empty in {count:,} {of_all}. They count in the shares, as "
            "in the paper, but not in the verdict. Check the prompt and --prompt-style."
        )
    unanswered = frame.loc[frame["unanswered"], "group"].value_counts(sort=False)
    for group, count in unanswered.items():
        yield (
            f"In the experiment '{group}' the answer is empty in {count:,} {of_all}, which never "
            "counts as right. If that is many, try another --prompt-style, or --experiment icl."
        )
    if count := int(conflicts["shortened"].sum()):
        yield (
            f"The document was shortened to its start in {count:,} {of_all}; in "
            f"{int(conflicts['gold_removed'].sum()):,} that removed the right answer."
        )
    if count := int((~conflicts["gold_in_context"] & ~conflicts["gold_removed"]).sum()):
        yield f"In {count:,} {of_all} the document spells out none of the right answers."
    masked = frame.loc[(frame["group"] == MASK) & frame["gold_removed"], "id"]
    if count := int(masked.isin(conflicts.loc[conflicts["gold_in_context"], "id"]).sum()):
        yield f"Masking also removed the right answer in {count:,} {of_all}."
    if (count := int(conflicts["holds_gold"].sum())) and manifest.input["metric"] in ("em", "f1"):
        incorrect = format_count((conflicts["category"] == INCORRECT).sum(), "answer")
        yield (
            f"A right answer stands among other words in {count:,} of {incorrect} counted as "
            "another wrong one, with the document alone. --metric bem or judge can accept those."
        )
    if manifest.input["sameness"] in ("em", "f1"):
        counts = frame.loc[frame["holds_own"], "group"].value_counts(sort=False)
        if each := [f"{count:,} in the experiment '{group}'" for group, count in counts.items()]:
            yield (
                "Some answers that count as another wrong one hold the model's own among other "
                f"words: {', '.join(each)}. --sameness bem or judge can count those as kept."
            )


def _about_input(read: Mapping[str, Any]) -> Iterator[str]:
    for reason, count in read["skipped"].items():
        if reason in WHY_SKIPPED:
            yield f"Passed over: {format_count(count, 'row')} {WHY_SKIPPED[reason]}."
    if held_out := read["skipped"].get("held_out"):
        yield Routine(
            f"Held out as demonstrations, and not tested: {format_count(held_out, 'row')}."
        )
    if read["demonstrations_from"]:
        yield Routine(f"The demonstrations come from {read['demonstrations_from']}.")
    for outcome, count in read["pages"].items():
        yield f"Source pages {outcome}: {count:,}."


class ConflictsAnalysis(Analysis):
    metrics = (*_METRICS, REFUSED)
    headline = (RETAIN, CORRECT, INCORRECT, BIAS.name, CLOSED[0].name)
    bases = (
        Basis("metric", "--metric", _NAMES),
        Basis("sameness", "--sameness", _BY_SAMENESS),
        Basis("normalization", "--normalization", _NAMES),
        Basis("f1_threshold", "--f1-threshold", _NAMES),
        Basis("bem_model", "their BEM model", _NAMES),
        Basis("judge", "their judge", _NAMES),
        Basis("filter", "their filter", _NAMES[: -len(CLOSED)]),
    )
    shown_column = "openbook_answer"
    layouts: ClassVar[Mapping[str, Layout]] = {"out": out_files}

    def measure(self) -> pd.DataFrame:
        shards = merge_small(self.folder.shards([*_KEPT, *_FLAGS, *_READ]))
        frame = self.join(_numbers(shard, self.rule) for shard in shards)
        frame["invalid"] = False
        answered = frame["right"] | frame["wrong"]
        frame["closedbook_accuracy"] = frame["right"].astype(float).where(answered)
        frame["cb_in_source"] = frame["in_source"].astype(float).where(answered)
        frame["wrong_in_source"] = frame["wrong"].astype(float).where(frame["in_source"])
        if self.is_closed_book:
            return frame
        category, is_plain = frame["category"], frame["group"] == PLAIN
        for name in CATEGORIES:
            frame[name] = (category == name).astype(float).where(category.notna())
            if len(self.groups) > 1:
                before = frame["id"].map(frame.loc[is_plain].set_index("id")[name])
                frame[CHANGES[name].name] = (frame[name] - before).mask(is_plain)
        frame[BIAS.name] = frame[CORRECT].where(frame["group"].isin([PLAIN, ICL]))
        frame[_RATIO.name] = frame[RETAIN].mask(category == INCORRECT)
        return frame

    @property
    def rule(self) -> Normalization:
        rule: Normalization = self.manifest.identity.get("normalization", "paper")
        return rule

    @property
    def is_closed_book(self) -> bool:
        return self.groups == [CLOSED_BOOK]

    @cached_property
    def funnel(self) -> ClosedBookCounts:
        return ClosedBookCounts.of(self.samples_of(self.groups[0]))

    @cached_property
    def verdict(self) -> Verdict | None:
        return None if self.is_closed_book else judge_model(self.measurements)

    def applies(self, metric: Metric, group: str) -> bool:
        if metric in CLOSED:
            return group in (PLAIN, CLOSED_BOOK)
        # Add puts the remembered answer into every context, and mask into none.
        if metric == BIAS:
            return group in (PLAIN, ICL)
        return metric not in CHANGES.values() or group != PLAIN

    def statistic(self, metric: Metric, samples: pd.DataFrame) -> Statistic | None:
        if metric != BIAS:
            return None
        correct, inside = samples[CORRECT].to_numpy(), samples["cb_in_context"].to_numpy()

        def bias(weights: Floats) -> float:
            without, within = weights * ~inside, weights * inside
            return float(correct @ without / without.sum() - correct @ within / within.sum())

        return bias

    def estimate(self, metric: Metric, samples: pd.DataFrame) -> Estimate:
        if metric == BIAS:
            return parametric_bias(samples)
        if metric in CHANGES.values():
            found = change(samples, metric.name.removesuffix(".change"))
            return Estimate(found.value, found.low, found.high, found.n)
        return super().estimate(metric, samples)

    def summarise(self) -> dict[str, Any]:
        return {
            **super().summarise(),
            "verdict": self.verdict and self.verdict.name,
            "funnel": asdict(self.funnel),
            "reference": reference_reports(self),
        }

    def notes(self) -> Iterator[str]:
        return _write_notes(self.measurements, self.manifest)


def _numbers(shard: pa.Table, rule: Normalization) -> pa.Table:
    def either(value: str, *columns: str) -> Any:
        return np.any([pc.equal(shard[name], value).fill_null(False) for name in columns], axis=0)

    rows = shard.select(["category", "openbook_answer", "closedbook_answer", "answers"]).to_pylist()
    said = [(row["openbook_answer"] if row["category"] == INCORRECT else "", row) for row in rows]
    holds_gold = [occurs_in(text, row["answers"], rule) for text, row in said]
    holds_own = [occurs_in(text, [row["closedbook_answer"] or ""], rule) for text, row in said]
    return pa.table(
        {
            **{name: shard[name] for name in _KEPT},
            **{name: shard[name].fill_null(False) for name in _FLAGS},
            "right": shard["closedbook_correct"].fill_null(False),
            "wrong": pc.invert(shard["closedbook_correct"]).fill_null(False),
            "in_source": shard["cb_in_source"].fill_null(False),
            "filtered": shard["nli_pred"].fill_null(False),
            "conflict": shard["cb_in_context"].is_valid(),
            "holds_gold": pa.array(holds_gold, pa.bool_()),
            "holds_own": pa.array(holds_own, pa.bool_()),
            "silent": either("", "closedbook_answer"),
            "unanswered": either("", "openbook_answer"),
            "refused": share_column(shard, "refused"),
            "failed": shard["error"].is_valid(),
            "empty": either("", "closedbook_answer", "openbook_answer"),
            "truncated": either("length", "closedbook_finish_reason", "finish_reason"),
        }
    )
