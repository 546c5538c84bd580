"""The words that a masked language model puts in a gap."""

import threading
from collections.abc import Sequence
from typing import Any

from evalray.errors import InputError
from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import (
    BATCH_TOKENS,
    load_pretrained,
    load_tokenizer,
    padded_batches,
    window_of,
)
from evalray.models.settings import Device
from evalray.suites.robustness.dimensions.tokens import bare_ids, special_ends

TOP = 10


class MaskedLM:
    def __init__(self, checkpoint: Checkpoint, device: Device, threads: int | None) -> None:
        from transformers import AutoModelForMaskedLM as Kind

        self._tokenizer = load_tokenizer(checkpoint, "--masked-lm")
        if self._tokenizer.mask_token_id is None:
            raise InputError(
                f"--masked-lm {checkpoint.name} has no mask token. "
                "Use a model such as google-bert/bert-base-uncased."
            )
        self._network = load_pretrained(checkpoint, Kind, "--masked-lm", device, threads)
        self._first, self._last = special_ends(self._tokenizer)
        room = window_of(checkpoint, self._tokenizer) - len(self._first) - len(self._last) - 1
        self._side = room // 2
        self._budget = BATCH_TOKENS[device]
        self._lock = threading.Lock()

    def fill(self, gaps: Sequence[tuple[str, str]]) -> list[list[str]]:
        """For each text before and after a gap, the whole words among the likeliest tokens."""
        with self._lock:
            # The space before a word belongs to its token, where a vocabulary keeps spaces.
            lefts = bare_ids(self._tokenizer, [before.rstrip() for before, _ in gaps])
            rights = bare_ids(self._tokenizer, [after for _, after in gaps])
            heads = [self._first + left[-self._side :] for left in lefts]
            rows = [
                [*head, self._tokenizer.mask_token_id, *right[: self._side], *self._last]
                for head, right in zip(heads, rights, strict=True)
            ]
            found: list[list[str]] = [[] for _ in gaps]
            for batch, inputs in padded_batches(rows, self._budget, self._network):
                likeliest = self._likeliest(inputs, [len(heads[at]) for at in batch])
                for at, ids in zip(batch, likeliest, strict=True):
                    words = (self._word(one, gaps[at][0][-1:].isspace()) for one in ids)
                    found[at] = [word for word in words if word]
        return found

    def _likeliest(self, inputs: dict[str, Any], places: list[int]) -> list[list[int]]:
        import torch

        gaps = (list(range(len(places))), places)
        # Projecting every position onto the vocabulary would add a quarter to the time.
        hook = self._network.get_output_embeddings().register_forward_pre_hook(
            lambda _, given: given[0][gaps]
        )
        with hook, torch.inference_mode():
            logits = self._network(**inputs).logits
        # Some heads use the projection's weights without calling it.
        logits = logits[gaps] if logits.ndim == 3 else logits
        ids: list[list[int]] = logits[:, : len(self._tokenizer)].topk(TOP).indices.tolist()
        return ids

    def _word(self, token: int, follows_space: bool) -> str | None:
        word: str = self._tokenizer.decode([token]).strip()
        in_text = self._tokenizer.decode([self._tokenizer.mask_token_id, token])
        is_piece = follows_space and not in_text.endswith(f" {word}")
        is_letter = len(word) == 1 and word.lower() not in "ai"
        return word if word.isalpha() and not is_piece and not is_letter else None
