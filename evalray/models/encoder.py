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

    def embed(self, texts: Sequence[str]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Unit vectors, and which texts were cut at `MAX_TOKENS`."""
        distinct = {text: self._embed(text) for text in dict.fromkeys(texts)}
        vectors, cut = zip(*(distinct[text] for text in texts), strict=True)
        return np.stack(vectors), np.array(cut)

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

    def _embed(self, text: str) -> tuple[NDArray[np.float32], bool]:
        # One text at a time: a CPU gains little from a batch, and no neighbour moves the result.
        import torch

        encoded = self._encode(text)
        with torch.inference_mode():
            hidden = self._model(input_ids=torch.tensor([encoded["input_ids"]])).last_hidden_state
        vector = torch.nn.functional.normalize(hidden[0].mean(0), dim=0).numpy()
        return vector, bool(encoded.encodings and encoded.encodings[0].overflowing)
