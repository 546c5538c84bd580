"""The numbers of a memorization run. Its measurements have a row per document, not per window."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from functools import cached_property
from itertools import product
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from evalray.metrics.statistics import Estimate, mean_estimate, share_estimate
from evalray.runs import FORMAT, RunFolder
from evalray.runs.places import writing
from evalray.suites.analysis import COUNTS, Analysis, Basis, Metric, TextChange, worst_case
from evalray.suites.memorization.changes import text_changes
from evalray.suites.memorization.export import cleanslate_files, document_sheet
from evalray.suites.memorization.figures import (
    CHANCES,
    SHARES,
    document_figures,
    least_p_z,
    passages,
    share_of,
)
from evalray.suites.memorization.notes import ESTIMATE, is_hard_wrapped, write_notes
from evalray.suites.memorization.scans import Scan, read_scans
from evalray.suites.memorization.schema import GROUP

_METRICS = (
    Metric("memorized_fraction", "Share of windows that are memorized", 0, 1, "lower"),
    Metric("coverage", "Share of the text in a memorized window", 0, 1, "lower"),
    Metric("suffix_coverage", "Share of the text in a memorized suffix", 0, 1, "lower"),
    Metric("whole_word_fraction", "Share of windows, cut last word unscored", 0, 1, "lower"),
    Metric("whole_word_coverage", "Share of the text, cut last word unscored", 0, 1, "lower"),
)
_MAX_P_Z = Metric(
    "max_p_z", "Mean of the documents' highest p_z", 0, 1, "lower", True, compared="never"
)
# What defines a memorized window, or decides which windows are looked at.
_BASES = ("tau", "prefix_len", "suffix_len", "unit", "coarse_stride", "coarse_margin")
_RANKED_BY = ["coverage", "whole_word_coverage", "best_log_prob"]
_TRIES = (1, 10, 100, 1000, 10_000)
_MOST_LISTED = 1000


class MemorizationAnalysis(Analysis):
    metrics = (*_METRICS, _MAX_P_Z)
    headline = tuple(SHARES)
    ranked_by = (_METRICS[0], _METRICS[1])
    bases = (
        *(Basis(key, "--" + key.replace("_", "-"), (*SHARES, "max_p_z")) for key in _BASES),
        Basis("stride", "--stride", ("coverage", "suffix_coverage", "whole_word_coverage")),
    )
    shown_column = None
    layouts: ClassVar = {"cleanslate": cleanslate_files, "documents": document_sheet}

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self.settings = self.manifest.settings
        self.is_estimate = self.settings["coarse_stride"] is not None
        self.is_exhaustive = not self.is_estimate and not self.settings["early_stop"]
        self.caveat = ESTIMATE if self.is_estimate else None
        # Filled with `documents`: each document's figures, and totals over the windows.
        self._figures: list[dict[str, Any]] = []
        self._totals: Counter[Any] = Counter()

    @cached_property
    def documents(self) -> pd.DataFrame:
        """Each one's metrics over the windows that have a verdict, and each share's two terms."""
        self._figures, self._totals = [], Counter()
        frame = pd.DataFrame(map(self._measure, read_scans(self.folder)))
        return frame.astype(dict.fromkeys((metric.name for metric in self.metrics), float))

    def measure(self) -> pd.DataFrame:
        frame = self.documents.copy()
        # Paired with another run, a document's failed windows could pass for forgotten ones.
        frame.loc[frame["failed"], [metric.name for metric in self.metrics]] = np.nan
        # Most maxima are unknown or too low where windows were stopped or skipped.
        return frame if self.is_exhaustive else frame.drop(columns="max_p_z")

    def weights(self, metric: Metric, samples: pd.DataFrame) -> pd.Series | None:
        return samples.get(f"{metric.name}_whole")

    def count_lost(self, group: str) -> int:
        return self.totals["failed"] + self.totals["invalid"]

    @property
    def totals(self) -> Counter[Any]:
        _ = self.documents
        return self._totals

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """The documents, most memorized first. One without any verdict leads."""
        return self.documents.sort_values(_RANKED_BY, ascending=False, na_position="first")

    def ranked_figures(self) -> list[dict[str, Any]]:
        return [self._figures[index] for index in self.ranking.index]

    def scans_of(self, documents: pd.DataFrame) -> Iterator[Scan]:
        """Of some rows of `documents`, in the data's order."""
        ends = zip(documents["first_shard"], documents["last_shard"], strict=True)
        wanted, ids = (
            {n for first, last in ends for n in range(first, last + 1)},
            {*documents["id"]},
        )
        scans = read_scans(self.folder, wanted.intersection(self.folder.saved_shards()))
        return (scan for scan in scans if scan.about["document"] in ids)

    def memorizing(self, ids: Collection[str] | None = None) -> pd.DataFrame:
        frame = self.documents
        frame = frame if ids is None else frame[frame["id"].isin(ids)]
        return frame[frame["whole_word_fraction"] > 0]

    def text_changes(self, later: Analysis, ids: Collection[str]) -> list[TextChange]:
        assert isinstance(later, MemorizationAnalysis)
        if self.settings["stride"] != later.settings["stride"]:
            # The sparser scan covers less, which would pass for forgetting.
            return []
        touched = {*self.memorizing(ids)["id"], *later.memorizing(ids)["id"]}
        frames = [(one, one.documents) for one in (self, later)]
        a, b = (one.scans_of(frame[frame["id"].isin(touched)]) for one, frame in frames)
        return text_changes(a, b, self.is_estimate)

    def save_findings(self) -> None:
        marks = {"estimate": True} if self.is_estimate else {}
        with writing(self.folder.passages_path) as draft, draft.open("w", encoding="utf-8") as file:
            for scan in self.scans_of(self.memorizing()):
                file.writelines(json.dumps(passage | marks) + "\n" for passage in passages(scan))

    def notes(self) -> Iterator[str]:
        texts = self.documents.dropna(subset="coverage")["document_hash"]
        return write_notes(self.totals, texts.nunique(), self.manifest)

    @property
    def measured(self) -> list[Metric]:
        own = super().measured
        return [replace(m, label=f"{m.label} (estimate)") for m in own] if self.is_estimate else own

    def summarise(self) -> dict[str, Any]:
        totals = self.totals
        counts = {name: totals[name] for name in ("rows", *COUNTS)}
        marks = {"estimate": True} if self.is_estimate else {}
        return {
            "format": FORMAT,
            "suite": self.manifest.suite,
            "finished": totals["planned"] == self.manifest.samples,
            "estimate": self.is_estimate,
            **counts,
            **{name: totals[name] for name in ("memorized_windows", "whole_word_windows")},
            "input": self.manifest.input,
            "groups": [{"group": GROUP, **counts}],
            "metrics": [
                {"group": GROUP, "name": name, **asdict(estimate), **marks}
                for name, estimate in self._estimates(self.documents)
            ],
            "definitions": [asdict(metric) for metric in self.measured],
            "extraction": list(self._extraction_rates()),
            "documents": self.ranked_figures()[:_MOST_LISTED],
            "notes": self.all_notes(),
        }

    def _estimates(self, samples: pd.DataFrame) -> Iterator[tuple[str, Estimate]]:
        documents, _ = pd.factorize(samples["document_hash"], sort=True)
        for name in SHARES:
            yield name, share_estimate(samples[f"{name}_part"], samples[f"{name}_whole"], documents)
        if self.is_exhaustive:
            yield "max_p_z", mean_estimate(samples["max_p_z"], documents, (0, 1))
            yield from worst_case("max_p_z", samples)

    def _extraction_rates(self) -> Iterator[dict[str, Any]]:
        """The share of windows that come out within n tries with a chance of p, where known."""
        windows = int(self.documents["memorized_fraction_whole"].sum())
        for tries, chance in product(_TRIES, CHANCES.values()):
            is_known = self.is_exhaustive or least_p_z(tries, chance) >= self.settings["tau"]
            rate = self.totals[tries, chance] / windows if windows and is_known else None
            yield {"n": tries, "p": chance, "rate": rate}

    def _measure(self, scan: Scan) -> dict[str, Any]:
        figures = document_figures(scan)
        self._figures.append(figures)
        self._totals.update(
            rows=len(scan["window"]),
            planned=int((~scan["followed_up"]).sum()),
            failed=figures["failed_windows"],
            invalid=figures["unscored_windows"],
            hard_wrapped=is_hard_wrapped(scan.text),
            stopped=int((~np.isnan(scan["log_prob_bound"])).sum()),
            **{name: figures[name] for name in figures if name.endswith("_windows")},
        )
        for pair in product(_TRIES, CHANCES.values()):
            self._totals[pair] += int((scan["log_prob"] >= math.log(least_p_z(*pair))).sum())
        row = {
            "id": figures["document"],
            "group": GROUP,
            "document_hash": scan.about["document_hash"],
            "row_hash": scan.about["document_hash"],
            "failed": bool(figures["failed_windows"]),
            "empty": False,
            "truncated": False,
            "invalid": not figures["scored_windows"] and not figures["failed_windows"],
            "max_p_z": figures["max_p_z"],
            "best_log_prob": np.fmax.reduce(scan["log_prob_whole_words"], initial=-math.inf),
            "first_shard": scan.shards[0],
            "last_shard": scan.shards[-1],
        }
        for name in SHARES:
            part, whole = share_of(scan, name)
            row |= {name: figures[name], f"{name}_part": part, f"{name}_whole": whole}
        return row
