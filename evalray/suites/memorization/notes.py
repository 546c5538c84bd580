"""What a reader must know before trusting the numbers of a memorization run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from evalray.runs import Manifest
from evalray.suites.memorization.schema import FEW_TOKENS

ESTIMATE = (
    "These numbers are estimates, and can only be too low: --coarse-stride counts the windows that "
    "it skipped as not memorized."
)
_IDS_SHOWN = 3
_WRAPPED_WIDTHS = range(55, 101)
_CHARS_INSPECTED = 100_000


def is_hard_wrapped(text: str) -> bool:
    """Whether much of the text is in full lines that break off inside a sentence."""
    start = text[:_CHARS_INSPECTED]
    lines = [line.rstrip() for line in start.splitlines()[:-1]]
    broken = [one for one in lines if len(one) in _WRAPPED_WIDTHS and one[-1] not in ".!?\"'”’"]
    return len(broken) > 1 and sum(map(len, broken)) > len(start) / 3


def write_notes(totals: Counter[Any], texts: int, manifest: Manifest) -> Iterator[str]:
    """`texts` is the number of different documents that have a verdict."""
    read = manifest.input
    if manifest.settings["coarse_stride"]:
        yield f"{ESTIMATE} It scored {totals['rows']:,} of {read['windows']:,} windows."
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
        yield (
            f"Windows without a verdict: {totals['failed']:,} failed, and {totals['invalid']:,} "
            "had no token to score (invalid). They, and the text that they might have covered, "
            "are left out of every share."
        )
    if totals["few_token_windows"]:
        yield (
            f"In {totals['few_token_windows']:,} of the {totals['whole_word_windows']:,} windows "
            f"that pass with a cut word unscored, that verdict rests on {FEW_TOKENS} tokens or "
            "fewer, as in a rule of dashes. See the column few_tokens."
        )
    if totals["stopped"]:
        yield (
            f"--early-stop dropped {totals['stopped']:,} windows that fell under tau. Verdicts "
            "and coverage are exact; the p_z statistics that those windows would enter are null."
        )


def _setting_notes(settings: Mapping[str, Any]) -> Iterator[str]:
    sampling = [f"--temperature {settings['temperature']:g}"] * (settings["temperature"] != 1)
    sampling += [f"--top-k {settings['top_k']}"] * bool(settings["top_k"])
    if sampling:
        yield f"p_z is for sampling with {' '.join(sampling)}, not the model's own probability."
    suffix, stride = settings["suffix_len"], settings["stride"]
    if settings["unit"] == "char" and stride > suffix:
        yield (
            f"--stride {stride} is longer than the suffix, so only {suffix:,} of every {stride:,} "
            "characters are scored. The coverages are too low, even of a text known by heart."
        )
