"""Finding, loading and batching a transformers model. Errors name the flag that gave it."""

from collections.abc import Iterator, Sequence
from typing import Any

from evalray.errors import EvalrayError, InputError, describe
from evalray.models.checkpoint import Checkpoint, find_checkpoint
from evalray.models.precision import choose_dtype
from evalray.models.settings import Device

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


def read_weights(
    checkpoint: Checkpoint,
    auto_class: Any,
    flag: str,
    dtype: str,
    unused: tuple[str, ...] = (),
    **options: Any,
) -> Any:
    """A weight may be missing only if its name starts with one of `unused`."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        network, found = auto_class.from_pretrained(
            checkpoint.weights.location,
            dtype=getattr(torch, dtype),
            output_loading_info=True,
            **_source(checkpoint),
            **options,
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(f"{flag}: cannot load '{checkpoint.name}': {describe(error)}") from error
    # transformers fills missing weights with random numbers, whose outputs look like real ones.
    if missing := sorted(name for name in found["missing_keys"] if not name.startswith(unused)):
        raise InputError(
            f"{flag}: '{checkpoint.name}' lacks {len(missing)} weights that this job needs, such "
            f"as {missing[0]}. Give a checkpoint that was trained for it."
        )
    return network


def load_pretrained(
    checkpoint: Checkpoint,
    auto_class: Any,
    flag: str,
    device: Device,
    threads: int | None,
    dtype: str = "float32",
    **options: Any,
) -> Any:
    """A small model, whole on one device and frozen. `options` go to `read_weights`."""
    import torch

    if threads:
        torch.set_num_threads(threads)
    dtype = choose_dtype(dtype, checkpoint.dtype, device)
    try:
        network = read_weights(checkpoint, auto_class, flag, dtype, **options)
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


def padded_batches(
    rows: Sequence[Sequence[int]], budget: int, network: Any
) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Each batch's places among the rows, and its inputs on the network's device."""
    import torch

    pad = getattr(network.config, "pad_token_id", None) or 0
    for batch in batches_by_length([len(row) for row in rows], budget):
        lengths = torch.tensor([len(rows[at]) for at in batch])
        width = int(lengths.max())
        ids = torch.tensor([[*rows[at], *[pad] * (width - len(rows[at]))] for at in batch])
        mask = (torch.arange(width) < lengths[:, None]).long()
        device = network.device
        yield batch, {"input_ids": ids.to(device), "attention_mask": mask.to(device)}
