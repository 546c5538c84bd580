"""evalray's settings as vLLM's engine arguments, and the adapters and scores that vLLM allows."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalray.errors import InputError
from evalray.models.adapters import saved_shapes, weights_file
from evalray.models.checkpoint import Checkpoint
from evalray.models.settings import ModelSettings
from evalray.models.validation import is_harmless, layer_of

_FROM_THE_MODEL = "it comes from --model"
_IN_STEP = "evalray chooses one token at a time, in step with the engine"
_WHERE_SAFE = "evalray turns it on itself, for runs in which no row needs a logits processor"
_UNTOUCHED = "evalray needs the model's logits and its own choice of token unchanged"
_ONE_ACTOR = "an engine lives in one actor; use --tp-size and --workers"

# Argument: (the value that evalray relies on, why).
_FIXED: dict[str, tuple[Any, str]] = {
    "async_scheduling": (False, _WHERE_SAFE),
    "stream_interval": (1, _IN_STEP),
    "scheduling_policy": ("priority", "a second stream must be able to catch up with its first"),
    "enable_batch_sharded_sampling": (False, "it would part the two streams of a row"),
    "generation_config": ("vllm", "no decoding value may come from the checkpoint"),
    "logprobs_mode": ("raw_logprobs", "log-probabilities are reported raw"),
    "runner": ("generate", "the model has to generate"),
    "pipeline_parallel_size": (1, _ONE_ACTOR),
    "data_parallel_size": (1, _ONE_ACTOR),
    "nnodes": (1, _ONE_ACTOR),
}
_REFUSED = {
    "model": "use --model",
    "revision": "use --revision",
    "trust_remote_code": "use --trust-remote-code",
    "dtype": "use --dtype",
    "tensor_parallel_size": "use --tp-size",
    "gpu_memory_utilization": "use --gpu-mem",
    "max_model_len": "use --max-model-len",
    "max_num_seqs": "use --batch-size",
    "quantization": "use --quantization",
    "seed": "use --seed",
    "hf_token": "it would be stored with the run's settings; set HF_TOKEN",
    "enable_lora": "give the adapter as --model",
    "distributed_executor_backend": _ONE_ACTOR,
    "override_generation_config": "decoding values are evalray's own settings",
    "worker_extension_cls": "evalray has its own; subclass the worker and give worker_cls",
    "logits_processors": "write a takedown method and give it as --method",
    **dict.fromkeys(
        ("tokenizer", "tokenizer_revision", "code_revision", "model_weights", "hf_config_path"),
        _FROM_THE_MODEL,
    ),
    **dict.fromkeys(
        ("speculative_config", "spec_method", "spec_model", "spec_tokens"), _WHERE_SAFE
    ),
    "diffusion_config": _IN_STEP,
    **dict.fromkeys(("masked_token_ids", "watermark_config"), _UNTOUCHED),
}

# vLLM checks a whole draft for every row, whether or not it found a match. So drafts shrink as the
# batch grows, and a step reads at most 256 tokens, which cost a GPU little more than one does.
_LONGEST_DRAFT = 7
_NGRAM_DRAFTING = {
    "method": "ngram",
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 5,
    "num_speculative_tokens": _LONGEST_DRAFT,
    # (fewest rows, most rows, tokens). The last holds for all larger batches too.
    "num_speculative_tokens_per_batch_size": [
        (1, 32, _LONGEST_DRAFT),
        (33, 64, 3),
        (65, 128, 1),
        (129, 129, 0),
    ],
}

ADVICE = "Use --backend torch, or merge the adapter into its base model."
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_PLAIN_LORA = re.compile(r".*\.lora_[AB]\.weight")
# With any other start, such as PiSSA's, PEFT changes the base model as it loads the adapter.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "lora_ga")
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "arrow_config"),
    *("kasa_config", "layer_replication", "target_parameters", "trainable_token_indices"),
)

_MOST_TOP_K = 256
# Further tokens that are asked for, to see those that tie with the k-th.
_TIES = 18


def check_engine_args(settings: ModelSettings) -> dict[str, Any]:
    """The user's engine arguments, typed. Unknown names are found later, where vLLM is."""
    arguments = {
        key.lstrip("-").replace("-", "_"): _typed(value)
        for key, value in settings.engine_arg.items()
    }
    for key, value in arguments.items():
        if key in _REFUSED:
            raise InputError(f"--engine-arg {key} cannot be set: {_REFUSED[key]}.")
        if key in _FIXED and value != _FIXED[key][0]:
            fixed, why = _FIXED[key]
            raise InputError(
                f"--engine-arg {key} must stay {json.dumps(fixed)}: {why}. Leave it out."
            )
    return arguments


def engine_arguments(checkpoint: Checkpoint, settings: ModelSettings, dtype: str) -> dict[str, Any]:
    """For an engine that can serve any request."""
    weights, tokenizer = checkpoint.weights, checkpoint.tokenizer_source
    has_share = "gpu_mem" in settings.model_fields_set
    ours = {
        "model": weights.location,
        "revision": weights.pin,
        "tokenizer": tokenizer.location,
        "tokenizer_revision": tokenizer.pin,
        "trust_remote_code": checkpoint.trust_remote_code,
        "dtype": dtype,
        "quantization": settings.quantization,
        "tensor_parallel_size": settings.tp_size,
        # Left alone, vLLM would ask Ray for the GPUs that this actor already holds.
        "distributed_executor_backend": "mp" if settings.tp_size > 1 else "uni",
        # Without a share, vLLM takes all that it measures to be free.
        "gpu_memory_utilization": settings.gpu_mem if has_share else None,
        # -1 is as much of the model's own length as memory holds, and needs it to have one.
        "max_model_len": settings.max_model_len or (-1 if checkpoint.context_length else None),
        "max_num_seqs": settings.batch_size,
        "logits_processors": ["evalray.models.vllm_backend.processor:Processor"],
        "worker_extension_cls": "evalray.models.vllm_backend.worker.Extension",
        "language_model_only": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if checkpoint.text_config.get("sliding_window"):
        # By default such layers cache only a prompt's end, so the next turn reads the reply again.
        ours["prefix_cache_retention_interval"] = None
    fixed = {key: value for key, (value, _) in _FIXED.items()}
    return ours | check_engine_args(settings) | fixed


def without_processor(settings: ModelSettings, config: Any) -> dict[str, Any]:
    """What changes where every row bypasses the processor. `config` is of the engine with it."""
    model, limits = config.model_config, config.scheduler_config
    # A recurrent layer cannot simply forget a rejected draft, and vLLM wants room for whole drafts.
    can_draft = not (model.is_hybrid or model.is_attention_free) and (
        limits.max_num_batched_tokens >= limits.max_num_seqs * (1 + _LONGEST_DRAFT)
    )
    return {
        "logits_processors": None,
        # None is on wherever vLLM supports it.
        "async_scheduling": check_engine_args(settings).get("async_scheduling"),
        "speculative_config": dict(_NGRAM_DRAFTING) if settings.drafting and can_draft else None,
    }


def _typed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # Python's spelling would otherwise stay a string, and "False" is true.
    text = {"True": "true", "False": "false", "None": "null"}.get(value, value)
    try:
        return json.loads(text)
    except ValueError:
        return value


@dataclass(frozen=True)
class Adapter:
    folder: Path
    rank: int

    @property
    def engine_arguments(self) -> dict[str, Any]:
        room = next((rank for rank in _RANKS if rank >= self.rank), _RANKS[-1])
        return {"enable_lora": True, "max_lora_rank": room}


def find_adapter(checkpoint: Checkpoint) -> Adapter:
    """Refuses an adapter with weights that vLLM would leave out, some of them silently."""
    config = checkpoint.adapter_config
    if found := _beyond_plain_lora(checkpoint):
        raise InputError(
            f"vLLM applies plain LoRA on a model's inner layers, and '{checkpoint.name}' {found}. "
            f"{ADVICE}"
        )
    ranks = [config["r"], *(config.get("rank_pattern") or {}).values()]
    return Adapter(weights_file(checkpoint).parent, max(ranks))


def _beyond_plain_lora(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.adapter_config
    if config.get("peft_type") != "LORA":
        return f"is of type {config.get('peft_type')}"
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        return f"changes the base model's weights ({start})"
    if variant := next(filter(config.get, _VARIANTS), None):
        return f"sets {variant}"
    layers = checkpoint.text_config.get("num_hidden_layers", math.inf)
    for name in saved_shapes(checkpoint):
        is_inner = (layer := layer_of(name)) is not None and layer < layers
        if not (is_harmless(name) or (is_inner and _PLAIN_LORA.fullmatch(name))):
            return f"holds {name}"
    return None


def cannot_score(temperature: float, top_k: int) -> str | None:
    """Why this distribution cannot be scored exactly from vLLM's likeliest tokens, if so."""
    if top_k > _MOST_TOP_K or (temperature != 1 and not top_k):
        return (
            "vLLM gives only the likeliest tokens' probabilities, so --temperature needs --top-k, "
            f"which can be {_MOST_TOP_K} at most. Use --backend torch."
        )
    return None


def logprobs_needed(top_k: int) -> int:
    """The engine's `max_logprobs`, 20 by default, must allow as many."""
    return top_k + _TIES if top_k else 1
