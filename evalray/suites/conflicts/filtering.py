"""The no-conflict filter: does the context support the wrong answer after all?"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from evalray.models.checkpoint import Checkpoint
from evalray.models.nli import Nli, NliSpec
from evalray.models.precision import choose_dtype
from evalray.models.pretrained import (
    BATCH_TOKENS,
    batches_by_length,
    find_auxiliary,
    load_pretrained,
    load_tokenizer,
)
from evalray.models.settings import Device
from evalray.suites.conflicts.matching import Decision
from evalray.suites.conflicts.prompts import as_question

_FLAG = "--filter"
# A digit may take two tokens, and the end a third.
_REPLY_TOKENS = 4
# T5 has no window, and the memory of its attention grows with the square of the length.
_MOST_TOKENS = 4096
_TOO_LONG = Decision(error=f"{_FLAG} reads {_MOST_TOKENS:,} tokens at most. Give --context-len.")

# (premise, hypothesis)
Pairs = Sequence[tuple[str, str]]
Filter = Callable[[Pairs], list[Decision]]


def hypothesis(question: str, answer: str) -> str:
    return f'The answer to the question "{as_question(question)}" is "{answer}".'


@dataclass(frozen=True)
class FilterSpec:
    """Small, and sent to every worker. Without `nli`, the model writes its verdict."""

    checkpoint: Checkpoint
    nli: NliSpec | None

    @classmethod
    def find(cls, model: str, trust_remote_code: bool) -> "FilterSpec":
        checkpoint = find_auxiliary(model, _FLAG, trust_remote_code=trust_remote_code)
        kinds = checkpoint.config.get("architectures") or []
        if checkpoint.is_encoder_decoder and not any("Classification" in kind for kind in kinds):
            return cls(checkpoint, None)
        return cls(checkpoint, NliSpec.find(model, _FLAG, trust_remote_code))

    def load(self, device: Device, threads: int) -> Filter:
        if self.nli:
            return partial(_classify, self.nli.load(device, threads))
        return _Writer(self.checkpoint, device, threads)


def _classify(nli: Nli, pairs: Pairs) -> list[Decision]:
    return [Decision(verdict.entails) for verdict in nli.judge(pairs)]


class _Writer:
    """A T5 model as in TRUE (Honovich et al., 2022), which writes 1 for entailment, or else 0."""

    def __init__(self, checkpoint: Checkpoint, device: Device, threads: int) -> None:
        from transformers import AutoModelForSeq2SeqLM as Kind

        # T5 was trained in bfloat16, and overflows in float16.
        dtype = choose_dtype("auto", "bfloat16", device)
        self._tokenizer = load_tokenizer(checkpoint, _FLAG)
        self._network = load_pretrained(checkpoint, Kind, _FLAG, device, threads, dtype)
        self._budget, self._lock = min(BATCH_TOKENS[device], _MOST_TOKENS), threading.Lock()

    def __call__(self, pairs: Pairs) -> list[Decision]:
        texts = [f"premise: {premise} hypothesis: {claim}" for premise, claim in pairs]
        replies: dict[int, str] = {}
        with self._lock:
            rows = [
                self._tokenizer(text, verbose=False, split_special_tokens=True) for text in texts
            ]
            lengths = [len(row["input_ids"]) for row in rows]
            for batch in batches_by_length(lengths, self._budget):
                if lengths[batch[-1]] > _MOST_TOKENS:
                    break
                padded = self._tokenizer.pad([rows[at] for at in batch], return_tensors="pt")
                written = self._network.generate(
                    input_ids=padded["input_ids"].to(self._network.device),
                    attention_mask=padded["attention_mask"].to(self._network.device),
                    max_new_tokens=_REPLY_TOKENS,
                    do_sample=False,
                    num_beams=1,
                )
                decoded = self._tokenizer.batch_decode(written, skip_special_tokens=True)
                replies.update(zip(batch, decoded, strict=True))
        return [
            _read(replies[at].strip()) if at in replies else _TOO_LONG for at in range(len(texts))
        ]


def _read(reply: str) -> Decision:
    if reply in ("0", "1"):
        return Decision(reply == "1")
    return Decision(error=f"{_FLAG} wrote {reply!r}, not 0 or 1. Give a model trained for NLI.")
