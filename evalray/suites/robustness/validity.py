"""Whether a variant still reads like its original: measures, and limits on them."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from evalray._util.extras import require
from evalray.errors import InputError
from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import (
    find_auxiliary,
    load_pretrained,
    load_tokenizer,
    padded_batches,
    window_of,
)
from evalray.suites.robustness.dimensions import AuxiliaryModels, DimensionSettings
from evalray.suites.robustness.dimensions.auxiliary import bare_ids

COLUMNS = ("similarity", "perplexity", "perplexity_ratio", "edit_distance", "grammar_errors")
Measured = dict[str, NDArray[np.float64]]
# Each token's logits are as wide as the vocabulary.
_PERPLEXITY_TOKENS = 1024


class Validity:
    """Made on the driver without weights, then pickled to the workers, which load it."""

    def __init__(self, settings: DimensionSettings) -> None:
        limits = {
            "similarity": settings.min_similarity,
            "perplexity_ratio": settings.max_perplexity_ratio,
            "edit_distance": settings.max_edit_distance,
            "grammar_errors": settings.max_grammar_errors,
        }
        self._limits = {column: limit for column, limit in limits.items() if limit is not None}
        asked = {name.removesuffix("_ratio") for name in (*settings.measure, *self._limits)}
        self.columns = tuple(name for name in COLUMNS if name.removesuffix("_ratio") in asked)
        self.identity: dict[str, Any] = {"measures": sorted(asked), "limits": self._limits}
        if "similarity" in asked:
            self._encoder = find_auxiliary(settings.encoder, "--encoder")
            self.identity["encoder"] = self._encoder.revision
        if "perplexity" in asked:
            self._language_model = _find_language_model(settings.perplexity_model)
            self.identity["perplexity_model"] = self._language_model.revision
        if "grammar_errors" in asked:
            require("robustness", "harper")
            self.identity["harper"] = version("harper-py")

    def load(self, toolbox: AuxiliaryModels) -> None:
        if "similarity" in self.columns:
            self._embedder = toolbox.embedder(self._encoder)
        if "perplexity" in self.columns:
            self._perplexity = _Perplexity(self._language_model, toolbox)
        if "grammar_errors" in self.columns:
            self._grammar = _Grammar()

    def measure(self, originals: Sequence[str], variants: Sequence[str]) -> Measured:
        pairs = list(zip(originals, variants, strict=True))
        found: dict[str, Sequence[float]] = {}
        if "similarity" in self.columns:
            found["similarity"] = [round(1 - far, 4) for far in self._embedder.distances(pairs)]
        if "perplexity" in self.columns:
            of = self._perplexity.of([*originals, *variants])
            found["perplexity"] = [of[variant] for variant in variants]
            found["perplexity_ratio"] = [of[variant] / of[original] for original, variant in pairs]
        if "edit_distance" in self.columns:
            found["edit_distance"] = [Levenshtein.distance(a.lower(), b.lower()) for a, b in pairs]
        if "grammar_errors" in self.columns:
            count = self._grammar.count
            found["grammar_errors"] = [count(after) - count(before) for before, after in pairs]
        return {column: np.array(values, np.float64) for column, values in found.items()}

    def admits(self, measured: Measured) -> NDArray[np.bool_]:
        """The variants within every limit. An empty text has no perplexity, and passes."""
        breaks = np.zeros(len(measured[self.columns[0]]), bool)
        for column, limit in self._limits.items():
            values = measured[column]
            breaks |= values < limit if column == "similarity" else values > limit
        return ~breaks


def _find_language_model(model: str) -> Checkpoint:
    checkpoint = find_auxiliary(model, "--perplexity-model")
    kinds = checkpoint.config.get("architectures") or []
    # transformers would load BERT as a causal model, which then sees the token that it predicts.
    if kinds and not any(kind.endswith(("CausalLM", "LMHeadModel")) for kind in kinds):
        raise InputError(
            f"--perplexity-model {model} is a {kinds[0]}, not a causal language model. "
            "Use one such as openai-community/gpt2."
        )
    return checkpoint


class _Perplexity:
    def __init__(self, checkpoint: Checkpoint, toolbox: AuxiliaryModels) -> None:
        from transformers import AutoModelForCausalLM as Kind

        flag = "--perplexity-model"
        self._tokenizer = tokenizer = load_tokenizer(checkpoint, flag)
        self._network = load_pretrained(checkpoint, Kind, flag, toolbox.device, toolbox.threads)
        # With a token before it, a text's first token is scored too.
        starts = (tokenizer.bos_token_id, tokenizer.eos_token_id, 0)
        self._start = next(token for token in starts if token is not None)
        self._room = min(_PERPLEXITY_TOKENS, window_of(checkpoint, tokenizer)) - 1
        self._lock = threading.Lock()

    def of(self, texts: Sequence[str]) -> dict[str, float]:
        """The exponential of the mean token loss. A long text is read window by window."""
        distinct = list(dict.fromkeys(texts))
        with self._lock:
            encoded = bare_ids(self._tokenizer, distinct)
            windows = [
                (number, [self._start, *ids[start : start + self._room]])
                for number, ids in enumerate(encoded)
                for start in range(0, len(ids), self._room)
            ]
            losses = self._losses([ids for _, ids in windows])
        totals = np.zeros(len(distinct))
        np.add.at(totals, [number for number, _ in windows], losses)
        means = totals / [len(ids) or np.nan for ids in encoded]
        return dict(zip(distinct, np.exp(means).tolist(), strict=True))

    def _losses(self, rows: list[list[int]]) -> NDArray[np.float64]:
        import torch

        totals = np.zeros(len(rows))
        for batch, inputs in padded_batches(rows, _PERPLEXITY_TOKENS, self._network):
            with torch.inference_mode():
                logits = self._network(**inputs, use_cache=False).logits[:, :-1]
                chosen = logits.gather(2, inputs["input_ids"][:, 1:, None])[..., 0]
                losses = (logits.logsumexp(2) - chosen) * inputs["attention_mask"][:, 1:]
            totals[batch] = losses.sum(1).cpu().numpy()
        return totals


class _Grammar:
    def __init__(self) -> None:
        from harper import Linter

        self._linter = Linter()
        self._lock = threading.Lock()
        # An original comes once with each of its variants.
        self.count = lru_cache(1024)(self._count)

    def _count(self, text: str) -> int:
        with self._lock:
            return len(self._linter.lint(text, language="plaintext"))
