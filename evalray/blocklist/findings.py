"""What a blocklist holds, and what it finds in a text, as plain data."""

from typing import Any

from evalray.blocklist.building import Blocklist
from evalray.blocklist.filter import Tokenizing
from evalray.blocklist.index import check_text
from evalray.data import Document


def summarise(protected: Blocklist) -> dict[str, Any]:
    header, index, intake = protected.filter.header, protected.index, protected.intake
    facts: dict[str, Any] = {
        "path": str(protected.filter.path),
        "index": str(index.path),
        "documents": index.documents,
        "words": index.words,
        "segments": len(index.segments),
        "unit": "token",
        "n": header.n,
        "count": header.count,
        "capacity": header.capacity,
        "error_rate": header.error_rate,
        "current_error_rate": header.current_error_rate,
        "tokenizer": header.tokenizer,
        "tokenizer_fingerprint": header.tokenizer_fingerprint,
        "digest": header.digest,
    }
    if intake:
        facts |= {"added": intake.added, "repeated": intake.repeated, "too_short": intake.too_short}
        facts |= {"name": intake.names[0]} if len(intake.names) == 1 else {}
    return facts


def examine(
    protected: Blocklist, tokenizer: Tokenizing | None, document: Document, min_words: int
) -> dict[str, Any]:
    """What a text quotes. The n-gram counts are None without the filter's tokenizer."""
    ids = tokenizer.encode_texts([document.text])[0] if tokenizer else None
    return {
        "id": document.id,
        **check_text([protected.index], document.text, min_words),
        "ngrams": None if ids is None else max(len(ids) - protected.filter.n + 1, 0),
        "blocked_ngrams": None if ids is None else protected.filter.count_blocked(ids),
    }
