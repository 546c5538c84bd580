"""How far texts are from one another, by mean-pooled sentence embeddings."""

import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from evalray.models.checkpoint import Checkpoint
from evalray.models.encoder import MAX_TOKENS
from evalray.models.pretrained import (
    BATCH_TOKENS,
    load_pretrained,
    load_tokenizer,
    padded_batches,
    window_of,
)
from evalray.models.settings import Device
from evalray.suites.robustness.dimensions.tokens import bare_ids, special_ends

_CACHED_WINDOWS = 20_000
Window = tuple[int, ...]


class Embedder:
    """Unlike `Encoder`, it works in batches, and reads a long text whole, window by window.

    A text cut at the first window would seem unchanged by anything appended to it.
    """

    def __init__(self, checkpoint: Checkpoint, device: Device, threads: int | None) -> None:
        from transformers import AutoModel

        self._tokenizer = load_tokenizer(checkpoint, "--encoder")
        self._network = load_pretrained(checkpoint, AutoModel, "--encoder", device, threads)
        self._first, self._last = special_ends(self._tokenizer)
        window = min(MAX_TOKENS, window_of(checkpoint, self._tokenizer))
        self._room = window - len(self._first) - len(self._last)
        self._budget = BATCH_TOKENS[device]
        self._sums: dict[Window, NDArray[np.float32]] = {}
        self._lock = threading.Lock()

    def distances(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """One minus the cosine, rounded so that the shape of a batch hardly ever shows."""
        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        with self._lock:
            vectors = dict(zip(texts, self._embed(texts), strict=True))
        return [max(0.0, round(1 - float(vectors[a] @ vectors[b]), 4)) for a, b in pairs]

    def _embed(self, texts: Sequence[str]) -> list[NDArray[np.float64]]:
        if len(self._sums) > _CACHED_WINDOWS:
            self._sums.clear()
        cut = [self._windows(ids) for ids in bare_ids(self._tokenizer, texts)]
        self._add(list(dict.fromkeys(w for some in cut for w in some if w not in self._sums)))
        sums = [np.array([self._sums[w] for w in some], np.float64).sum(0) for some in cut]
        return [np.asarray(one / np.linalg.norm(one)) for one in sums]

    def _windows(self, ids: list[int]) -> list[Window]:
        # A tokenizer that adds no special token leaves nothing of an empty text.
        return [
            (*self._first, *ids[start : start + self._room], *self._last) or (0,)
            for start in range(0, len(ids) or 1, self._room)
        ]

    def _add(self, windows: list[Window]) -> None:
        import torch

        for batch, inputs in padded_batches(windows, self._budget, self._network):
            with torch.inference_mode():
                hidden = self._network(**inputs).last_hidden_state
                sums = (hidden * inputs["attention_mask"][..., None]).sum(1).cpu().numpy()
            self._sums.update(zip((windows[at] for at in batch), sums, strict=True))
