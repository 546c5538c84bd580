"""Hugging Face sequence classifiers, and the loading and batching that other small models share."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalray.errors import EvalrayError, InputError, describe
from evalray.models.checkpoint import Checkpoint, find_checkpoint
from evalray.models.precision import choose_dtype
from evalray.models.settings import Device

Encoding = Mapping[str, Sequence[int]]

# Tokens in a batch, padding included. A CPU is fastest while the activations stay in its cache.
BATCH_TOKENS: dict[Device, int] = {"cpu": 1024, "cuda": 16384}
_USUAL_WINDOW = 512
# A tokenizer that declares no limit gives a huge number instead.
_NO_LIMIT = 10**6


def batches_by_length(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Positions of rows of similar length, within `budget` tokens once padded, or alone."""
    batch: list[int] = []
    for at in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[at] > budget:
            yield batch
            batch = []
        batch.append(at)
    if batch:
        yield batch


def find_auxiliary(
    model: str, flag: str, revision: str | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    """`find_checkpoint`, with errors that name the flag which gave the model."""
    try:
        checkpoint = find_checkpoint(model, revision, trust_remote_code)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
    if checkpoint.adapter:
        raise InputError(f"{flag}: '{model}' is an adapter. Merge it into a folder, and name that.")
    return checkpoint


def load_tokenizer(checkpoint: Checkpoint, flag: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(checkpoint.weights.location, **_source(checkpoint))
    except Exception as error:
        raise InputError(
            f"{flag}: cannot load the tokenizer of '{checkpoint.name}': {describe(error)}"
        ) from error


def load_pretrained(
    checkpoint: Checkpoint,
    auto_class: Any,
    flag: str,
    device: Device,
    threads: int | None,
    dtype: str = "float32",
    **options: Any,
) -> Any:
    """`options` go to `from_pretrained`."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    if threads:
        torch.set_num_threads(threads)
    try:
        network, found = auto_class.from_pretrained(
            checkpoint.weights.location,
            dtype=getattr(torch, choose_dtype(dtype, checkpoint.dtype, device)),
            output_loading_info=True,
            **_source(checkpoint),
            **options,
        )
    except Exception as error:
        raise InputError(f"{flag}: cannot load '{checkpoint.name}': {describe(error)}") from error
    # transformers fills missing weights with random numbers, whose outputs look like real ones.
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"{flag}: '{checkpoint.name}' lacks {len(missing)} weights that this job needs, such "
            f"as {missing[0]}. Give a checkpoint that was trained for it."
        )
    try:
        return network.to(device).eval().requires_grad_(False)
    except torch.OutOfMemoryError:
        raise EvalrayError(
            f"{flag}: '{checkpoint.name}' does not fit in the GPU memory that is left. "
            "Lower --gpu-mem, or choose a smaller model."
        ) from None


def window_of(checkpoint: Checkpoint, tokenizer: Any) -> int:
    """The most tokens that the model reads, special ones included."""
    declared, positions = tokenizer.model_max_length, checkpoint.context_length
    if positions and checkpoint.config.get("model_type", "").endswith(("roberta", "longformer")):
        # These count positions from just after the padding id.
        positions -= checkpoint.config.get("pad_token_id", 1) + 1
    limits = [limit for limit in (declared, positions) if limit and limit < _NO_LIMIT]
    return int(min(limits, default=_USUAL_WINDOW))


def _source(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"revision": checkpoint.weights.pin, "trust_remote_code": checkpoint.trust_remote_code}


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
