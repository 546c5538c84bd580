"""When a score says nothing about an answer, and when it is bound to the number of samples."""

from collections.abc import Mapping
from typing import Any

NO_VERDICT = "The scorer gave no readable reply or usable question, so there is no verdict."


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
