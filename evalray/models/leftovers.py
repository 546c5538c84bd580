"""Which of a checkpoint's weights may go unused without changing what it does with text."""

import re
from collections.abc import Iterable
from typing import Any

from evalray.models.checkpoint import Checkpoint

_HARMLESS = re.compile(
    "|".join(
        (
            # Masks and tables that earlier releases saved, and that are computed now.
            r"\.(attn|attention)\.(masked_)?bias$|causal_mask$|position_ids$|positions\.weights$",
            r"inv_freq$|(cos|sin)_cached$|\.version$|\._(weight|float_tensor|extra_state)$",
            # Scales for activations and for the cache, which are not quantised here.
            r"\.(input|q|k|v|kv|prob)_scale$",
            # Sight and hearing.
            r"vision|visual|image|audio|speech|projector",
            # Heads beside the one that writes: for further tokens, and for a trainer's own use.
            r"(^|[._])(mtp|nextn|medusa|v_head|value_head|multiple_choice_head|pooler)[._]",
            r"seq_relationship",
        )
    )
)
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d+)\.")
_FURTHER_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def is_harmless(name: str) -> bool:
    return bool(_HARMLESS.search(name))


def layer_of(name: str) -> int | None:
    found = _LAYER.search(name)
    return int(found[1]) if found else None


def needed_leftovers(
    names: Iterable[str], network: Any, checkpoint: Checkpoint, whole: bool
) -> list[str]:
    """Of the weights that found no place in the network, those that the model was trained with.

    Unless the `whole` checkpoint is wanted, it may hold parts outside the network's layers.
    """
    from torch import nn

    config = checkpoint.text_config
    # The caller may want only the first layers, and those after the last predict further tokens.
    saved = config.get("num_hidden_layers", 0) + max(config.get(k) or 0 for k in _FURTHER_LAYERS)
    spare = range(getattr(network.config.get_text_config(), "num_hidden_layers", saved), saved)
    prefix = f"{network.base_model_prefix}."
    own = tuple(
        f"{name}.".removeprefix(prefix)
        for name, module in network.named_modules()
        if isinstance(module, nn.ModuleList) or list(module.parameters(recurse=False))
    )
    return sorted(
        name
        for name in names
        if not is_harmless(name) and layer_of(name) not in spare
        if whole or name.removeprefix(prefix).startswith(own)
        # A quantiser reads tensors of its own, under many names.
        if not getattr(network, "is_quantized", False) or name.endswith(".weight")
    )
