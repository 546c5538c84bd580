"""Applying a PEFT adapter so that the model computes what it does under PEFT."""

import re
import warnings
from pathlib import Path
from typing import Any

from evalray.errors import InputError
from evalray.models.checkpoint import Checkpoint, Repository
from evalray.models.hub import whole_cause

# These act in PEFT's own wrapper, on a whole sequence, and not in the model's layers.
_NOT_IN_LAYERS = ("num_virtual_tokens", "adapter_len", "alora_invocation_tokens", "n_skills")
_EMBEDDINGS = re.compile(r"embed|lm_head|wte|shared|token_indices")
# With whole embeddings PEFT saves second copies of some tensors, and has no place for them later.
_COPIES = re.compile(r"\.modules_to_save\.|\.token_adapter\.trainable_tokens_delta$")
# In logits. Merging in float32 moves them by far less.
_TOLERANCE = 0.01


def check_adapter(checkpoint: Checkpoint) -> None:
    config = checkpoint.adapter_config
    if setting := next(filter(config.get, _NOT_IN_LAYERS), None):
        raise InputError(
            f"The adapter '{checkpoint.name}' ({config.get('peft_type')}, with {setting}) adds to "
            "the prompt or depends on it, which evalray cannot run. Serve it with PEFT behind an "
            "OpenAI-style server, and use --backend openai."
        )


def may_adapt_embeddings(checkpoint: Checkpoint) -> bool:
    given = {key: value for key, value in checkpoint.adapter_config.items() if value}
    given.pop("base_model_name_or_path", None)
    return bool(_EMBEDDINGS.search(str(given)))


def weights_file(checkpoint: Checkpoint) -> Path:
    assert checkpoint.adapter
    found = checkpoint.adapter.find("adapter_model.safetensors", "adapter_model.bin")
    if found is None:
        raise InputError(
            f"The adapter '{checkpoint.name}' has no adapter_model.safetensors or .bin."
        )
    return found


def saved_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """Of the adapter's tensors, none of which is read."""
    import torch
    from safetensors import safe_open

    path = weights_file(checkpoint)
    try:
        if path.suffix == ".bin":
            tensors = torch.load(path, map_location="meta", weights_only=True)
            return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        with safe_open(path, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in list(file.keys())}
    except Exception as error:
        raise InputError(
            f"Cannot read {path} ({whole_cause(error)}). Restore or download it again."
        ) from None


def apply_adapter(network: Any, checkpoint: Checkpoint) -> Any:
    """Merged where that loses nothing: half precision or quantising would round updates away."""
    import torch

    assert checkpoint.adapter
    shapes = saved_shapes(checkpoint)
    try:
        # PEFT warns of tied embeddings, which are seen to here.
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            _fit_vocabulary(network, shapes, checkpoint.adapter_config)
            adapted = _with_peft(network, checkpoint.adapter)
            wanted = _probe(adapted)
            if network.dtype == torch.float32 and not checkpoint.is_quantised:
                network = _merged(adapted)
            else:
                network = adapted.get_base_model()
            found = _probe(network)
    except Exception as error:
        problem = whole_cause(error)
    else:
        if wanted.isnan().any():
            problem = "its outputs are not numbers, as when added tokens' embeddings were not saved"
        elif not torch.allclose(found, wanted, atol=_TOLERANCE):
            problem = "its layers alone do not give the logits that PEFT gives"
        else:
            return network
    raise InputError(
        f"Cannot apply the adapter '{checkpoint.name}' to '{checkpoint.weights.location}' "
        f"({problem}). Check base_model_name_or_path in its adapter_config.json, or give the "
        "whole model, as save_pretrained() writes it after merge_and_unload()."
    )


def _with_peft(network: Any, adapter: Repository) -> Any:
    """Left alone, PEFT only warns of weights that match nothing, and runs the base model."""
    from peft import PeftModel

    adapted = PeftModel.from_pretrained(network, adapter.location, revision=adapter.pin)
    # Only this way of loading says which weights found a place.
    found = adapted.load_adapter(adapter.location, "default", revision=adapter.pin)
    if spare := [name for name in found.unexpected_keys if not _COPIES.search(name)]:
        raise ValueError(f"{len(spare)} of its weights match no layer, such as {spare[0]}")
    if missing := found.missing_keys:
        raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}")
    return adapted.eval()


def _fit_vocabulary(
    network: Any, shapes: dict[str, tuple[int, ...]], config: dict[str, Any]
) -> None:
    """Gives the base model as many tokens as it had in training. New rows are NaN until loaded."""
    embeddings = network.get_input_embeddings()
    before = embeddings.weight.shape[0]
    names = "|".join(
        name.rpartition(".")[2] for name, module in network.named_modules() if module is embeddings
    )
    whole = re.compile(rf"\.({names})(\.base_layer)?\.weight$")
    trained = config.get("trainable_token_indices") or config.get("token_indices") or []
    trained = [*map(max, trained.values())] if isinstance(trained, dict) else trained
    saved = (shape[0] for name, shape in shapes.items() if whole.search(name))
    rows = next(saved, max([before, *(token + 1 for token in trained)]))
    if rows != before:
        network.resize_token_embeddings(rows, mean_resizing=False)
        for layer in (network.get_input_embeddings(), network.get_output_embeddings()):
            layer.weight[before:] = float("nan")


def _merged(adapted: Any) -> Any:
    """An update must not reach another layer that shares the weights, such as a tied head."""
    import torch

    seen: set[int] = set()
    for module in adapted.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.data_ptr() in seen:
                setattr(module, name, torch.nn.Parameter(weight.clone()))
            seen.add(weight.data_ptr())
    was_tied = getattr(adapted.get_base_model().config, "tie_word_embeddings", False)
    network = adapted.merge_and_unload()
    if was_tied:
        embeddings, head = network.get_input_embeddings(), network.get_output_embeddings()
        is_tied = network.config.tie_word_embeddings = torch.equal(embeddings.weight, head.weight)
        if is_tied:
            head.weight = embeddings.weight
    return network


def _probe(network: Any) -> Any:
    """The logits after the first and the last few tokens of the vocabulary."""
    import torch

    rows = network.get_input_embeddings().weight.shape[0]
    ids = torch.arange(-4, 4, device=network.device)[None] % rows
    decoder = {"decoder_input_ids": ids} if network.config.is_encoder_decoder else {}
    return network(input_ids=ids, **decoder).logits
