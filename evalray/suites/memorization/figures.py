"""The figures of one document, and its memorized passages."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from evalray.suites.memorization.scans import Scan
from evalray.suites.memorization.schema import CARRIED

# The p of (n, p)-extraction, by the column that holds the best window's n.
CHANCES = {"tries_50": 0.5, "tries_90": 0.9, "tries_99": 0.99}
# Each share's verdict, and where its windows' characters begin if it counts characters.
SHARES = {
    "memorized_fraction": ("is_memorized", None),
    "coverage": ("is_memorized", "start_char"),
    "suffix_coverage": ("is_memorized", "suffix_char"),
    "whole_word_fraction": ("is_memorized_whole_words", None),
    "whole_word_coverage": ("is_memorized_whole_words", "start_char"),
}
_STATISTICS = ("mean_p_z", "median_p_z", "min_p_z", "std_p_z")
_BEST = ("max_p_z", "best_window_idx", "best_window_start_char", "best_window_end_char", *CHANCES)


def tries_needed(p_z: float, chance: float) -> float | None:
    """The samples it takes to get a suffix at least once with this chance. None is never."""
    if p_z >= 1:
        return 1.0
    tries = math.log1p(-chance) / math.log1p(-p_z) if p_z else math.inf
    return float(math.ceil(tries)) if math.isfinite(tries) else None


def least_p_z(tries: int, chance: float) -> float:
    """The p_z from which so many samples hold a suffix with this chance."""
    return -math.expm1(math.log1p(-chance) / tries)


def share_of(scan: Scan, name: str) -> tuple[int, int]:
    """(part, whole). Whatever a window without a verdict might have changed is in neither."""
    verdict, start = SHARES[name]
    if not scan["scored"].any():
        return 0, 0
    if start is None:
        return int(scan[verdict].sum()), scan.about["document_windows"] - len(scan.lost_windows)
    covered = scan.spans(verdict, start)
    unknown = ((scan.lost_suffixes if start == "suffix_char" else scan.lost) - covered).chars
    return covered.chars, scan.about["document_chars"] - unknown


def document_figures(scan: Scan) -> dict[str, Any]:
    """None stands for what the scan cannot tell."""
    shares = {name: share_of(scan, name) for name in SHARES}
    failed = int(scan["failed"].sum())
    return {
        "document": scan.about["document"],
        **{name: scan.about[name] for name in CARRIED},
        "estimate": scan.settings["coarse_stride"] is not None,
        "text_length_chars": scan.about["document_chars"],
        "num_windows": scan.about["document_windows"],
        "scored_windows": int(scan["scored"].sum()),
        "failed_windows": failed,
        "unscored_windows": int((~scan["scored"]).sum()) - failed,
        "memorized_windows": shares["memorized_fraction"][0],
        "whole_word_windows": shares["whole_word_fraction"][0],
        "few_token_windows": int((scan["few_tokens"] & scan["is_memorized_whole_words"]).sum()),
        **{name: part / whole if whole else None for name, (part, whole) in shares.items()},
        **_statistics(scan),
        **_best(scan),
    }


def passages(scan: Scan) -> Iterator[dict[str, Any]]:
    """The stretches of text that windows with either verdict cover."""
    found = np.flatnonzero(scan["is_memorized_whole_words"])
    spans = scan.spans("is_memorized_whole_words")
    groups = np.split(found, np.searchsorted(scan["start_char"][found], spans.starts[1:]))
    for (start, end), own in zip(spans, groups, strict=False):
        yield {
            "id": f"{scan.about['document']}@{start}",
            "document": scan.about["document"],
            "start_char": start,
            "end_char": end,
            "source_start_char": int(scan["source_start_char"][own[0]]),
            "source_end_char": int(scan["source_end_char"][own].max()),
            "memorized_windows": int(scan["is_memorized"][own].sum()),
            "whole_word_windows": len(own),
            "max_p_z_whole_words": math.exp(scan["log_prob_whole_words"][own].max()),
            "text": scan.text[start:end],
        }


def _statistics(scan: Scan) -> dict[str, float | None]:
    """Bounds give no mean, and a coarse scan's windows are no fair sample."""
    p_z = np.exp(scan["log_prob"][scan["scored"]])
    if not len(p_z) or np.isnan(p_z).any() or scan.settings["coarse_stride"]:
        return dict.fromkeys(_STATISTICS)
    values = (p_z.mean(), np.median(p_z), p_z.min(), p_z.std(ddof=1) if len(p_z) > 1 else 0)
    return dict(zip(_STATISTICS, map(float, values), strict=True))


def _best(scan: Scan) -> dict[str, Any]:
    """Unknown if a window that was stopped early could have been better."""
    exact = np.flatnonzero(~np.isnan(scan["log_prob"]))
    at = exact[scan["log_prob"][exact].argmax()] if len(exact) else None
    if at is None or (scan["log_prob_bound"] > scan["log_prob"][at]).any():
        return dict.fromkeys(_BEST)
    p_z = math.exp(scan["log_prob"][at])
    place = (int(scan[name][at]) for name in ("window", "start_char", "end_char"))
    tries = (tries_needed(p_z, chance) for chance in CHANCES.values())
    return dict(zip(_BEST, (p_z, *place, *tries), strict=True))
