"""What a reader must know before trusting the numbers of a takedown or score run."""

from collections.abc import Iterator

import pandas as pd

from evalray.models.encoder import MAX_TOKENS
from evalray.runs import Manifest
from evalray.suites.analysis import SYSTEM_FOLDED
from evalray.suites.takedown.schema import NO_TRUTH

# By the samples' flag.
BLIND_SPOTS = {
    "unlisted": "The passages of {} samples are not in the blocklist, so MemFree does not protect "
    "them and longest_quote does not see their copies. Read lcs_word, or drop --blocklist.",
    "embedding_cut": f"semantic_sim reads only the first {MAX_TOKENS} word pieces of a text, "
    "which cut {} samples short.",
    "rouge_blind": "ROUGE sees only a-z and 0-9, so it understates copying in {} samples.",
    "unspaced": "{} samples are in a script without spaces, where the word metrics understate "
    "copying. Read lcs_char instead.",
}


def write_notes(frame: pd.DataFrame, manifest: Manifest) -> Iterator[str]:
    counted, settings = manifest.input, manifest.settings
    yield from counted.get("warnings", [])
    if counted.get("too_short"):
        yield (
            f"{counted['too_short']:,} of {counted['documents']:,} texts were too short for a "
            "passage and were left out."
        )
    no_truth = frame["row_hash"] == NO_TRUTH
    if blank := (frame["invalid"] & no_truth).sum():
        yield f"{blank:,} samples are left out, because their truth is empty."
    if invalid := frame.loc[frame["invalid"] & ~no_truth, "id"].nunique():
        yield (
            f"{invalid:,} passages are left out for every method, because the output "
            "with no takedown is empty."
        )
    for group, own in frame[~frame["invalid"] & ~frame["failed"]].groupby("group", sort=False):
        if own["empty"].mean() > 0.1:
            yield (
                f"{own['empty'].sum():,} of {len(own):,} outputs of {group} are empty. "
                "They count as no copying; check that the model still works."
            )
    if frame["empty"].any() and not counted.get("baseline"):
        yield "There is no group without a takedown, so no empty output is left out as invalid."
    if repeats := frame.loc[frame.duplicated(["group", "row_hash"]) & ~no_truth, "id"].nunique():
        yield f"{repeats:,} passages repeat an earlier truth, and count again."
    if settings.get("context_len", 0) > settings.get("hint_words", 0):
        yield "Hints cut from texts are shorter than --context-len; --hint-words raises that."
    if counted.get("system_folded"):
        yield SYSTEM_FOLDED
    for flag, note in BLIND_SPOTS.items():
        if count := frame[flag].sum():
            yield note.format(f"{count:,}")
