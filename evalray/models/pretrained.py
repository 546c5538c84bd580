"""Finding, loading and batching a transformers model. Errors name the flag that gave it."""

from collections.abc import Iterator, Sequence
from typing import Any

from evalray.errors import EvalrayError, InputError
from evalray.models.adapters import saved_shapes
from evalray.models.checkpoint import Checkpoint, find_checkpoint
from evalray.models.hub import whole_cause
from evalray.models.settings import Device
from evalray.models.validation import check_head, needed_leftovers

# Tokens in a batch, padding included. A CPU is fastest while the activations stay in its cache.
BATCH_TOKENS: dict[Device, int] = {"cpu": 1024, "cuda": 16384}
_USUAL_WINDOW = 512
# A tokenizer that declares no limit gives a huge number instead.
_NO_LIMIT = 10**6
_UNQUANTISED = "Give the model that it was made from, or run a language model with --backend vllm."


def choose_dtype(asked: str, checkpoint_dtype: str, device: str) -> str:
    """`auto` keeps the checkpoint's precision, unless the hardware would only emulate it."""
    if asked != "auto":
        return asked
    if checkpoint_dtype == "bfloat16" and has_bfloat16(device):
        return "bfloat16"
    # Never float16 in place of bfloat16: its small range overflows in models not trained for it.
    return "float16" if checkpoint_dtype == "float16" and device == "cuda" else "float32"


def has_bfloat16(device: str) -> bool:
    import torch

    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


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


def find_auxiliary(
    model: str,
    flag: str,
    revision: str | None = None,
    trust_remote_code: bool = False,
    job: str = "",
) -> Checkpoint:
    """`find_checkpoint`, with errors that name the flag which gave the model.

    With a `job`, such as "MaskedLM", a model that was trained for another is refused at once.
    """
    try:
        checkpoint = find_checkpoint(model, revision, trust_remote_code)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
    _refuse_adapter(checkpoint, flag)
    check_head(checkpoint, job, flag)
    return checkpoint


def _refuse_adapter(checkpoint: Checkpoint, flag: str) -> None:
    if checkpoint.adapter:
        raise InputError(
            f"{flag}: '{checkpoint.name}' is an adapter. Merge it into a folder, and name that."
        )


def load_tokenizer(checkpoint: Checkpoint, flag: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(checkpoint.weights.location, **_source(checkpoint))
    except Exception as error:
        raise InputError(
            f"{flag}: cannot load the tokenizer of '{checkpoint.name}': {whole_cause(error)}"
        ) from error


def read_weights(
    checkpoint: Checkpoint,
    auto_class: Any,
    flag: str,
    dtype: str,
    unused: tuple[str, ...] = (),
    **options: Any,
) -> Any:
    """The model as it was saved, or a refusal. Only weights under `unused` may be missing."""
    import torch
    import transformers

    job = auto_class.__name__.removeprefix("AutoModelFor")
    check_head(checkpoint, job, flag)
    if job == "CausalLM" and _needs_multimodal_class(checkpoint):
        auto_class = transformers.AutoModelForMultimodalLM
    transformers.logging.disable_progress_bar()
    # Every network is read here. Recent GPUs would get cuDNN's attention, which makes a new plan
    # for each shape, and the shape changes with every step and every batch.
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        network, found = auto_class.from_pretrained(
            checkpoint.weights.location,
            dtype=getattr(torch, dtype),
            output_loading_info=True,
            # Its own error names no weight.
            ignore_mismatched_sizes=True,
            **_source(checkpoint),
            **options,
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        advice = "Check that its files are whole, and that this transformers knows its type."
        raise InputError(
            f"{flag}: cannot load '{checkpoint.name}' ({whole_cause(error)}). "
            f"{_UNQUANTISED if checkpoint.is_quantised else advice}"
        ) from error
    if problem := _not_as_saved(network, found, checkpoint, job, unused):
        raise InputError(f"{flag}: '{checkpoint.name}' {problem}")
    return network


def _needs_multimodal_class(checkpoint: Checkpoint) -> bool:
    """Given text alone, a multimodal model runs its text model."""
    from transformers.models.auto import modeling_auto as classes

    kind = checkpoint.config.get("model_type")
    own_code = checkpoint.config.get("auto_map", ()) if checkpoint.trust_remote_code else ()
    if (
        kind not in classes.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
        or "AutoModelForCausalLM" in own_code
    ):
        return False
    # An adapter's names show which class it was trained on.
    adapted = saved_shapes(checkpoint) if checkpoint.adapter else ()
    has_text_class = kind in classes.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return not has_text_class or any(".language_model." in name for name in adapted)


def _not_as_saved(
    network: Any, found: dict[str, Any], checkpoint: Checkpoint, job: str, unused: tuple[str, ...]
) -> str | None:
    """transformers makes up what is missing and drops what is left over, with a warning at most."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING
    from transformers.quantizers.auto import AutoHfQuantizer

    is_whole = job == "CausalLM" and "text_config" not in checkpoint.config
    is_masked = type(network.config) in MODEL_FOR_MASKED_LM_MAPPING
    if job == "CausalLM" and is_masked and not checkpoint.config.get("is_decoder"):
        return "is a model whose tokens see those after them. Give a causal language model."
    missing = sorted(name for name in found["missing_keys"] if not name.startswith(unused))
    leftovers = needed_leftovers(found["unexpected_keys"], network, checkpoint, is_whole)
    misshapen = sorted(found["mismatched_keys"])
    declared = checkpoint.quantization_config
    mend = "Check that its config.json is the one that was saved with these weights."
    if misshapen:
        name, saved, wanted = misshapen[0]
        problem = f"holds {name} in the shape {list(saved)}, and its config asks for {list(wanted)}"
    elif missing:
        problem = f"lacks {len(missing)} weights that this job needs, such as {missing[0]}"
        mend = "Give a checkpoint that was trained for it."
    elif leftovers:
        problem = f"holds {len(leftovers)} weights that would go unused, such as {leftovers[0]}"
    elif declared and not AutoHfQuantizer.supports_quant_method(declared):
        problem = f"names the method {declared['quant_method']}"
    else:
        return None
    if checkpoint.is_quantised or any("scale" in name for name in leftovers):
        return (
            f"is quantised in a way that transformers does not apply: it {problem}. {_UNQUANTISED}"
        )
    return f"{problem}. {mend}"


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

    _refuse_adapter(checkpoint, flag)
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
