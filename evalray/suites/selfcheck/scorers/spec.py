"""`name:key=value,...` to a scorer."""

from importlib import import_module

from evalray.errors import InputError, did_you_mean
from evalray.specs import build_from_spec
from evalray.suites.selfcheck.scorers.base import Scorer

SCORERS = {
    "ngram": "ngram:NgramScorer",
    "bertscore": "bertscore:BertScorer",
    "nli": "nli:NliScorer",
    "mqag": "mqag.scorer:MqagScorer",
    "prompt": "prompt:PromptScorer",
    "probability": "probability:ProbabilityScorer",
    "semantic-entropy": "semantic_entropy:SemanticEntropyScorer",
}


def parse_scorer(spec: str) -> Scorer:
    """Reads no file and loads no library."""
    name, _, settings = spec.strip().partition(":")
    if (name := name.replace("_", "-")) not in SCORERS:
        raise InputError(
            f"--scorer {spec}: there is no scorer '{name}'.{did_you_mean(name, SCORERS)} "
            f"Choose from {', '.join(SCORERS)}."
        )
    module, _, kind = SCORERS[name].partition(":")
    found: type[Scorer] = getattr(import_module(f"{__package__}.{module}"), kind)
    # Not the whole spec, since a mistyped address or setting may hold a secret.
    return build_from_spec(found, settings, f"--scorer {name}", "ngram:n=2")
