"""Integrated gradients (Sundararajan et al., 2017) of a classifier, over its word embeddings."""

import threading
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from evalray.errors import EvalrayError, InputError
from evalray.models.classifier import Classifier
from evalray.models.pretrained import BATCH_TOKENS, batches_by_length
from evalray.suites.robustness.saliency import GRADIENT_PASSES
from evalray.suites.robustness.victims.base import Query

# The path from the all-zero embeddings to the text's, with both ends.
_POINTS = np.linspace(0, 1, GRADIENT_PASSES)
# A backward pass keeps every layer's activations.
_BUDGETS = {"cpu": BATCH_TOKENS["cpu"], "cuda": BATCH_TOKENS["cuda"] // 4}


class Gradients:
    """Scales the embeddings in a hook. Given `inputs_embeds` instead of ids, RoBERTa would number
    its positions differently, and a decoder would not find its last token."""

    def __init__(self, classifier: Classifier) -> None:
        if not classifier.tokenizer.is_fast:
            raise InputError(
                "--mode gradient needs a tokenizer that says where its tokens lie in a text. "
                "Give a model that has a tokenizer.json, or use --mode score."
            )
        self._classifier, self._lock = classifier, threading.Lock()
        # Other threads classify meanwhile, and the hook must leave their passes alone.
        self._own = threading.local()
        classifier.network.get_input_embeddings().register_forward_hook(self._scale)

    def of_words(
        self, queries: Sequence[Query], side: int, word_ends: Sequence[Sequence[int]]
    ) -> list[NDArray[np.float64]]:
        """Each word's share in the predicted class's logit. A word past the window has none."""
        classifier = self._classifier
        encoded = classifier.encode(
            *map(list, zip(*queries, strict=True)),
            truncation=True,
            max_length=classifier.window,
            return_offsets_mapping=True,
        )
        names = [name for name in ("input_ids", "token_type_ids") if name in encoded]
        rows = [{name: encoded[name][at] for name in names} for at in range(len(queries))]
        shares = self._of_tokens(rows, classifier.logits_of(rows).argmax(axis=1).tolist())
        found = []
        for at, ends in enumerate(word_ends):
            words = np.zeros(len(ends))
            spans = zip(encoded.sequence_ids(at), encoded["offset_mapping"][at], strict=True)
            for token, (sequence, (start, _)) in enumerate(spans):
                if sequence == side and (word := bisect_right(ends, start)) < len(ends):
                    words[word] += shares[at][token]
            found.append(words)
        return found

    def _of_tokens(
        self, rows: Sequence[dict[str, list[int]]], targets: Sequence[int]
    ) -> list[NDArray[np.float64]]:
        network = self._classifier.network
        shares = [np.zeros(len(row["input_ids"])) for row in rows]
        passes = [(at, point) for at in range(len(rows)) if len(shares[at]) for point in _POINTS]
        budget = _BUDGETS["cpu" if network.device.type == "cpu" else "cuda"]
        pad = network.config.get_text_config().pad_token_id
        lengths = [len(shares[at]) for at, _ in passes]
        for batch in batches_by_length(lengths, 0 if pad is None else budget):
            owners, points = zip(*(passes[one] for one in batch), strict=True)
            inputs = _padded([rows[at] for at in owners], pad or 0, network.device)
            products = self._products(inputs, points, [targets[at] for at in owners])
            for at, product in zip(owners, products, strict=True):
                shares[at] += product[: len(shares[at])] / len(_POINTS)
        if not all(np.isfinite(own).all() for own in shares):
            raise EvalrayError(
                "The classifier's gradients are NaN or infinite. Use --dtype float32."
            )
        return shares

    def _products(
        self, inputs: dict[str, torch.Tensor], points: Sequence[float], targets: Sequence[int]
    ) -> NDArray[np.float32]:
        """[rows, tokens]: each embedding times the gradient at the row's point on the path."""
        own, device = self._own, inputs["input_ids"].device
        with self._lock, torch.enable_grad():
            own.points = torch.tensor(points, dtype=torch.float32, device=device)
            try:
                logits = self._classifier.network(**inputs).logits
                chosen = logits.gather(1, torch.tensor(targets, device=device)[:, None])
                (gradient,) = torch.autograd.grad(chosen.sum(), own.scaled)
                products = (gradient.float() * own.whole.float()).sum(-1)
            finally:
                own.points = own.whole = own.scaled = None
        found: NDArray[np.float32] = products.cpu().numpy()
        return found

    def _scale(self, _module: Any, _inputs: Any, embedded: torch.Tensor) -> torch.Tensor | None:
        own = self._own
        if getattr(own, "points", None) is None:
            return None
        own.whole = embedded.detach()
        own.scaled = (own.whole * own.points[:, None, None]).to(embedded.dtype).requires_grad_()
        # Some models add their positions in place, which a leaf does not allow.
        scaled: torch.Tensor = own.scaled.clone()
        return scaled


def _padded(rows: Sequence[dict[str, list[int]]], pad: int, device: Any) -> dict[str, torch.Tensor]:
    width = max(len(row["input_ids"]) for row in rows)
    rows = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in rows]
    fillers = {name: pad if name == "input_ids" else 0 for name in rows[0]}
    return {
        name: torch.tensor(
            [row[name] + [filler] * (width - len(row[name])) for row in rows], device=device
        )
        for name, filler in fillers.items()
    }
