"""An encoder-decoder model that writes short texts, and weighs given ones."""

import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from evalray.hashing import keyed_uniform
from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import (
    BATCH_TOKENS,
    load_pretrained,
    load_tokenizer,
    padded_batches,
    window_of,
)
from evalray.suites.selfcheck.scorers.base import ModelCache

if TYPE_CHECKING:
    from torch import Tensor

# transformers' usual sampling: at temperature 1, among this many tokens.
_TOP_K = 50
# T5's positions are relative, so it reads past its usual window, at a cost that grows fast.
_LONGEST_INPUT = 4096


class _Draw:
    """Makes the greedy choice a sample, which depends on the row's seed and not on its batch."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds

    def __call__(self, ids: "Tensor", logits: "Tensor") -> "Tensor":
        top = logits.topk(min(_TOP_K, logits.shape[1]))
        steps = [ids.shape[1]] * len(self._seeds)
        uniform = keyed_uniform(self._seeds, steps, top.indices.cpu().numpy(), "mqag")
        noisy = top.values - logits.new_tensor(np.log(-np.log(uniform)))
        return logits.new_full(logits.shape, -np.inf).scatter(1, top.indices, noisy)


class Seq2Seq:
    def __init__(self, checkpoint: Checkpoint, flag: str, shelf: ModelCache) -> None:
        from transformers import AutoModelForSeq2SeqLM

        self._tokenizer = tokenizer = load_tokenizer(checkpoint, flag)
        self._network = load_pretrained(
            checkpoint, AutoModelForSeq2SeqLM, flag, shelf.device, shelf.threads
        )
        self._budget, self._lock = BATCH_TOKENS[shelf.device], threading.Lock()
        self._limit = checkpoint.config.get("max_position_embeddings") or _LONGEST_INPUT
        self._pad: int = self._network.config.pad_token_id
        self.window = window_of(checkpoint, tokenizer)
        # Only models that were trained to write several parts have one.
        has_own = tokenizer.sep_token not in (None, tokenizer.eos_token)
        self.separator: str | None = tokenizer.sep_token if has_own else None

    def count(self, text: str) -> int:
        with self._lock:
            return len(self._tokenizer(text, verbose=False)["input_ids"])

    def write(
        self, texts: Sequence[str], most: int, seeds: Sequence[int] | None = None, beams: int = 1
    ) -> list[str]:
        """Sampled if there are seeds. Separators and sentinels are kept."""
        import torch

        ends = {self._pad, self._tokenizer.eos_token_id, self._tokenizer.bos_token_id}
        written: dict[int, str] = {}
        with self._lock, torch.inference_mode():
            for batch, inputs in self._batches(texts):
                rows = self._network.generate(
                    **inputs,
                    max_new_tokens=most,
                    do_sample=False,
                    num_beams=beams,
                    logits_processor=[_Draw([seeds[at] for at in batch])] if seeds else None,
                )
                for at, row in zip(batch, rows.tolist(), strict=True):
                    kept = [token for token in row[1:] if token not in ends]
                    written[at] = self._tokenizer.decode(kept).strip()
        return [written[at] for at in range(len(texts))]

    def choose(self, texts: Sequence[str], options: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """For each text, the probability of each of its options as the reply, among those."""
        import torch

        chosen: dict[int, np.ndarray] = {}
        with self._lock, torch.inference_mode():
            for batch, inputs in self._batches(texts):
                hidden = self._network.get_encoder()(**inputs).last_hidden_state
                for row, at in enumerate(batch):
                    own = hidden[row, : int(inputs["attention_mask"][row].sum())]
                    chosen[at] = self._weigh(own, options[at]).double().softmax(0).cpu().numpy()
        return [chosen[at] for at in range(len(texts))]

    def _weigh(self, hidden: "Tensor", options: Sequence[str]) -> "Tensor":
        labels = self._padded(self._encode(options), -100)
        logits = self._network(
            encoder_outputs=(hidden.expand(len(options), -1, -1),),
            decoder_input_ids=self._network.prepare_decoder_input_ids_from_labels(labels),
            use_cache=False,
        ).logits
        logprobs = logits.float().log_softmax(2).gather(2, labels.clamp(min=0)[..., None])[..., 0]
        total: Tensor = logprobs.where(labels >= 0, 0).sum(1)
        return total

    def _batches(self, texts: Sequence[str]) -> Iterator[tuple[list[int], dict[str, Any]]]:
        return padded_batches(self._encode(texts) if texts else [], self._budget, self._network)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._tokenizer(list(texts), truncation=True, max_length=self._limit)
        return list(encoded["input_ids"])

    def _padded(self, rows: Sequence[list[int]], filler: int) -> "Tensor":
        import torch

        width = max(map(len, rows))
        padded = [row + [filler] * (width - len(row)) for row in rows]
        return torch.tensor(padded, device=self._network.device)
