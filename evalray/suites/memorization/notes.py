"""What a reader must know before trusting a memorization run's numbers."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from evalray.runs import Manifest
from evalray.suites.memorization.schema import FEW_TOKENS

ESTIMATE = (
    "These numbers are estimates, and can only be too low: --coarse-stride counts the windows that "
    "it skipped as not memorized."
)
_IDS_SHOWN = 3


def run_notes(manifest: Manifest, totals: Counter[Any], texts: int) -> Iterator[str]:
    """`texts` is the number of different documents that have a verdict."""
    read = manifest.input
    if manifest.settings["coarse_stride"]:
        yield f"{ESTIMATE} It scored {totals['rows']:,} of {read['windows']:,} windows."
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
        yield (
            f"Windows without a verdict: {totals['failed']:,} failed, and {totals['invalid']:,} "
            "had no token to score (invalid). They, and the text that they might have covered, "
            "are left out of every share."
        )
    if totals["few_token_windows"]:
        yield (
            f"In {totals['few_token_windows']:,} of the memorized windows the verdict rests on "
            f"{FEW_TOKENS} tokens or fewer, as in a rule of dashes. See the column few_tokens."
        )
    if totals["stopped"]:
        yield (
            f"--early-stop dropped {totals['stopped']:,} windows that fell under tau. Verdicts "
            "and coverage are exact; the p_z statistics that those windows would enter are null."
        )
