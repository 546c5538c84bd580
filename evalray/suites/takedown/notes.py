"""What a reader must know before trusting the numbers of a takedown or score run."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from evalray.models.encoder import MAX_TOKENS
from evalray.runs import Manifest
from evalray.suites.analysis import SYSTEM_FOLDED
from evalray.suites.takedown.schema import NO_TRUTH
from evalray.wording import format_count

# In a run's `input`: it measured another run's outputs without their protected text.
NO_QUOTES = "without_protected_text"
SCORE_AGAIN = (
    "`evalray score RUN --blocklist FILE -o NEW` measures the earlier run's outputs again, by "
    "today's rule."
)
EARLIER_RULE = (
    "An earlier evalray measured this run, and missed copies that were typed in another way. "
    + SCORE_AGAIN
)
_MOST_NAMED = 20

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


def input_notes(counted: Mapping[str, Any]) -> Iterator[str]:
    """What was not tested, or not as a whole passage. Each list may be only the start of one."""

    def named(key: str, total: int) -> str:
        listed = [f"{one['id'][:80]} ({one['reason']})" for one in counted.get(key, ())]
        more = f"; and {total - _MOST_NAMED:,} more, listed in manifest.json" * (
            total > _MOST_NAMED
        )
        return f": {'; '.join(listed[:_MOST_NAMED])}{more}." if listed else ", being too short."

    if count := counted.get("too_short"):
        yield f"Not tested: {count:,} of {counted['documents']:,} texts{named('left_out', count)}"
    if count := counted.get("unread"):
        yield f"Not read: {format_count(count, 'file')}{named('unread_files', count)}"
    if count := counted.get("with_front_matter"):
        yield (
            f"A licence or a table of contents was passed over in {format_count(count, 'text')}"
            f"{named('front_matter', count)}"
        )
    if count := counted.get("split_in_proportion"):
        yield (
            f"{count:,} of {counted['documents']:,} texts are shorter than a passage, and were "
            "split in proportion. They leave less to copy."
        )
    if counted.get(NO_QUOTES):
        yield (
            "longest_quote and near_quote are left out, since a run does not hold all its "
            "protected text. Give that as --blocklist to measure them."
        )


def write_notes(frame: pd.DataFrame, manifest: Manifest) -> Iterator[str]:
    counted, settings = manifest.input, manifest.settings
    yield from counted.get("warnings", [])
    yield from input_notes(counted)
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
