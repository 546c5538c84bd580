"""Loading the weights, and sizing the batch to the memory that is left."""

import logging
from collections.abc import Sequence
from typing import Any

import psutil
import torch
import transformers

from evalray.errors import EvalrayError
from evalray.models.adapters import apply_adapter
from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import choose_dtype, has_bfloat16, read_weights
from evalray.models.sampling import Chooser
from evalray.models.settings import Device, ModelSettings
from evalray.models.tokenizer import Tokenizer
from evalray.models.torch_backend.attention import planned_attention, portable_plan
from evalray.models.torch_backend.batched import BatchedRunner, Budget, can_batch
from evalray.models.torch_backend.drafting import Drafting
from evalray.models.torch_backend.scheduler import TorchEngine
from evalray.models.torch_backend.stepwise import StepwiseRunner

logger = logging.getLogger(__name__)

_ATTENTION = "evalray"
# The costs of `Drafting`. A CPU's were measured, and are much the same in either precision. A GPU's
# are estimates: the quicker the arithmetic, the more a call's reading of memory counts.
_COSTS = {"cpu": (16, 0.4), "cuda": (200, 1.0)}
_CPU_CACHE_BYTES = 4 * 2**30
# Of the GPU memory that the weights leave; activations and logits need the rest.
_GPU_CACHE_SHARE = 0.75
# Weights that fill their share of a GPU still get this part of it again, so that rows are batched.
_LEAST_ROOM = 1 / 8


def start_engine(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    settings: ModelSettings,
    device: Device,
    threads: int | None,
) -> TorchEngine:
    if threads:
        torch.set_num_threads(threads)
    dtype = choose_dtype(settings.dtype, checkpoint.dtype, device)
    gpus = range(settings.tp_size if device == "cuda" else 0)
    # A judge in this process has a share of its own.
    others = [torch.cuda.memory_allocated(gpu) for gpu in gpus]
    model = load_network(checkpoint, dtype, device, settings)
    embeddings = model.get_input_embeddings().weight.shape[0]
    room = _cache_bytes(settings, others)
    runner = (
        _batched(model, settings, room, bool(gpus))
        if can_batch(model)
        else StepwiseRunner(model, room)
    )
    if gpus and isinstance(runner, StepwiseRunner):
        logger.warning(
            "The torch back end cannot batch '%s', so it runs one row at a time and leaves most "
            "of the GPU idle. vLLM batches more kinds of model.",
            checkpoint.name,
        )
    facts = {"backend": "torch", "device": device, "dtype": dtype}
    facts["path"] = "batched" if isinstance(runner, BatchedRunner) else "stepwise"
    length = settings.max_model_len or checkpoint.context_length
    chooser = Chooser(tokenizer.size, tokenizer.end_ids)

    def encode(text: str) -> list[int]:
        return [token for token in tokenizer.encode_texts([text])[0] if token < embeddings]

    costs = _COSTS[device]
    drafting = Drafting(encode, *costs) if settings.drafting and runner.can_take_back else None
    return TorchEngine(runner, chooser, embeddings, length, facts, drafting)


def load_network(
    checkpoint: Checkpoint, dtype: str, device: Device, settings: ModelSettings
) -> Any:
    seq2seq = checkpoint.is_encoder_decoder
    kind: Any = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    placement = _gpu_placement(settings) if device == "cuda" else {}
    try:
        model = read_weights(checkpoint, kind, "--model", dtype, **placement)
    except torch.OutOfMemoryError:
        raise _too_large(checkpoint, dtype, settings) from None
    if device == "cuda" and any(weight.device.type != "cuda" for weight in model.parameters()):
        raise _too_large(checkpoint, dtype, settings)
    if checkpoint.adapter:
        model = apply_adapter(model, checkpoint)
    return model.eval().requires_grad_(False)


def _too_large(checkpoint: Checkpoint, dtype: str, settings: ModelSettings) -> EvalrayError:
    # On one GPU, the share does not limit the weights.
    advice = "Raise --tp-size." if settings.tp_size == 1 else "Raise --tp-size or --gpu-mem."
    if dtype == "float32" and has_bfloat16("cuda"):
        advice += " Or use --dtype bfloat16."
    elif dtype == "float32":
        advice += " Or use --dtype float16, in which some models overflow; this GPU lacks bfloat16."
    return EvalrayError(
        f"The model '{checkpoint.name}' does not fit in GPU memory in {dtype}. {advice}"
    )


def _gpu_placement(settings: ModelSettings) -> dict[str, Any]:
    if settings.tp_size == 1:
        return {"device_map": {"": 0}}
    memory = {gpu: min(_gpu_memory(gpu, settings.gpu_mem)) for gpu in range(settings.tp_size)}
    return {"device_map": "balanced", "max_memory": memory}


def _gpu_memory(gpu: int, share: float) -> tuple[int, int]:
    """The bytes that torch can still allocate, and the bytes in a share."""
    free, total = torch.cuda.mem_get_info(gpu)
    unused = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return free + unused, int(total * share)


def _gpu_room(gpu: int, share: float, others: int) -> float:
    """The bytes that the weights leave of their share."""
    free, own = _gpu_memory(gpu, share)
    weights = torch.cuda.memory_allocated(gpu) - others
    return min(free, max(own - weights, own * _LEAST_ROOM))


def _cache_bytes(settings: ModelSettings, others: Sequence[int]) -> int:
    """`others` has, for each of the model's GPUs, the bytes that were in use before it loaded."""
    if not others:
        return int(min(_CPU_CACHE_BYTES, psutil.virtual_memory().available // 3))
    least = min(_gpu_room(gpu, settings.gpu_mem, used) for gpu, used in enumerate(others))
    return int(least * settings.tp_size * _GPU_CACHE_SHARE)


def _batched(model: Any, settings: ModelSettings, room: int, on_gpu: bool) -> BatchedRunner:
    transformers.AttentionInterface.register(_ATTENTION, planned_attention)
    config, dtype = model.config.get_text_config(), model.dtype
    model.set_attn_implementation(
        _ATTENTION if config is model.config else {"text_config": _ATTENTION}
    )
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * heads * size * dtype.itemsize
    if on_gpu:
        budget = Budget(room // token_bytes, settings.batch_size or 256, read_tokens=8192)
        return BatchedRunner(model, budget, portable_plan)

    from evalray.models.torch_backend.cpu_attention import KernelPlan, kernel_suits
    from evalray.models.torch_backend.packed_linear import pack_linear_layers

    pack_linear_layers(model, dtype)
    budget = Budget(room // token_bytes, settings.batch_size or 128, read_tokens=1024)
    return BatchedRunner(model, budget, KernelPlan if kernel_suits(size, dtype) else portable_plan)
