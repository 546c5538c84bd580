"""The numbers of a robustness run. Its measurements have a row per example, not per variant."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from evalray.runs import RunFolder
from evalray.suites.analysis import REFUSED, Analysis, Basis, Metric
from evalray.suites.grading import READING
from evalray.suites.robustness.export import reference_tables, training_data
from evalray.suites.robustness.notes import write_notes
from evalray.suites.robustness.schema import CLEAN, group_of
from evalray.suites.robustness.scores import final_score, reference_score, survivals
from evalray.suites.robustness.tally import ExampleCounts


def _fact(
    name: str,
    label: str,
    low: float | None = 0,
    high: float | None = 1,
    decimals: int | None = None,
) -> Metric:
    """It describes the variants, and is neither good nor bad for the model."""
    return Metric(name, label, low, high, "lower", compared="never", decimals=decimals)


AVERAGE = Metric("average", "Average performance", 0, 1, "higher")
WORST = Metric("worst", "Worst performance", 0, 1, "higher")
_REFERENCE = tuple(
    Metric(
        f"{one.name}_ref", f"{one.label}, RobTest's final score", 0, 1, "higher", compared="never"
    )
    for one in (AVERAGE, WORST)
)
MEASURES = (
    Metric("similarity", "Similarity to the original", -1, 1, "higher", compared="never"),
    _fact("perplexity", "Perplexity", high=None),
    _fact("perplexity_ratio", "Perplexity over the original's", high=None, decimals=2),
    _fact("edit_distance", "Edit distance", high=None),
    _fact("grammar_errors", "Grammar errors added", None, None),
)
OF_A_DEGREE = (
    _fact("flipped", "Share of changed, right examples with a wrong variant"),
    _fact("degree_reached", "Degree reached", high=None, decimals=3),
    _fact("unchanged", "Share of examples left unchanged"),
    _fact("rewritable", "Share of examples with any rewrite"),
    _fact("variants", "Variants per example", high=None),
    _fact("rejected", "Variants per example that a constraint dropped", high=None),
    _fact("queries", "Queries per example", high=None),
    *MEASURES,
)
_SAMPLE_COUNTS = {"rows": "samples", "failed": "failed_samples", "truncated": "truncated_samples"}


class RobustnessAnalysis(Analysis):
    metrics = (AVERAGE, WORST, *_REFERENCE, *OF_A_DEGREE, REFUSED)
    headline = (AVERAGE.name, WORST.name)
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
    def tally(self) -> ExampleCounts:
        return ExampleCounts.of(self.folder, self.manifest.input["measures"])

    def measure(self) -> pd.DataFrame:
        cells = self.tally.cells.copy()
        # Every example has every group, in the manifest's order.
        averages = cells["average"].to_numpy().reshape(-1, len(self.manifest.groups))
        worst, finals = survivals(averages), []
        for dimension in self.dimensions:
            own = [self.manifest.groups.index(group) for group in self.groups_of(dimension)]
            worst[:, own] = survivals(averages[:, [0, *own]])[:, 1:]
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
        cells = self.tally.cells
        return Counter(cells.loc[cells["group"] == CLEAN, "label"])

    def most_unchanged(self, dimension: str) -> float | None:
        """The largest share of examples that any degree leaves unchanged."""
        shares = (self.figure(group, "unchanged").value for group in self.groups_of(dimension))
        return max((share for share in shares if share is not None), default=None)

    def weakest_first(self) -> list[str]:
        """The dimensions that have a final score."""
        scores = {name: self.figure(name, "average").value for name in self.dimensions}
        return sorted(
            (name for name in scores if scores[name] is not None),
            key=lambda name: scores[name] or 0,
        )

    def notes(self) -> Iterator[str]:
        return write_notes(self.tally, self.label_counts, self.manifest)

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
                    self.tally.predictions.items(),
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
        cells = self.tally.cells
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
        settings, counts = self.manifest.settings, self.tally.sources
        if (settings["mode"], settings["setting"]) != ("rule", "malicious"):
            return
        for group in self.groups_of("glyph"):
            for source in sorted({name for own, name, _ in counts if own == group}):
                right, wrong = counts[group, source, True], counts[group, source, False]
                total = right + wrong
                yield {
                    "group": group,
                    "source": source,
                    "samples": total,
                    "accuracy": right / total,
                }
