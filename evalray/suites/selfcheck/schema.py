"""The columns and labels of a selfcheck run, and two rules for reading its scores."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

LABELS = {"accurate": 0.0, "minor_inaccurate": 0.5, "major_inaccurate": 1.0}
_TEXTS = pa.list_(pa.string())
_NUMBERS = pa.list_(pa.float64())

# What is null here is generated, or is not known.
ROW = pa.schema(
    [
        ("passage", pa.string()),
        ("prompt", pa.string()),
        ("response", pa.string()),
        ("samples", _TEXTS),
        ("sentences", _TEXTS),
        ("labels", _NUMBERS),
        ("tokens", _TEXTS),
        ("token_logprobs", _NUMBERS),
        ("top_logprobs", pa.list_(_NUMBERS)),
        # Of what the intervals resample: the prompt, or without one the answer.
        ("document_hash", pa.int64()),
        # Equal in two runs that can be paired: over one prompt, or one answer with its labels.
        ("row_hash", pa.int64()),
    ]
)
# A row for each sentence under each scorer. An answer without a sentence has one, with an error.
SAMPLE = pa.schema(
    [
        ("id", pa.string()),
        ("group", pa.string()),
        ("passage", pa.string()),
        ("position", pa.int64()),
        ("sentence", pa.string()),
        ("score", pa.float64()),
        # Whether the score is above the scorer's threshold, if one was given.
        ("flagged", pa.bool_()),
        ("label", pa.float64()),
        # The position in `samples` of the one that goes most against the sentence.
        ("against", pa.int64()),
        # Code points of `response`. Null for a given sentence that is not in it.
        ("start_char", pa.int64()),
        ("end_char", pa.int64()),
        ("passage_score", pa.float64()),
        ("prompt", pa.string()),
        ("response", pa.string()),
        ("finish_reason", pa.string()),
        ("refused", pa.bool_()),
        ("error", pa.string()),
        # These five are saved with the first sentence only.
        ("samples", _TEXTS),
        ("sent_prompt", pa.string()),
        ("thinking", pa.string()),
        # JSON: what the scorer counted, and some of a judge's replies that could not be read.
        ("counts", pa.string()),
        ("unreadable_replies", _TEXTS),
        ("document_hash", pa.int64()),
        ("row_hash", pa.int64()),
    ]
)

NO_VERDICT = "The scorer gave no readable reply or usable question, so there is no verdict."


def sentence_id(passage: str, position: int) -> str:
    return f"{passage}#{position}"


def lacks_verdict(counts: Mapping[str, int], sentences: int) -> bool:
    """Every score is then the neutral value, which a threshold of 0.5 would pass as sound."""
    replies = counts.get("replies", 0)
    asked = sentences - counts.get("empty_sentences", 0)
    is_unread = replies > 0 and counts.get("unreadable_replies") == replies
    return is_unread or counts.get("unquestioned_sentences", 0) == asked > 0


def depends_on_samples(identity: Mapping[str, Any]) -> bool:
    """The other scorers average over the samples. MQAG's Bayes rule grows surer with each."""
    if identity["scorer"] == "mqag":
        return bool(identity["method"] != "counting")
    is_declared = bool(identity.get("depends_on_samples"))
    return is_declared or identity["scorer"] in ("ngram", "semantic-entropy")
