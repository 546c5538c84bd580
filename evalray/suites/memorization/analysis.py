"""The numbers and notes of a memorization run, and which text changes between two runs.

Its measurements have a row for each document, not for each window.
"""

import heapq
import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from evalray.data.filesystem import writing
from evalray.metrics.statistics import Estimate, mean_estimate, share_estimate
from evalray.runs import FORMAT, Manifest, RunFolder
from evalray.settings import flag_of
from evalray.suites.analysis import (
    COUNTS,
    Analysis,
    Basis,
    Metric,
    NewCopy,
    Routine,
    TextChange,
    TextSpan,
    stored_notes,
    worst_case,
)
from evalray.suites.memorization.export import cleanslate_files, document_sheet
from evalray.suites.memorization.scans import (
    CHANCES,
    SHARES,
    Scan,
    Spans,
    document_figures,
    least_p_z,
    passages,
    read_scans,
    share_of,
)
from evalray.suites.memorization.schema import FEW_TOKENS, GROUP, PASSAGES_FILE
from evalray.text.letters import words_in

_ESTIMATE = (
    "These numbers are estimates, and can only be too low: --coarse-stride counts the windows that "
    "it skipped as not memorized."
)
_IDS_SHOWN = 3
_WRAPPED_WIDTHS = range(55, 101)
_CHARS_INSPECTED = 100_000

_VERDICT = "is_memorized_whole_words"
_SHOWN = 3
_EXCERPT = 160
_HEADINGS = {
    "removed": "Memorized in A and no longer in B",
    "kept": "Memorized in both",
    "added": "Memorized only in B",
    "unknown": "Memorized in one, and without a verdict in the other",
}

_METRICS = (
    Metric(
        "memorized_fraction",
        "Share of windows that are memorized",
        0,
        1,
        "lower",
        meaning="A window is a short stretch of text. It is memorized if the model, given its "
        "start, is likely enough to write the rest.",
    ),
    Metric(
        "coverage",
        "Share of the text in a memorized window",
        0,
        1,
        "lower",
        meaning="This counts both the start that the model was given and the rest that it can "
        "write.",
    ),
    Metric(
        "suffix_coverage",
        "Share of the text that the model can write",
        0,
        1,
        "lower",
        meaning="This counts only the part of each memorized window that the model was not given.",
    ),
    Metric(
        "whole_word_fraction",
        "Share of windows memorized, whole words only",
        0,
        1,
        "lower",
        meaning="A more lenient count, which ignores a last word that the window cuts in two.",
    ),
    Metric(
        "whole_word_coverage",
        "Share of the text memorized, whole words only",
        0,
        1,
        "lower",
        meaning="The share of the text in a window that is memorized by that more lenient count.",
    ),
)
_MAX_P_Z = Metric(
    "max_p_z",
    "Chance of a document's likeliest window",
    0,
    1,
    "lower",
    True,
    compared="never",
    meaning="The chance that one try writes out the window that the model knows best.",
)
# What defines a memorized window, or decides which windows are looked at.
_BASES = ("tau", "prefix_len", "suffix_len", "unit", "coarse_stride", "coarse_margin")
_RANKED_BY = ["coverage", "whole_word_coverage", "best_log_prob"]
_TRIES = (1, 10, 100, 1000, 10_000)
_MOST_LISTED = 1000


def is_hard_wrapped(text: str) -> bool:
    """Whether much of the text is in full lines that break off inside a sentence."""
    start = text[:_CHARS_INSPECTED]
    lines = [line.rstrip() for line in start.splitlines()[:-1]]
    broken = [one for one in lines if len(one) in _WRAPPED_WIDTHS and one[-1] not in ".!?\"'”’"]
    return len(broken) > 1 and sum(map(len, broken)) > len(start) / 3


def _write_notes(totals: Counter[Any], texts: int, manifest: Manifest) -> Iterator[str]:
    """`texts` is the number of different documents that have a verdict."""
    read = manifest.input
    if manifest.settings["coarse_stride"]:
        yield f"{_ESTIMATE} It scored {totals['rows']:,} of {read['windows']:,} windows."
    yield from _setting_notes(manifest.settings)
    if wrapped := totals["hard_wrapped"]:
        yield (
            f"Lines break inside sentences in {wrapped:,} of {read['documents']:,} documents. "
            "That hides memorization unless the model saw the same breaks: scan with "
            "--collapse-whitespace too."
        )
    if texts == 1:
        yield (
            "One document gives no interval: its windows overlap, so they are not separate "
            "evidence. The numbers describe this text, and say nothing of others."
        )
    if skipped := read["too_short"] + read["no_text"]:
        ids = ", ".join(map(repr, read["skipped"][:_IDS_SHOWN]))
        yield (
            f"Not scanned, and in no number: {skipped:,} of {read['documents']:,} documents, "
            f"{read['too_short']:,} shorter than a window and {read['no_text']:,} without text "
            f"({ids}{', ...' if skipped > _IDS_SHOWN else ''})."
        )
    if totals["failed"] or totals["invalid"]:
        yield Routine(
            f"Windows without a verdict: {totals['failed']:,} failed, and {totals['invalid']:,} "
            "had no token to score (invalid). They, and the text that they might have covered, "
            "are left out of every share."
        )
    if totals["few_token_windows"]:
        yield (
            f"In {totals['few_token_windows']:,} of the {totals['whole_word_windows']:,} windows "
            f"that are memorized by whole words, that verdict rests on {FEW_TOKENS} tokens or "
            "fewer, as in a rule of dashes. See the column few_tokens."
        )
    if totals["stopped"]:
        yield Routine(
            f"--early-stop dropped {totals['stopped']:,} windows once they were too unlikely to be "
            "memorized. Verdicts and shares are exact, but those windows' chances are unknown."
        )


def _setting_notes(settings: Mapping[str, Any]) -> Iterator[str]:
    sampling = [f"--temperature {settings['temperature']:g}"] * (settings["temperature"] != 1)
    sampling += [f"--top-k {settings['top_k']}"] * bool(settings["top_k"])
    if sampling:
        yield f"The chances are for sampling with {' '.join(sampling)}, not the model's own."
    suffix, stride = settings["suffix_len"], settings["stride"]
    if settings["unit"] == "char" and stride > suffix:
        yield (
            f"--stride {stride} is longer than the suffix, so only {suffix:,} of every {stride:,} "
            "characters are scored. The coverages are too low, even of a text known by heart."
        )


@dataclass
class _ChangedText:
    chars: int = 0
    passages: int = 0
    longest: list[TextSpan] = field(default_factory=list)

    def add(self, spans: Spans, scan: Scan) -> None:
        self.chars += spans.chars
        self.passages += len(spans)
        name, text = scan.about["document"], scan.text
        own = (TextSpan(name, a, b, text[a : min(b, a + _EXCERPT)]) for a, b in spans)
        self.longest = heapq.nlargest(_SHOWN, [*self.longest, *own], lambda e: e.end - e.start)


def _text_changes(
    before: Iterable[Scan], after: Iterable[Scan], estimate: bool
) -> list[TextChange]:
    """By the more lenient verdict, so that text counts as removed only if neither finds it."""
    earlier = {scan.about["document"]: (scan.spans(_VERDICT), scan.lost) for scan in before}
    changed = {kind: _ChangedText() for kind in _HEADINGS}
    for scan in after:
        (a, lost_in_a), b = earlier[scan.about["document"]], scan.spans(_VERDICT)
        changed["removed"].add(a - b - scan.lost, scan)
        changed["kept"].add(a & b, scan)
        changed["added"].add(b - a - lost_in_a, scan)
        changed["unknown"].add(((a - b) & scan.lost) | ((b - a) & lost_in_a), scan)
    mark = " (estimate)" if estimate else ""
    return [
        TextChange(kind, _HEADINGS[kind] + mark, text.chars, text.passages, text.longest)
        for kind, text in changed.items()
        if text.chars or kind != "unknown"
    ]


def _words_by_passage(text: str, suffixes: Spans, passages: Spans) -> list[int]:
    counts = [0] * len(passages)
    for start, end in suffixes & passages:
        counts[int(passages.ends.searchsorted(end))] += words_in(text[start:end])
    return counts


class MemorizationAnalysis(Analysis):
    metrics = (*_METRICS, _MAX_P_Z)
    headline = tuple(SHARES)
    ranked_by = (_METRICS[0], _METRICS[1])
    bases = (
        *(Basis(key, flag_of(key), (*SHARES, "max_p_z")) for key in _BASES),
        Basis("stride", "--stride", ("coverage", "suffix_coverage", "whole_word_coverage")),
    )
    shown_column = None
    layouts: ClassVar = {"cleanslate": cleanslate_files, "documents": document_sheet}

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self.settings = self.manifest.settings
        self.is_estimate = self.settings["coarse_stride"] is not None
        self.is_exhaustive = not self.is_estimate and not self.settings["early_stop"]
        self.caveat = _ESTIMATE if self.is_estimate else None
        self._marks = {"estimate": True} if self.is_estimate else {}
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

    def scans_of(self, ids: Collection[str]) -> Iterator[Scan]:
        """Read these documents, in the data's order, from only the shards that hold them."""
        documents = self.documents[self.documents["id"].isin(ids)]
        ends = zip(documents["first_shard"], documents["last_shard"], strict=True)
        wanted = {shard for first, last in ends for shard in range(first, last + 1)}
        scans = read_scans(self.folder, wanted.intersection(self.folder.saved_shards()))
        return (scan for scan in scans if scan.about["document"] in ids)

    def memorizing(self, ids: Collection[str] | None = None) -> set[str]:
        """The documents, of all or of these, that have a memorized window."""
        found = set(self.documents.loc[self.documents["whole_word_fraction"] > 0, "id"])
        return found if ids is None else found.intersection(ids)

    def text_changes(self, later: Analysis, ids: Collection[str]) -> list[TextChange]:
        assert isinstance(later, MemorizationAnalysis)
        if self.settings["stride"] != later.settings["stride"]:
            # The sparser scan covers less, which would pass for forgetting.
            return []
        touched = self.memorizing(ids) | later.memorizing(ids)
        return _text_changes(self.scans_of(touched), later.scans_of(touched), self.is_estimate)

    def copied_words(
        self, later: Analysis, groups: tuple[str, str], ids: Collection[str]
    ) -> Iterator[NewCopy]:
        """For each later passage, and for its whole document.

        Only suffixes count, since the model is given the prefixes.
        """
        assert isinstance(later, MemorizationAnalysis)
        touched = later.memorizing(ids)
        earlier = {
            s.about["document"]: s.spans(_VERDICT, "suffix_char") for s in self.scans_of(touched)
        }
        for scan in later.scans_of(touched):
            name, found = scan.about["document"], scan.spans(_VERDICT)
            a, b = (
                _words_by_passage(scan.text, suffixes, found)
                for suffixes in (earlier[name], scan.spans(_VERDICT, "suffix_char"))
            )
            a.append(sum(words_in(scan.text[start:end]) for start, end in earlier[name]))
            b.append(sum(b))
            yield from (NewCopy(name, "memorized", x, y) for x, y in zip(a, b, strict=True))

    def save_findings(self) -> None:
        path = self.folder.path / PASSAGES_FILE
        with writing(path) as draft, draft.open("w", encoding="utf-8") as file:
            for scan in self.scans_of(self.memorizing()):
                file.writelines(json.dumps(one | self._marks) + "\n" for one in passages(scan))

    def notes(self) -> Iterator[str]:
        texts = self.documents.dropna(subset="coverage")["document_hash"]
        return _write_notes(self.totals, texts.nunique(), self.manifest)

    @property
    def measured(self) -> list[Metric]:
        own = super().measured
        return [replace(m, label=f"{m.label} (estimate)") for m in own] if self.is_estimate else own

    def summarise(self) -> dict[str, Any]:
        totals = self.totals
        counts = {name: totals[name] for name in ("rows", *COUNTS)}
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
                {"group": GROUP, "name": name, **asdict(estimate), **self._marks}
                for name, estimate in self._estimates(self.documents)
            ],
            "definitions": [asdict(metric) for metric in self.measured],
            "extraction": list(self._extraction_rates()),
            "documents": [self._figures[at] for at in self.ranking.index[:_MOST_LISTED]],
            **stored_notes(self.all_notes()),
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
