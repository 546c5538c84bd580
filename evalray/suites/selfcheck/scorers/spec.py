"""`name:key=value,...` to a scorer, built-in or the user's."""

import inspect
from importlib import import_module

from evalray.errors import InputError, did_you_mean
from evalray.own_code import load_plugin, split_own
from evalray.plugins import build_from_spec
from evalray.suites.selfcheck.scorers.base import Scorer, SentenceScorer

SCORERS = {
    "ngram": "ngram:NgramScorer",
    "bertscore": "bertscore:BertScorer",
    "nli": "nli:NliScorer",
    "mqag": "mqag:MqagScorer",
    "prompt": "llm_judge:PromptScorer",
    "probability": "probability:ProbabilityScorer",
    "semantic-entropy": "semantic_entropy:SemanticEntropyScorer",
}


def parse_scorer(spec: str) -> Scorer:
    """For a built-in scorer, reads no file and loads no library."""
    name, _, settings = spec.strip().partition(":")
    found: type[Scorer]
    if (name := name.replace("_", "-")) in SCORERS:
        module, _, kind = SCORERS[name].partition(":")
        found = getattr(import_module(f"{__package__}.{module}"), kind)
    elif own := split_own(spec):
        name, settings = own
        found = _own_class(name)
    else:
        raise InputError(
            f"--scorer {spec}: there is no scorer '{name}'.{did_you_mean(name, SCORERS)} "
            f"Choose from {', '.join(SCORERS)}, or name your own class as module:Class."
        )
    # Not the whole spec, since a mistyped address or setting may hold a secret.
    return build_from_spec(found, settings, f"--scorer {name}", "ngram:n=2")


def kind_of(spec: str) -> str:
    """The scorer's name or class, without its settings or the path of its file."""
    own = split_own(spec)
    return own[0].rpartition(":")[2] if own else spec.partition(":")[0]


def _own_class(target: str) -> type[SentenceScorer]:
    kind = load_plugin(target, "--scorer")
    if isinstance(kind, type) and issubclass(kind, SentenceScorer) and not inspect.isabstract(kind):
        return kind
    raise InputError(
        f"--scorer {target} must be a class that extends {__package__}.SentenceScorer and "
        "defines score(passage)."
    )
