"""The scorers of SelfCheckGPT (Manakul, Liusie and Gales, 2023), and semantic entropy."""

import re

from evalray.plugins import Registry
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

SCORERS = Registry[type[Scorer]](
    "scorer",
    SentenceScorer,
    {
        "ngram": f"{__name__}.ngram:NgramScorer",
        "bertscore": f"{__name__}.bertscore:BertScorer",
        "nli": f"{__name__}.nli:NliScorer",
        "mqag": f"{__name__}.mqag:MqagScorer",
        "prompt": f"{__name__}.llm_judge:PromptScorer",
        "probability": f"{__name__}.probability:ProbabilityScorer",
        "semantic-entropy": f"{__name__}.semantic_entropy:SemanticEntropyScorer",
    },
)


def parse_scorer(spec: str) -> Scorer:
    """Make a scorer from the text that `--scorer` takes. It loads no model.

    Args:
        spec: A name or a class, with any settings: `ngram:n=2` or `unseen.py:Unseen:letters=5`.

    Returns:
        The scorer. Call its `find`, and then its `load`, before you score with it.

    Raises:
        InputError: There is no such scorer, or a setting is wrong.
    """
    return SCORERS.parse(re.sub(r"^\s*semantic_entropy(?=:|\s*$)", "semantic-entropy", spec))


def kind_of(spec: str) -> str:
    """The scorer's name or class, without its settings or the path of its file."""
    return SCORERS.split(spec)[0].rpartition(":")[2]
