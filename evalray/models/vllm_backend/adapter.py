"""PEFT adapters, as far as vLLM applies them in full."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalray.errors import InputError
from evalray.models.adapters import saved_shapes, weights_file
from evalray.models.checkpoint import Checkpoint
from evalray.models.leftovers import is_harmless, layer_of

ADVICE = "Use --backend torch, or merge the adapter into its base model."
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_PLAIN_LORA = re.compile(r".*\.lora_[AB]\.weight")
# With any other start, such as PiSSA's, PEFT changes the base model as it loads the adapter.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "lora_ga")
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "arrow_config"),
    *("kasa_config", "layer_replication", "target_parameters", "trainable_token_indices"),
)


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
