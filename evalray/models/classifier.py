"""Hugging Face sequence classifiers."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalray.errors import EvalrayError
from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import (
    BATCH_TOKENS,
    batches_by_length,
    find_auxiliary,
    load_pretrained,
    load_tokenizer,
    window_of,
)
from evalray.models.settings import Device

Encoding = Mapping[str, Sequence[int]]


class Classifier:
    """A row's logits do not depend on its neighbours, rounding aside. Threads may share it."""

    def __init__(self, tokenizer: Any, network: Any, labels: tuple[str, ...], window: int) -> None:
        self.tokenizer, self.network, self.labels, self.window = tokenizer, network, labels, window
        self._budget = BATCH_TOKENS["cpu" if network.device.type == "cpu" else "cuda"]
        # A decoder finds a row's last token by the padding id. Without one it takes single rows.
        self._pad: int | None = network.config.get_text_config().pad_token_id
        # Encoding sets flags on the shared Rust tokenizer.
        self._encoding, self._computing = threading.Lock(), threading.Lock()

    def encode(self, *texts: Any, **options: Any) -> Any:
        """The tokenizer's own call, made safe for threads."""
        with self._encoding:
            return self.tokenizer(*texts, verbose=False, **options)

    def logits(
        self, texts: Sequence[str], pairs: Sequence[str] | None = None
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """[rows, classes], and the rows that lost the end of their longer text to the window."""
        if not texts:
            return self.logits_of([]), np.zeros(0, bool)
        sides = [list(side) for side in (texts, pairs) if side is not None]
        rows = _rows(self.encode(*sides))
        cut = np.array([len(row["input_ids"]) > self.window for row in rows])
        if long := np.flatnonzero(cut).tolist():
            again = [[side[at] for at in long] for side in sides]
            shortened = self.encode(*again, truncation=True, max_length=self.window)
            for at, row in zip(long, _rows(shortened), strict=True):
                rows[at] = row
        return self.logits_of(rows), cut

    def logits_of(self, encodings: Sequence[Encoding]) -> NDArray[np.float32]:
        """For rows of `input_ids`, and `token_type_ids` where needed, that fit the window."""
        places: dict[tuple[tuple[int, ...], ...], int] = {}
        order = [places.setdefault(_key(row), len(places)) for row in encodings]
        distinct = list(dict(zip(order, encodings, strict=True)).values())
        lengths = [len(row["input_ids"]) for row in distinct]
        logits = np.empty((len(distinct), len(self.labels)), np.float32)
        for batch in batches_by_length(lengths, 0 if self._pad is None else self._budget):
            logits[batch] = self._forward([distinct[at] for at in batch])
        if not np.isfinite(logits).all():
            raise EvalrayError("A classifier gave NaN or infinity. Use --dtype float32.")
        return logits[order]

    def _forward(self, rows: Sequence[Encoding]) -> NDArray[np.float32]:
        import torch

        # A tokenizer that adds no special token leaves nothing of an empty text.
        width = max(1, *(len(row["input_ids"]) for row in rows))
        inputs = {"input_ids": np.full((len(rows), width), self._pad or 0, np.int64)}
        if "token_type_ids" in rows[0]:
            inputs["token_type_ids"] = np.zeros((len(rows), width), np.int64)
        mask = np.zeros((len(rows), width), np.int64)
        for at, row in enumerate(rows):
            mask[at, : max(1, len(row["input_ids"]))] = 1
            for name, values in inputs.items():
                values[at, : len(row[name])] = row[name]
        tensors = {
            name: torch.from_numpy(values).to(self.network.device)
            for name, values in (inputs | {"attention_mask": mask}).items()
        }
        with self._computing, torch.inference_mode():
            logits: NDArray[np.float32] = self.network(**tensors).logits.float().cpu().numpy()
        return logits


def _rows(batch: Mapping[str, Sequence[Sequence[int]]]) -> list[Encoding]:
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def _key(row: Encoding) -> tuple[tuple[int, ...], ...]:
    return tuple(row["input_ids"]), tuple(row.get("token_type_ids", ()))


@dataclass(frozen=True)
class ClassifierSpec:
    """Small, and sent to every worker."""

    checkpoint: Checkpoint
    # The flag that named the model, for messages.
    flag: str

    @classmethod
    def find(
        cls, model: str, flag: str, revision: str | None = None, trust_remote_code: bool = False
    ) -> "ClassifierSpec":
        return cls(find_auxiliary(model, flag, revision, trust_remote_code), flag)

    @property
    def labels(self) -> tuple[str, ...]:
        """By output. A config that names none has LABEL_0 and so on."""
        config = self.checkpoint.config
        if names := config.get("id2label"):
            return tuple(str(names[key]) for key in sorted(names, key=int))
        return tuple(f"LABEL_{at}" for at in range(config.get("num_labels", 2)))

    def load(self, device: Device, threads: int | None, dtype: str = "float32") -> Classifier:
        from transformers import AutoModelForSequenceClassification as Kind

        tokenizer = load_tokenizer(self.checkpoint, self.flag)
        network = load_pretrained(self.checkpoint, Kind, self.flag, device, threads, dtype)
        return Classifier(tokenizer, network, self.labels, window_of(self.checkpoint, tokenizer))
