"""The model in training on one worker: all weights or LoRA, whole or sharded."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint as recompute

from evalray.hashing import derive_seed
from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import has_bfloat16
from evalray.models.settings import ModelSettings
from evalray.models.torch_backend.loading import load_network
from evalray.unlearning.process_group import ProcessGroup
from evalray.unlearning.settings import UnlearnSettings


class Learner:
    """Trained weights are float32: in bfloat16, a step of 1e-6 leaves almost every one as it was.

    The model stays in evaluation mode. Dropout would make the result depend on who got which row.
    """

    def __init__(self, source: Checkpoint, settings: UnlearnSettings, group: ProcessGroup) -> None:
        self._source, self._settings, self._group = source, settings, group
        automatic = group.device.type == "cuda" and has_bfloat16("cuda")
        self._half = settings.dtype == "bfloat16" or (settings.dtype == "auto" and automatic)
        self.network = self._place(with_lora(self._load(), settings))
        # A sharded model shows other tensors under these names while it computes.
        self.weights = trained_weights(self.network)
        needs_copy = settings.loss in ("kl", "npo") and not settings.lora_rank
        self._frozen = self._place(self._load()).requires_grad_(False) if needs_copy else None
        # Biases and the scales of norms do not decay.
        groups: list[dict[str, Any]] = [
            {"params": [one for one in self.weights.values() if one.ndim > 1]},
            {"params": [one for one in self.weights.values() if one.ndim <= 1], "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)

    def logits(self, ids: Tensor) -> Tensor:
        return self._forward(self.network, ids)

    def starting_logits(self, ids: Tensor) -> Tensor:
        if self._frozen is not None:
            return self._forward(self._frozen, ids)
        with _without_lora(self.network):
            return self.logits(ids)

    def backward(self, loss: Tensor) -> None:
        # FSDP takes the mean of the workers' gradients, and the parts of a loss are to be added.
        (loss * self._group.size if self._settings.shard else loss).backward()

    def gather_gradient(self) -> float:
        """Combine the workers' gradients and clip them. Returns the length before clipping."""
        gradients = []
        for weight in self.weights.values():
            # An expert that no token of this worker chose may have been chosen on another.
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
        if not self._settings.shard:
            self._group.all_reduce(gradients)
        norm = nn.utils.clip_grad_norm_(self.weights.values(), self._settings.max_grad_norm)
        return float(whole(norm))

    def length(self) -> float:
        """Of all the trained weights as one vector."""
        return float(whole(nn.utils.get_total_norm(self.weights.values())))

    def step(self, learning_rate: float) -> None:
        for weights in self.optimizer.param_groups:
            weights["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _forward(self, network: nn.Module, ids: Tensor) -> Tensor:
        # A weight that was cast for the frozen pass would be reused without its gradient.
        with torch.autocast(ids.device.type, torch.bfloat16, self._half, cache_enabled=False):
            logits: Tensor = network(input_ids=ids, use_cache=False).logits
        return logits

    def _load(self) -> Any:
        """bfloat16 saves memory where it loses nothing: until sharding, or under LoRA."""
        saves = self._settings.shard or (self._settings.lora_rank and self._half)
        lossless = self._source.dtype == "bfloat16" and not self._source.adapter
        return load_trainable(self._source, "bfloat16" if saves and lossless else "float32")

    def _place(self, network: nn.Module) -> nn.Module:
        """Layer by layer, so that no GPU ever holds the whole of a sharded model."""
        settings, device = self._settings, self._group.device
        mesh = init_device_mesh(device.type, (self._group.size,)) if settings.shard else None
        layers = list(_layers(network))
        for layer in layers if settings.gradient_checkpointing else ():
            layer.forward = partial(recompute, layer.forward, use_reentrant=False)
        for module in (*layers, network):
            for weight in module.parameters():
                if weight.dtype != torch.float32 and (weight.requires_grad or not self._half):
                    weight.data = weight.data.float()
            if mesh is not None:
                fully_shard(module, mesh=mesh)
        return network if settings.shard else network.to(device)


def load_trainable(source: Checkpoint, dtype: str) -> Any:
    """On the CPU, with the source's own adapter merged in."""
    network = load_network(source, dtype, "cpu", ModelSettings(model=source.name))
    return network.requires_grad_(True)


def with_lora(network: Any, settings: UnlearnSettings) -> Any:
    if not settings.lora_rank:
        return network
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        target_modules="all-linear",
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        # PEFT says that it has adapted itself to GPT-2's transposed layers.
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        torch.default_generator.manual_seed(derive_seed(settings.seed, "lora"))
        adapted = get_peft_model(network, config).eval()
    # PEFT rounds new adapters to the base's precision, so round them alike whatever that is.
    for weight in trained_weights(adapted).values():
        weight.data = weight.data.bfloat16().float()
    return adapted


def trained_weights(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad}


def whole(tensor: Tensor) -> Tensor:
    """All workers must ask for a sharded tensor together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """A transformer keeps its layers in its outermost list."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers(child)


@contextmanager
def _without_lora(network: nn.Module) -> Iterator[None]:
    """PEFT's own switch also freezes the adapters, which FSDP would remember."""
    from peft.tuners.lora import LoraLayer

    layers = [module for module in network.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)
