"""How unsure a model was of a sentence's tokens: the baselines that need no samples."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import load_pretrained
from evalray.models.tokenizer import Tokenizer
from evalray.suites.selfcheck.scorers.base import (
    Compute,
    ModelCache,
    Passage,
    Scorer,
    Scores,
    Tokens,
)
from evalray.suites.selfcheck.scorers.ngram import Pool, pooled
from evalray.suites.selfcheck.scorers.sentences import TOP_LOGPROBS, sentence_spans

# A whole vocabulary of logits is held for each of these positions.
_LONGEST_WINDOW, _BLOCK = 2048, 128


def entropy5(logprobs: Sequence[float]) -> float:
    """2 to the entropy in bits of the five likeliest tokens, rescaled to sum to 1."""
    top = np.sort([value for value in logprobs if value != -np.inf])[-TOP_LOGPROBS:]
    top -= np.logaddexp.reduce(top)
    return float(np.exp(-np.exp(top) @ top).clip(1, TOP_LOGPROBS))


@dataclass(frozen=True)
class Reading:
    tokens: Tokens
    # The same measure over the whole vocabulary, which only a proxy gives.
    entropies: Sequence[float] | None = None


class Proxy:
    """A local model that reads an answer alone, after its start token."""

    def __init__(self, checkpoint: Checkpoint, dtype: str, flag: str, shelf: ModelCache) -> None:
        from transformers import AutoModelForCausalLM

        self._tokenizer = Tokenizer(checkpoint)
        self._start = self._tokenizer.start_ids(forced=True)
        self._window = min(checkpoint.context_length or _LONGEST_WINDOW, _LONGEST_WINDOW)
        self._network = load_pretrained(
            checkpoint, AutoModelForCausalLM, flag, shelf.device, shelf.threads, dtype
        )
        self._lock = threading.Lock()

    def read(self, text: str) -> Reading:
        ((ids, ends),) = self._tokenizer.encode_with_ends([text])
        room = self._window - len(self._start)
        rows: list[list[float]] = []
        # After the first window, each token has at least half a window before it.
        while len(rows) < len(ids):
            first = max(0, len(rows) - room // 2)
            rows += self._measure(ids[first : first + room], len(rows) - first)
        # The tokens of one character all end where it does, and the last gets its text.
        texts, done = [], 0
        for end, following in pairwise([*ends, None]):
            texts.append("" if end == following else text[done:end])
            done += len(texts[-1])
        tokens = Tokens(
            tuple(texts), tuple(row[0] for row in rows), tuple(tuple(row[2:]) for row in rows)
        )
        return Reading(tokens, [row[1] for row in rows])

    def _measure(self, ids: list[int], known: int) -> list[list[float]]:
        """For each of `ids[known:]`: its log-probability, the entropy, and the likeliest five."""
        import torch

        rows: list[list[float]] = []
        with self._lock, torch.inference_mode():
            given = torch.tensor([*self._start, *ids], device=self._network.device)
            logits = self._network(input_ids=given[None, :-1], use_cache=False).logits[0]
            count = len(ids) - known
            for block, targets in zip(
                logits[-count:].split(_BLOCK), given[-count:].split(_BLOCK), strict=True
            ):
                logs = block.float().log_softmax(1)
                entropy = torch.special.entr(logs.exp()).sum(1, keepdim=True).exp()
                columns = logs.gather(1, targets[:, None]), entropy, logs.topk(TOP_LOGPROBS).values
                rows += torch.cat(columns, 1).tolist()
        return rows


class ProbabilityScorer(Scorer):
    name = "probability"
    meaning = "How unsure a model is of the sentence's words."
    needs_samples = False
    model_settings = ("model",)

    # `entropy` is over all tokens that are known: a proxy's whole vocabulary, or else five.
    measure: Literal["surprisal", "entropy", "entropy5"] = "surprisal"
    pool: Pool = "max"
    model: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"

    @property
    def range(self) -> tuple[float, float | None]:
        if self.measure == "surprisal":
            return 0, None
        return 1, None if self.model and self.measure == "entropy" else TOP_LOGPROBS

    @property
    def needs_tokens(self) -> bool:
        return not self.model

    def _check(self) -> None:
        if not self.model:
            return
        checkpoint = self._checkpoints["model"]
        # A model that reads both ways would see each token that it is asked to predict.
        kinds = checkpoint.config.get("architectures") or ["CausalLM"]
        if checkpoint.is_encoder_decoder or not kinds[0].endswith(
            ("CausalLM", "LMHeadModel", "ConditionalGeneration")
        ):
            raise self._refuse("model", f"'{self.model}' is not a causal language model.")

    def _load(self, shelf: ModelCache) -> Compute:
        if not self.model:
            return lambda passages: [
                self._score(one, Reading(one.tokens) if one.tokens else None) for one in passages
            ]
        checkpoint = self._checkpoints["model"]
        proxy = shelf.get(
            (Proxy, checkpoint.weights, self.dtype),
            lambda: Proxy(checkpoint, self.dtype, self._flag("model"), shelf),
        )
        return lambda passages: [self._score(one, proxy.read(one.response)) for one in passages]

    def _score(self, passage: Passage, reading: Reading | None) -> Scores:
        values = self._values(reading) if reading else []
        if not reading or len(values) != len(reading.tokens.texts):
            return Scores(
                error="The answer lacks the log-probabilities of its tokens. "
                "Have a proxy read it: probability:model=MODEL."
            )
        spans = sentence_spans(reading.tokens.texts, passage.sentences)
        if None in spans:
            missing = passage.sentences[spans.index(None)]
            return Scores(error=f"The sentence '{missing[:60]}' is not in the answer's tokens.")
        owned = [values[span] for span in spans if span]
        if not all(np.isfinite(own).all() for own in owned):
            return Scores(error="A token's log-probability is NaN or infinite.")
        return Scores(*pooled(owned, self.pool))

    def _values(self, reading: Reading) -> Sequence[float]:
        if self.measure == "surprisal":
            return [0 - value for value in reading.tokens.logprobs]
        if self.measure == "entropy" and reading.entropies is not None:
            return reading.entropies
        return [entropy5(top) for top in reading.tokens.top_logprobs if top]
