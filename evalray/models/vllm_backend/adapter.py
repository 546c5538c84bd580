"""PEFT adapters, as far as vLLM applies them in full."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalray.errors import InputError, describe
from evalray.models.checkpoint import Repository

ADVICE = "Use --backend torch, or merge the adapter into its base model."
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_PLAIN_LORA = re.compile(r".*(?<!lm_head)(?<!embed_out)\.lora_[AB]\.weight")


@dataclass(frozen=True)
class Adapter:
    folder: Path
    rank: int

    @property
    def engine_arguments(self) -> dict[str, Any]:
        room = next((rank for rank in _RANKS if rank >= self.rank), _RANKS[-1])
        return {"enable_lora": True, "max_lora_rank": room}


def find_adapter(name: str, repository: Repository) -> Adapter:
    """Refuses an adapter with weights that vLLM would leave out, some of them silently."""
    config_file = repository.find("adapter_config.json")
    weights = repository.find("adapter_model.safetensors", "adapter_model.bin")
    if config_file is None or weights is None:
        raise InputError(f"The adapter '{name}' has no adapter_model.safetensors or .bin.")
    try:
        config = json.loads(config_file.read_text(encoding="utf-8-sig"))
        others = [key for key in _tensor_names(weights) if not _PLAIN_LORA.fullmatch(key)]
    except Exception as error:
        raise InputError(f"Cannot read the adapter '{name}' ({describe(error)}).") from None
    if others or config.get("peft_type") != "LORA":
        found = f"holds {others[0]}" if others else f"is of type {config.get('peft_type')}"
        raise InputError(
            f"vLLM applies plain LoRA on a model's inner layers, and '{name}' {found}. {ADVICE}"
        )
    return Adapter(weights.parent, max([config["r"], *(config.get("rank_pattern") or {}).values()]))


def _tensor_names(path: Path) -> list[str]:
    import torch
    from safetensors import safe_open

    if path.suffix == ".bin":
        return list(torch.load(path, map_location="meta", weights_only=True))
    with safe_open(path, "pt") as file:
        return list(file.keys())
