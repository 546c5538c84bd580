"""The numbers and notes of a robustness run.

Its samples have a row for each variant. Its measurements have one for each example and group.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from evalray.metrics.statistics import Floats
from evalray.runs import Manifest, RunFolder
from evalray.suites.analysis import (
    REFUSED,
    Analysis,
    Basis,
    Metric,
    Routine,
    merge_small,
    share_column,
)
from evalray.suites.robustness.export import reference_tables, training_data
from evalray.suites.robustness.schema import CLEAN, group_of
from evalray.suites.settings import READING

_COLUMNS = (
    *("id", "group", "example", "row_hash", "number", "degree_reached", "changed", "source"),
    *("queries", "rejected", "rewritable", "label", "prediction", "clean_prediction", "correct"),
    *("truncated", "refused", "error"),
)

# The predictions have collapsed when the other classes get this part of their due, or less.
_LEFT_TO_OTHERS = 0.25
_FEWEST_TO_COLLAPSE = 20
_MANY_UNCHANGED = 0.25
_FAR_SHORT = 0.75

AVERAGE = Metric(
    "average",
    "Average accuracy",
    0,
    1,
    "higher",
    meaning="The share of the texts that the model classifies rightly. Each example weighs "
    "the same, however many altered copies it has.",
)
WORST = Metric(
    "worst",
    "Worst-case accuracy",
    0,
    1,
    "higher",
    meaning="The share of examples that are right in every altered copy, at this degree and "
    "all below.",
)
_REFERENCE = tuple(
    Metric(
        f"{one.name}_ref",
        f"{one.label}, as RobTest sums it",
        0,
        1,
        "higher",
        compared="never",
        meaning="For setting beside RobTest's tables. Its weights add up to less than 1.",
    )
    for one in (AVERAGE, WORST)
)

_SAMPLE_COUNTS = {"rows": "samples", "failed": "failed_samples", "truncated": "truncated_samples"}


@dataclass
class ExampleCounts:
    """A run's samples, boiled down to a row for each example and group, and two counts."""

    cells: pd.DataFrame = field(default_factory=pd.DataFrame)
    # Samples by (group, predicted class), and by (group, source, whether they were right).
    predictions: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    sources: Counter[tuple[str, str, bool]] = field(default_factory=Counter)

    @classmethod
    def of(cls, folder: RunFolder, measures: list[str]) -> "ExampleCounts":
        counted, parts = cls(), []
        for shard in merge_small(folder.shards([*_COLUMNS, *measures])):
            parts.append(_cells(shard, measures))
            judged = shard.filter(shard["error"].is_null())
            counted.predictions.update(_count(judged, ["group", "prediction"]))
            sourced = judged.filter(judged["source"].is_valid())
            counted.sources.update(_count(sourced, ["group", "source", "correct"]))
        counted.cells = pa.concat_tables(parts).to_pandas(use_threads=False)
        return counted


def _count(samples: pa.Table, keys: list[str]) -> dict[Any, int]:
    counted = samples.group_by(keys, use_threads=False).aggregate([([], "count_all")])
    return {tuple(row[key] for key in keys): row["count_all"] for row in counted.to_pylist()}


def _cells(shard: pa.Table, measures: list[str]) -> pa.Table:
    """An example's samples in a group lie together, from number 0."""
    starts = np.flatnonzero(shard["number"].to_numpy() == 0)
    first = shard.take(starts)

    def numbers(name: str) -> Floats:
        return np.asarray(share_column(shard, name), np.float64)

    def total(values: NDArray[Any]) -> Floats:
        return np.add.reduceat(np.nan_to_num(values.astype(float)), starts)

    def mean(values: Floats) -> Floats:
        counts = total(~np.isnan(values))
        return total(values) / np.where(counts > 0, counts, np.nan)

    correct, reached = numbers("correct"), numbers("degree_reached")
    sizes = np.diff(starts, append=shard.num_rows)
    cell, variants = np.repeat(starts, sizes), total(~np.isnan(reached))
    # Within each cell, the wrong variant that is nearest to the original comes first.
    distances = np.where((correct == 0) & (numbers("changed") == 1), reached, np.inf)
    nearest = np.lexsort((distances, cell))[starts]
    failed = np.isnan(correct)
    return pa.table(
        {
            "id": first["example"],
            **{name: first[name] for name in ("group", "row_hash", "label", "clean_prediction")},
            "samples": sizes,
            "failed_samples": total(failed).astype(np.int64),
            "truncated_samples": total(numbers("truncated")).astype(np.int64),
            "average": mean(correct),
            "refused": mean(numbers("refused")),
            "degree_reached": mean(reached),
            "unchanged": np.where(variants > 0, total(numbers("changed")) == 0, np.nan),
            "variants": np.where(variants > 0, variants, np.nan),
            "queries": total(numbers("queries")) + variants,
            "rejected": total(numbers("rejected")),
            "rewritable": numbers("rewritable")[starts],
            **{name: mean(numbers(name)) for name in measures},
            "nearest_wrong": shard["id"].take(nearest),
            "nearest_degree": np.where(np.isinf(distances), np.nan, distances)[nearest],
            "first_failed": shard["id"].take(np.lexsort((~failed, cell))[starts]),
        }
    )


def _survivals(accuracies: Floats) -> Floats:
    """For [examples, rising degrees]: 1 while every variant so far was right. NaN carries on."""
    return np.minimum.accumulate(np.where(np.isnan(accuracies), np.nan, accuracies == 1), axis=-1)


def reference_score(values: Floats) -> Floats:
    """RobTest's sum over the rising degrees above 0, whose weights add up to less than 1."""
    total: Floats = values @ 0.5 ** np.arange(1, values.shape[-1] + 1)
    return total


def final_score(values: Floats) -> Floats:
    """The same moving average, started at the highest degree's value and not at 0."""
    total: Floats = reference_score(values) + values[..., -1] * 0.5 ** values.shape[-1]
    return total


def _write_notes(counted: ExampleCounts, labels: Counter[str], manifest: Manifest) -> Iterator[str]:
    cells, read = counted.cells, manifest.input
    clean = cells.loc[cells["group"] == CLEAN, "average"].mean()
    majority, count = labels.most_common(1)[0]
    if len(labels) == 1:
        yield f"Every example is {majority!r}, so a model that always says so would look perfect."
    elif clean <= count / labels.total():
        yield (
            f"Accuracy on the unaltered texts, {clean:.3f}, is no better than always answering "
            f"{majority!r} ({count / labels.total():.3f}), so the curves say little about "
            "robustness."
        )
    yield from _collapses(manifest, counted, labels)
    yield from _shortfalls(cells)
    if unread := sum(n for (_, predicted), n in counted.predictions.items() if predicted is None):
        yield f"{unread:,} replies name no class, and count as wrong. The column `reply` has them."
    if cut := int(cells["truncated_samples"].sum()):
        yield (
            f"{cut:,} texts are longer than the model reads. It never saw the edits near their "
            "ends, so it looks more robust on them than it is."
        )
    if failed := int(cells["failed_samples"].sum()):
        yield (
            f"{failed:,} samples failed and are left out. Any of them might have been wrong, so "
            "worst-case accuracy may be too high."
        )
    if "replayed_from" in read and manifest.settings["mode"] != "rule":
        yield (
            f"These variants were aimed at '{read['replayed_from']}'. They show what carries over "
            "to this model, which would fare worse on variants aimed at itself."
        )
    if "split_file" in read:
        yield Routine(
            f"Of the folder's splits, {read['split_file']} was read. --split chooses another."
        )


def _collapses(manifest: Manifest, counted: ExampleCounts, labels: Counter[str]) -> Iterator[str]:
    totals: Counter[str] = Counter()
    for (group, _), count in counted.predictions.items():
        totals[group] += count
    first: dict[str, str] = {}
    for group in manifest.groups[1:] if len(labels) > 1 else ():
        for name in labels if totals[group] >= _FEWEST_TO_COLLAPSE else ():
            share = counted.predictions[group, name] / totals[group]
            if 1 - share <= _LEFT_TO_OTHERS * (1 - labels[name] / labels.total()):
                first.setdefault(group.partition("@")[0], f"'{group}' ({share:.0%} {name!r})")
    if first:
        yield (
            f"The model gives nearly all variants one class, first at {', '.join(first.values())}. "
            "A curve that levels off there shows that class's share of the data, not robustness."
        )


def _shortfalls(cells: pd.DataFrame) -> Iterator[str]:
    means = cells.groupby("group", sort=False)[["unchanged", "degree_reached"]].mean().drop(CLEAN)
    untested, unchanged, short = [], [], []
    for dimension, own in means.dropna().groupby(lambda name: name.partition("@")[0], sort=False):
        # A low degree may leave no room for a rewrite, and a high one may break a limit.
        barest, share = own["unchanged"].idxmax(), own["unchanged"].max()
        highest, reached = own.index[-1], own["degree_reached"].iloc[-1]
        if own["unchanged"].min() == 1:
            untested.append(repr(dimension))
            continue
        if share >= _MANY_UNCHANGED:
            unchanged.append(f"'{barest}' ({share:.0%})")
        if reached < _FAR_SHORT * float(highest.partition("@")[2]):
            short.append(f"'{highest}' ({reached:.2f})")
    if untested:
        yield (
            f"No example has a variant under {', '.join(untested)}. The degrees there only repeat "
            "the clean accuracy, and there is no final score."
        )
    if unchanged:
        yield (
            "Many examples could not be altered, which makes the model look more robust than it "
            f"may be; most at {', '.join(unchanged)}."
        )
    if rejected := int(cells["rejected"].sum()):
        kept = int(cells.loc[cells["unchanged"] == 0, "variants"].sum())
        yield Routine(f"The validity limits dropped {rejected:,} of {rejected + kept:,} variants.")
    if short:
        yield (
            "Much less of the text was altered than the degree after the @ asks for: "
            f"{', '.join(short)}."
        )


def _fact(
    name: str,
    label: str,
    meaning: str,
    low: float | None = 0,
    high: float | None = 1,
    decimals: int | None = None,
) -> Metric:
    """It describes the variants, and is neither good nor bad for the model."""
    return Metric(
        name, label, low, high, "lower", compared="never", decimals=decimals, meaning=meaning
    )


MEASURES = (
    Metric(
        "similarity",
        "Similarity to the original",
        -1,
        1,
        "higher",
        compared="never",
        meaning="How close a variant's meaning stays to the original's; 1 is the same.",
    ),
    _fact("perplexity", "Perplexity", "How odd the variant reads to a language model.", high=None),
    _fact(
        "perplexity_ratio",
        "Perplexity over the original's",
        "How many times odder than the original the variant reads.",
        high=None,
        decimals=2,
    ),
    _fact("edit_distance", "Edit distance", "How many characters were changed.", high=None),
    _fact(
        "grammar_errors",
        "Grammar errors added",
        "Those in the variant, minus those in the original.",
        None,
        None,
    ),
)
OF_A_DEGREE = (
    _fact(
        "flipped",
        "Share of examples fooled",
        "Of the examples that were right and could be altered, those with a wrong variant.",
    ),
    _fact(
        "degree_reached",
        "Degree reached",
        "How much of the text was really altered, which can be less than was asked for.",
        high=None,
        decimals=3,
    ),
    _fact(
        "unchanged",
        "Share of examples left unchanged",
        "No variant of these could be made, so they count as they do unaltered.",
    ),
    _fact(
        "rewritable",
        "Share of examples with any rewrite",
        "These have a sentence that could be put in another way.",
    ),
    _fact(
        "variants",
        "Variants per example",
        "How many different altered copies of an example were tested.",
        high=None,
    ),
    _fact(
        "rejected",
        "Variants per example that a constraint dropped",
        "These broke one of the limits that keep a variant readable.",
        high=None,
    ),
    _fact(
        "queries",
        "Queries per example",
        "How often the model was asked about an example.",
        high=None,
    ),
    *MEASURES,
)


class RobustnessAnalysis(Analysis):
    metrics = (AVERAGE, WORST, *_REFERENCE, *OF_A_DEGREE, REFUSED)
    headline = (AVERAGE.name, WORST.name)
    # A second final score beside the first would only confuse.
    unlisted = tuple(metric.name for metric in _REFERENCE)
    bases: Sequence[Basis] = (
        # More attempts find more wrong variants.
        Basis("aug_num", "--aug-num", ("worst",)),
        # The final scores are made of the degrees, whose unit is the setting's.
        Basis("degree", "--degree", ("average", "worst")),
        Basis("setting", "--setting", ("average", "worst")),
        Basis(READING, "the evalray that read their labels", tuple(one.name for one in metrics)),
    )
    shown_column = None
    layouts: ClassVar = {"robtest": reference_tables, "training": training_data}

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self.dimensions = list(self.manifest.input["dimensions"])
        self.degrees: list[float] = list(filter(None, self.manifest.settings["degree"]))
        if "synonym" in self.dimensions:
            names = tuple(metric.name for metric in self.metrics)
            advice = "Give both the same variants with --replay."
            self.bases = (
                *self.bases,
                Basis("synonym_lm", "how they chose synonyms", names, advice),
            )

    @classmethod
    def summary_groups(cls, saved: Sequence[str]) -> list[str]:
        """Each dimension's final scores come before its degrees."""
        return list(dict.fromkeys(name for one in saved for name in (one.partition("@")[0], one)))

    def groups_of(self, dimension: str) -> list[str]:
        return [group_of(dimension, degree) for degree in self.degrees]

    @cached_property
    def counted(self) -> ExampleCounts:
        return ExampleCounts.of(self.folder, self.manifest.input["measures"])

    def measure(self) -> pd.DataFrame:
        cells = self.counted.cells.copy()
        # Every example has every group, in the manifest's order.
        averages = cells["average"].to_numpy().reshape(-1, len(self.manifest.groups))
        worst, finals = _survivals(averages), []
        for dimension in self.dimensions:
            own = [self.manifest.groups.index(group) for group in self.groups_of(dimension)]
            worst[:, own] = _survivals(averages[:, [0, *own]])[:, 1:]
            finals.append(self._finals(cells, dimension, averages[:, own], worst[:, own]))
        cells["worst"] = worst.ravel()
        cells["was_right"] = np.repeat(averages[:, 0] == 1, averages.shape[1])
        could_flip = cells["was_right"] & (cells["unchanged"] == 0) & cells["average"].notna()
        cells["flipped"] = (cells["average"] < 1).astype(float).where(could_flip)
        frame = pd.concat([cells, *finals], ignore_index=True).assign(empty=False, invalid=False)
        frame["document_hash"] = frame["row_hash"]
        frame["failed"] = frame["failed_samples"] > 0
        frame["truncated"] = frame["truncated_samples"] > 0
        unused = ["rejected"] * (not cells["rejected"].any())
        unused += ["rewritable"] * bool(cells["rewritable"].isna().all())
        return frame.drop(columns=unused)

    def applies(self, metric: Metric, group: str) -> bool:
        if metric in _REFERENCE:
            return group in self.dimensions
        if metric == REFUSED:
            return group in self.manifest.groups
        if metric.name == "rewritable":
            return group in self._rewriting_groups
        return "@" in group or metric in (AVERAGE, WORST)

    def count_lost(self, group: str) -> int:
        return self._counts[group]["failed"]

    @cached_property
    def label_counts(self) -> Counter[str]:
        cells = self.counted.cells
        return Counter(cells.loc[cells["group"] == CLEAN, "label"])

    def most_unchanged(self, dimension: str) -> float | None:
        """The largest share of examples that any degree leaves unchanged."""
        shares = (self.figure(group, "unchanged").value for group in self.groups_of(dimension))
        return max((share for share in shares if share is not None), default=None)

    def weakest_first(self) -> list[str]:
        """The dimensions that have a final score."""
        scores = {name: self.figure(name, "average").value for name in self.dimensions}
        known = {name: score for name, score in scores.items() if score is not None}
        return sorted(known, key=known.__getitem__)

    def notes(self) -> Iterator[str]:
        return _write_notes(self.counted, self.label_counts, self.manifest)

    def summarise(self) -> dict[str, Any]:
        summary = super().summarise()
        # The counts are of samples, as in every suite.
        for entry in summary["groups"]:
            entry |= self._counts[entry["group"]]
        for name in _SAMPLE_COUNTS:
            summary[name] = sum(self._counts[group][name] for group in self.manifest.groups)
        name, count = self.label_counts.most_common(1)[0]
        return summary | {
            "examples": self.label_counts.total(),
            "majority": {"class": name, "rate": count / self.label_counts.total()},
            "predictions": [
                {"group": group, "class": predicted, "samples": samples}
                for (group, predicted), samples in sorted(
                    self.counted.predictions.items(),
                    key=lambda one: (self.manifest.groups.index(one[0][0]), one[0][1] or ""),
                )
            ],
            "glyph_sources": list(self._glyph_sources()),
        }

    @cached_property
    def _counts(self) -> dict[str, dict[str, int]]:
        sums = self.measurements.groupby("group")[list(_SAMPLE_COUNTS.values())].sum()
        return {
            str(group): {name: int(row[column]) for name, column in _SAMPLE_COUNTS.items()}
            for group, row in sums.iterrows()
        }

    @cached_property
    def _rewriting_groups(self) -> set[str]:
        cells = self.counted.cells
        return set(cells.loc[cells["rewritable"].notna(), "group"])

    def _finals(self, cells: pd.DataFrame, dimension: str, *curves: Any) -> pd.DataFrame:
        """A final score is linear, so it is the mean of the examples' own."""
        own = cells[cells["group"].isin(self.groups_of(dimension))]
        frame = own.groupby(["id", "row_hash"], sort=False)[list(_SAMPLE_COUNTS.values())].sum()
        # Without one variant the score would be the clean accuracy, and pass for robustness.
        is_tested = (own["unchanged"] == 0).any()
        for metric, curve in zip((AVERAGE, WORST), curves, strict=True):
            values = np.where(is_tested, curve, np.nan)
            frame[metric.name] = final_score(values)
            frame[f"{metric.name}_ref"] = reference_score(values)
        return frame.reset_index().assign(group=dimension)

    def _glyph_sources(self) -> Iterator[dict[str, Any]]:
        """A tokenizer may undo one source and choke on another. Other modes mix the sources."""
        settings, counts = self.manifest.settings, self.counted.sources
        if (settings["mode"], settings["setting"]) != ("rule", "malicious"):
            return
        for group in self.groups_of("glyph"):
            for source in sorted({name for own, name, _ in counts if own == group}):
                right = counts[group, source, True]
                n = right + counts[group, source, False]
                yield {"group": group, "source": source, "samples": n, "accuracy": right / n}
