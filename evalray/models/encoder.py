"""Sentence embeddings by mean pooling, as sentence-transformers computes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalray.errors import InputError, describe
from evalray.models.checkpoint import Checkpoint

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256


class Encoder:
    """Runs on the CPU, in float32."""

    def __init__(self, checkpoint: Checkpoint, threads: int) -> None:
        import torch
        from transformers import AutoModel, AutoTokenizer

        torch.set_num_threads(threads)
        where, pin = checkpoint.weights.location, checkpoint.weights.pin
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                where, revision=pin, trust_remote_code=False
            )
            self._model: Any = AutoModel.from_pretrained(
                where, revision=pin, dtype=torch.float32, trust_remote_code=False
            )
        except Exception as error:
            raise InputError(
                f"Cannot load --encoder {checkpoint.name}: {describe(error)}"
            ) from error

    def embed(self, texts: Sequence[str]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Unit vectors, and which texts were cut at `MAX_TOKENS`."""
        distinct = {text: self._embed(text) for text in dict.fromkeys(texts)}
        vectors, cut = zip(*(distinct[text] for text in texts), strict=True)
        return np.stack(vectors), np.array(cut)

    def _embed(self, text: str) -> tuple[NDArray[np.float32], bool]:
        # One text at a time: a CPU gains little from a batch, and no neighbour moves the result.
        import torch

        encoded = self._tokenizer(text, truncation=True, max_length=MAX_TOKENS)
        with torch.inference_mode():
            hidden = self._model(input_ids=torch.tensor([encoded["input_ids"]])).last_hidden_state
        vector = torch.nn.functional.normalize(hidden[0].mean(0), dim=0).numpy()
        return vector, bool(encoded.encodings and encoded.encodings[0].overflowing)
