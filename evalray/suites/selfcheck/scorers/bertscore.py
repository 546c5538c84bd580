"""How far a sentence is from the closest sentence of each sample, by BERTScore (Zhang et al.)."""

import inspect
import threading
from collections.abc import Sequence
from logging import ERROR
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import (
    BATCH_TOKENS,
    load_pretrained,
    load_tokenizer,
    padded_batches,
    window_of,
)
from evalray.suites.selfcheck.scorers.base import Compute, ModelCache, Passage, Scorer, Scores
from evalray.suites.selfcheck.scorers.sentences import require_spacy, sentences_with_words

if TYPE_CHECKING:
    from torch import Tensor

# The layer that BERTScore's authors chose for a model, and its mean F between unrelated English.
_KNOWN_MODELS: dict[str, tuple[int, float | None]] = {
    "roberta-large": (17, 0.83122575),
    "roberta-base": (10, 0.814463),
    "bert-base-multilingual-cased": (9, None),
    "bert-base-chinese": (8, 0.54755783),
    "bert-base-turkish-cased": (10, None),
    "scibert_scivocab_uncased": (8, 0.5322364),
}
_FEWEST_WORDS = 4


class TokenEncoder:
    """A unit vector for each token. The layers after the one that is read are never loaded."""

    def __init__(self, checkpoint: Checkpoint, layer: int, flag: str, shelf: ModelCache) -> None:
        from transformers import AutoModel, logging

        self._tokenizer = load_tokenizer(checkpoint, flag)
        self._window = window_of(checkpoint, self._tokenizer)
        self._budget = BATCH_TOKENS[shelf.device]
        options: dict[str, Any] = {_layers_key(checkpoint): layer}
        if _has_pooler(checkpoint):
            options["add_pooling_layer"] = False
        # transformers would report the layers that are left out on purpose as unexpected.
        verbosity = logging.get_verbosity()
        logging.set_verbosity(max(verbosity, ERROR))
        try:
            self._network = load_pretrained(
                checkpoint, AutoModel, flag, shelf.device, shelf.threads, **options
            )
        finally:
            logging.set_verbosity(verbosity)
        if shelf.device == "cpu" and checkpoint.config["model_type"].endswith(("bert", "roberta")):
            import torch

            from evalray.models.torch_backend.packed_linear import pack_linear_layers

            pack_linear_layers(self._network, torch.float32)
        self._lock = threading.Lock()

    def encode(self, texts: Sequence[str]) -> tuple[list["Tensor"], list["Tensor"], int]:
        """Each text's vectors, which of them are ordinary tokens, and how many texts were cut."""
        import torch

        with self._lock, torch.inference_mode():
            encoded = self._tokenizer(
                list(texts),
                truncation=True,
                max_length=self._window,
                return_special_tokens_mask=True,
                split_special_tokens=True,
            )
            rows, device = encoded["input_ids"], self._network.device
            vectors: dict[int, Tensor] = {}
            for batch, inputs in padded_batches(rows, self._budget, self._network):
                hidden = self._network(**inputs).last_hidden_state
                unit = torch.nn.functional.normalize(hidden.float(), dim=-1)
                vectors |= {at: unit[row, : len(rows[at])] for row, at in enumerate(batch)}
        masks = [torch.tensor(mask, device=device) == 0 for mask in encoded["special_tokens_mask"]]
        cut = sum(bool(one.overflowing) for one in encoded.encodings or ())
        return [vectors[at] for at in range(len(rows))], masks, cut


def _f_scores(
    vectors: Sequence["Tensor"], ordinary: Sequence["Tensor"], rows: Sequence[int]
) -> np.ndarray:
    """F between the texts at `rows` and every text. A start or end token can be the best match."""
    import torch

    tokens, counted = torch.cat(list(vectors)), torch.cat(list(ordinary)).float()
    lengths = torch.tensor(list(map(len, vectors)), device=tokens.device)
    owner = torch.repeat_interleave(lengths)
    sizes = tokens.new_zeros(len(vectors)).index_add(0, owner, counted)
    table = []
    for row in rows:
        cosines = vectors[row] @ tokens.T
        best = cosines.new_full((len(cosines), len(vectors)), -1)
        best.scatter_reduce_(1, owner.expand_as(cosines), cosines, "amax")
        recall = best[ordinary[row]].mean(0)
        precision = torch.zeros_like(sizes).index_add(0, owner, cosines.amax(0) * counted) / sizes
        # A text of which the tokenizer keeps nothing matches nothing.
        table.append((2 * precision * recall / (precision + recall)).nan_to_num(0, 0, 0))
    return torch.stack(table).double().cpu().numpy()


class BertScorer(Scorer):
    name = "bertscore"
    meaning = "How unlike the sentence is to its closest match in each of the other answers."
    model_settings = ("model",)

    model: str = Field(default="FacebookAI/roberta-large", min_length=1)
    layer: int | None = Field(default=None, ge=1)
    rescale: bool = True
    baseline: float | None = Field(default=None, gt=-1, lt=1)
    leading_space: bool = True

    @property
    def range(self) -> tuple[float, float | None]:
        return 0, None

    @property
    def midpoint(self) -> float | None:
        return 0.5 if self._baseline else None

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"layer": self._layer, "baseline": self._baseline}

    @property
    def _known(self) -> tuple[int | None, float | None]:
        return _KNOWN_MODELS.get(self.model.rstrip("/").rpartition("/")[2], (None, None))

    @property
    def _layer(self) -> int | None:
        return self.layer or self._known[0]

    @property
    def _baseline(self) -> float | None:
        if not self.rescale:
            return 0
        if self.baseline is not None:
            return self.baseline
        return self._known[1] if self._layer == self._known[0] else None

    def _check(self) -> None:
        require_spacy()
        checkpoint = self._checkpoints["model"]
        layers = checkpoint.config.get(_layers_key(checkpoint))
        if not layers:
            raise self._refuse("model", f"'{self.model}' is not an encoder of BERT's kind.")
        if not self._layer or self._layer > layers:
            raise self._refuse(
                "layer", f"say which layer of '{self.model}' to read, 1 to {layers}."
            )
        if self._baseline is None:
            raise self._refuse(
                "baseline",
                f"none is known for layer {self._layer} of '{self.model}'. Give the mean F of "
                "unrelated sentences, or rescale=false. The ranking is the same either way.",
            )

    def _load(self, shelf: ModelCache) -> Compute:
        checkpoint, layer = self._checkpoints["model"], self._layer or 0
        encoder = shelf.get(
            (TokenEncoder, checkpoint.weights, layer),
            lambda: TokenEncoder(checkpoint, layer, self._flag("model"), shelf),
        )
        return lambda passages: [self._score(passage, encoder) for passage in passages]

    def _score(self, passage: Passage, encoder: TokenEncoder) -> Scores:
        # One passage has thousands of tokens, which fill the batches, and memory stays at that.
        places: dict[str, int] = {}
        own, *samples = (
            [places.setdefault(sentence.strip(), len(places)) for sentence in sentences]
            for sentences in (passage.sentences, *map(_candidates, passage.samples))
        )
        space = " " if self.leading_space else ""
        vectors, ordinary, cut = encoder.encode([space + text for text in places])
        table, baseline = _f_scores(vectors, ordinary, own), self._baseline or 0
        best = np.stack([table[:, sample].max(1) for sample in samples], 1).clip(max=1)
        return Scores.of_pairs(1 - (best - baseline) / (1 - baseline), {"cut_texts": cut})


def _candidates(sample: str) -> list[str]:
    found = sentences_with_words(sample)
    return [sentence for sentence, words in found if len(words) >= _FEWEST_WORDS] or [sample]


def _layers_key(checkpoint: Checkpoint) -> str:
    return "n_layers" if "n_layers" in checkpoint.config else "num_hidden_layers"


def _has_pooler(checkpoint: Checkpoint) -> bool:
    """It is never read, and a checkpoint for masked words has no weights for it."""
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    kind: Any = MODEL_MAPPING[CONFIG_MAPPING[checkpoint.config["model_type"]]]
    return "add_pooling_layer" in inspect.signature(kind).parameters
