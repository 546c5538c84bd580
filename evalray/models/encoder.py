"""Sentence embeddings by mean pooling, as sentence-transformers computes them."""

import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import load_pretrained, load_tokenizer

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256
_LAST_SPACE = re.compile(r"\s(?=\S*$)")


class Encoder:
    """Runs on the CPU, in float32."""

    def __init__(self, checkpoint: Checkpoint, threads: int | None) -> None:
        from transformers import AutoModel

        # Encoding sets flags on the shared Rust tokenizer.
        self._lock = threading.Lock()
        self._tokenizer = load_tokenizer(checkpoint, "--encoder")
        self._model = load_pretrained(
            checkpoint, AutoModel, "--encoder", "cpu", threads, unused=("pooler.",)
        )

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Unit vectors of the texts' first `MAX_TOKENS` word pieces."""
        distinct = {text: _unit(self._pooled(text)) for text in dict.fromkeys(texts)}
        return np.stack([distinct[text] for text in texts])

    def similarities(
        self, firsts: Sequence[str], seconds: Sequence[str], whole: bool = True
    ) -> NDArray[np.float32]:
        """The cosine of each pair. Unless `whole`, each text is cut at `MAX_TOKENS`."""
        vectors = {}
        for text in dict.fromkeys([*firsts, *seconds]):
            # The passages' sums add up to a mean over all the text's word pieces.
            passages = (whole and self.cut(text)) or [text]
            vectors[text] = _unit(np.sum([self._pooled(one) for one in passages], axis=0))
        cosines = [vectors[a] @ vectors[b] for a, b in zip(firsts, seconds, strict=True)]
        return np.clip(np.array(cosines, np.float32), -1, 1)

    def is_cut(self, text: str) -> bool:
        encodings = self._encode(text).encodings
        return bool(encodings and encodings[0].overflowing)

    def cut(self, text: str) -> list[str]:
        """Passages that `embed` reads whole. They join to the text, and break between words."""
        passages, start = [], 0
        while start < len(text):
            passages.append(self._first_passage(text[start : start + 16 * MAX_TOKENS]))
            start += len(passages[-1])
        return [passage for passage in passages if passage.strip()]

    def _first_passage(self, text: str) -> str:
        # Again after each cut, since a tokenizer may spend more tokens on a word that was split.
        while (encoded := self._encode(text)).encodings and encoded.encodings[0].overflowing:
            end = min(max(end for _, end in encoded.encodings[0].offsets), len(text) - 1)
            space = _LAST_SPACE.search(text, end // 2, end)
            text = text[: space.end() if space else end]
        return text

    def _encode(self, text: str) -> Any:
        with self._lock:
            return self._tokenizer(text, truncation=True, max_length=MAX_TOKENS)

    def _pooled(self, text: str) -> NDArray[np.float32]:
        # One text at a time: a CPU gains little from a batch, and no neighbour moves the result.
        import torch

        ids = torch.tensor([self._encode(text)["input_ids"]])
        with torch.inference_mode():
            total: NDArray[np.float32] = (
                self._model(input_ids=ids).last_hidden_state[0].sum(0).numpy()
            )
        return total


def _unit(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    return (vector / max(float(np.linalg.norm(vector)), 1e-12)).astype(np.float32)
