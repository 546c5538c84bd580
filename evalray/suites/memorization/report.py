"""How a memorization run reads: its finding, and each document's strip and passages."""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import numpy as np

from evalray.suites.formatting import format_percent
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
    Name,
    Words,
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
        text += f" Ignoring a last word that a window cuts in two, {lenient:,} are."
    unit = "tokens" if settings["unit"] == "token" else "characters"
    text += f" A window is a stretch of {settings['prefix_len'] + settings['suffix_len']:,} {unit}."
    evidence = (
        f"A window is memorized if, given its first {settings['prefix_len']:,} {unit}, the "
        f"model writes the next {settings['suffix_len']:,} with a chance (p_z) of at least "
        f"{_chance(settings['tau'])} (--tau). One starts every {settings['stride']:,} characters. "
        "Text that repeats itself or is formulaic can count as memorized without ever having "
        "been trained on, and a window that does not may still come out with another prompt."
    )
    text = f"Estimate: {text}" if analysis.is_estimate else text
    return Finding([*if_unfinished(analysis), text], evidence=[[evidence]])


def _chance(probability: float) -> str:
    """As odds, which a lay reader can weigh."""
    if probability > _LIKELY:
        return format_percent(probability)
    if probability < 1e-12:
        return "under 1 in a trillion"
    return f"1 in {float(f'{1 / probability:.3g}'):,.0f}"


class MemorizationPresentation(DocumentPresentation):
    title = "Memorization"
    question = "Does the model know your documents by heart?"
    analysis: MemorizationAnalysis
    highlight = "memorized: the model can write this"
    underline = "memorized, ignoring a last word that is cut in two"

    def finding(self) -> Finding:
        return find_memorized(self.analysis)

    def next_step(self) -> Words:
        if self.analysis.totals["whole_word_windows"]:
            return [
                "Read the memorized passages. To see whether a user could get them out, run ",
                *(Name("evalray probe"), " on those documents."),
            ]
        return [
            "Other prompts may still get text out. To try some, run ",
            Name("evalray probe"),
            ".",
        ]

    def charts(self) -> Sequence[Chart]:
        return ()

    def legend(self) -> dict[Heat, str]:
        settings = self.analysis.settings
        shades: dict[Heat, str] = {"cold": "not memorized"}
        if not settings["early_stop"]:
            shades = {"cold": "far from memorized", "cool": "nearer", "warm": "nearly memorized"}
        return {
            **shades,
            "hot": "memorized, ignoring a cut last word",
            "hotter": f"memorized: a chance of {_chance(settings['tau'])} or more",
            **({"hottest": f"{_chance(_LIKELY)} or more"} if settings["tau"] < _LIKELY else {}),
            "lost": "no verdict",
            "blank": "skipped" if self.analysis.is_estimate else "not tested",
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
        f"{own['memorized_windows']:,} of {share_of(scan, 'memorized_fraction')[1]:,} windows "
        "memorized",
        f"{own['whole_word_windows']:,} ignoring a cut last word",
        f"the model can write {format_percent(own['suffix_coverage'])} of the text",
    ]
    if own["max_p_z"] is not None:
        others.append(f"chance of the likeliest window: {_chance(own['max_p_z'])}")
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
