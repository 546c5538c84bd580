"""How a memorization run reads: its finding, and each document's strip and passages."""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import numpy as np

from evalray.suites.analysis import format_percent
from evalray.suites.memorization.analysis import MemorizationAnalysis
from evalray.suites.memorization.scans import Scan, Spans, document_figures, share_of
from evalray.suites.presentation import (
    Chart,
    DocumentKey,
    DocumentPresentation,
    DocumentSpan,
    DocumentView,
    Finding,
    Heat,
    Marks,
    if_unfinished,
)

_BINS = 500
_MOST_PASSAGES = 20
_LONGEST_PASSAGE = 2000
_CONTEXT = 60
# Nats under ln(tau) from which a window gets each of the two warmer shades.
_SHADES: dict[Heat, float] = {"cool": 30, "warm": 10}
_LIKELY = 0.1


def find_memorized(analysis: MemorizationAnalysis) -> Finding:
    totals, frame, settings = analysis.totals, analysis.documents, analysis.settings
    windows, documents = int(frame["memorized_fraction_whole"].sum()), frame["coverage"].count()
    found, lenient = totals["memorized_windows"], totals["whole_word_windows"]
    if not windows:
        return Finding(["No window could be scored, so nothing is known of memorization."])
    where = "the document" if documents == 1 else f"{documents:,} documents"
    if found:
        share = frame["coverage_part"].sum() / frame["coverage_whole"].sum()
        if documents > 1:
            where = f"{(frame['coverage'] > 0).sum():,} of {where}"
        text = (
            f"{found:,} of {windows:,} windows {'is' if found == 1 else 'are'} memorized, in "
            f"{where}, covering {format_percent(share)} of the text."
        )
    else:
        text = f"None of the {windows:,} windows in {where} was found memorized."
    if lenient > found:
        text += f" With each cut-off last word left unscored, {lenient:,} pass."
    unit = "tokens" if settings["unit"] == "token" else "characters"
    evidence = (
        f"A window is memorized if, given its first {settings['prefix_len']:,} {unit}, the "
        f"model writes the next {settings['suffix_len']:,} with a probability p_z of at least "
        f"{settings['tau']:g}. One starts every {settings['stride']:,} characters. Text that "
        "repeats itself or is formulaic can pass without ever having been trained on, and a "
        "window that does not pass may still be extracted with another prompt."
    )
    text = f"Estimate: {text}" if analysis.is_estimate else text
    return Finding([*if_unfinished(analysis), text], evidence=[[evidence]])


class MemorizationPresentation(DocumentPresentation):
    title = "Memorization"
    group_label = "Group"
    analysis: MemorizationAnalysis
    highlight = "memorized suffix"
    underline = "memorized if a cut last word is left unscored"

    def finding(self) -> Finding:
        return find_memorized(self.analysis)

    def charts(self) -> Sequence[Chart]:
        return ()

    def legend(self) -> dict[Heat, str]:
        settings = self.analysis.settings
        shades: dict[Heat, str] = {"cold": "under tau"}
        if not settings["early_stop"]:
            shades = {"cold": "far under tau"}
            shades |= {heat: f"within {nats:g} nats" for heat, nats in _SHADES.items()}
        return {
            **shades,
            "hot": "memorized if a cut word is unscored",
            "hotter": f"memorized, p_z ≥ {settings['tau']:g}",
            **({"hottest": f"p_z ≥ {_LIKELY:g}"} if settings["tau"] < _LIKELY else {}),
            "lost": "no verdict",
            "blank": "skipped" if self.analysis.is_estimate else "in no suffix",
        }

    def ranked_documents(self) -> list[DocumentKey]:
        ranking = self.analysis.ranking
        return list(zip(ranking["id"], ranking["row_hash"], strict=True))

    def documents(self, keys: Collection[DocumentKey]) -> Iterator[DocumentView]:
        wanted = {name for name, row_hash in self.ranked_documents() if (name, row_hash) in keys}
        for scan in self.analysis.scans_of(wanted):
            spans = scan.spans("is_memorized_whole_words")
            longest = heapq.nlargest(_MOST_PASSAGES, spans, key=lambda span: span[1] - span[0])
            yield DocumentView(
                (scan.about["document"], scan.about["document_hash"]),
                scan.about["content_title"],
                scan.about["document_chars"],
                *_figures(scan),
                _strip(scan),
                list(_passages(scan, longest)),
                len(spans),
            )


def _figures(scan: Scan) -> tuple[str, list[str]]:
    """The figure that ranks the document, and the others."""
    own = document_figures(scan)
    lost = own["failed_windows"] + own["unscored_windows"]
    if own["coverage"] is None:
        return "no verdict", [f"{lost:,} windows failed or had no token to score"]
    others = [
        f"{own['memorized_windows']:,} of {share_of(scan, 'memorized_fraction')[1]:,} windows",
        f"{own['whole_word_windows']:,} with the cut word unscored",
        f"suffixes cover {format_percent(own['suffix_coverage'])}",
    ]
    if own["max_p_z"] is not None:
        others.append(f"best p_z {own['max_p_z']:.2g}")
    if own["memorized_windows"] and (tries := own["tries_90"]):
        others.append(f"out in {tries:,.0f} {'try' if tries == 1 else 'tries'} with a 90% chance")
    others += [f"{lost:,} without a verdict"] if lost else []
    mark = "estimate: " if own["estimate"] else ""
    return mark + format_percent(own["coverage"]), others


def _strip(scan: Scan) -> list[tuple[Heat, float]]:
    """Each stretch gets the heat of the best suffix over it, as in Cooper et al.'s maps."""
    chars, log_tau = scan.about["document_chars"], math.log(scan.settings["tau"])
    bins, whole_words = min(_BINS, chars), scan["log_prob_whole_words"]

    def suffixes(windows: np.ndarray) -> Spans:
        return Spans.of(scan["suffix_char"][windows], scan["end_char"][windows])

    shades = {} if scan.settings["early_stop"] else _SHADES
    layers: dict[Heat, Spans] = {
        "cold": suffixes(scan["scored"]),
        **{heat: suffixes(whole_words >= log_tau - nats) for heat, nats in shades.items()},
        "lost": scan.lost_suffixes,
        "hot": suffixes(scan["is_memorized_whole_words"]),
        "hotter": suffixes(scan["is_memorized"]),
        "hottest": suffixes((scan["log_prob"] >= math.log(_LIKELY)) & scan["is_memorized"]),
    }
    if scan.settings["tau"] >= _LIKELY:
        del layers["hottest"]
    heats: list[Heat] = ["blank"] * bins
    for heat, spans in layers.items():
        for first, end in Spans.of(spans.starts * bins // chars, -(-spans.ends * bins // chars)):
            heats[first:end] = [heat] * (end - first)
    return [(heat, len(list(run)) / bins) for heat, run in groupby(heats)]


def _passages(scan: Scan, spans: Sequence[tuple[int, int]]) -> Iterator[DocumentSpan]:
    strict = scan.spans("is_memorized", "suffix_char")
    lenient = scan.spans("is_memorized_whole_words", "suffix_char") - strict
    for start, end in spans:
        low = max(0, start - _CONTEXT)
        high = min(end + _CONTEXT, start + _LONGEST_PASSAGE, len(scan.text))
        shown = Spans.of([start], [min(end, high)])
        sure, less = ([(a - low, b - low) for a, b in own & shown] for own in (strict, lenient))
        yield DocumentSpan(start, end, scan.text[low:high], Marks(sure, less), is_cut=high < end)
