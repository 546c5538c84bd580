"""The scorers of SelfCheckGPT (Manakul, Liusie and Gales, 2023), and semantic entropy."""

from evalray.suites.selfcheck.scorers.base import (
    SCORER_COUNTS,
    Access,
    Compute,
    ModelCache,
    Passage,
    Scorer,
    Scores,
    SentenceScorer,
    Tokens,
)
from evalray.suites.selfcheck.scorers.sentences import (
    TOP_LOGPROBS,
    require_spacy,
    split_sentences,
    tokens_of,
)
from evalray.suites.selfcheck.scorers.spec import SCORERS, kind_of, parse_scorer

__all__ = [
    "SCORERS",
    "SCORER_COUNTS",
    "TOP_LOGPROBS",
    "Access",
    "Compute",
    "ModelCache",
    "Passage",
    "Scorer",
    "Scores",
    "SentenceScorer",
    "Tokens",
    "kind_of",
    "parse_scorer",
    "require_spacy",
    "split_sentences",
    "tokens_of",
]
