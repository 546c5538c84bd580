"""The model in training on one worker: all weights or LoRA, whole or sharded."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint as recompute

from evalray.errors import EvalrayError, describe
from evalray.hashing import derive_seed
from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import has_bfloat16
from evalray.models.settings import ModelSettings
from evalray.models.tokenizer import Tokenizer
from evalray.models.torch_backend.loading import load_network
from evalray.unlearning.folder import CONFIGS, TrainingFolder
from evalray.unlearning.process_group import ProcessGroup
from evalray.unlearning.settings import UnlearnSettings


class Learner:
    """Trained weights are float32: in bfloat16, a step of 1e-6 leaves almost every one as it was.

    The model stays in evaluation mode. Dropout would make the result depend on who got which row.
    """

    def __init__(self, source: Checkpoint, settings: UnlearnSettings, team: ProcessGroup) -> None:
        self._source, self._settings, self._team = source, settings, team
        automatic = team.device.type == "cuda" and has_bfloat16("cuda")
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
        (loss * self._team.size if self._settings.shard else loss).backward()

    def gather_gradient(self) -> float:
        """Combine the workers' gradients and clip them. Returns the length before clipping."""
        gradients = []
        for weight in self.weights.values():
            # An expert that no token of this worker chose may have been chosen on another.
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
        if not self._settings.shard:
            self._team.add_up(gradients)
        norm = nn.utils.clip_grad_norm_(self.weights.values(), self._settings.max_grad_norm)
        return float(whole(norm))

    def length(self) -> float:
        """Of all the trained weights as one vector."""
        return float(whole(nn.utils.get_total_norm(self.weights.values())))

    def step(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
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
        settings, device = self._settings, self._team.device
        mesh = init_device_mesh(device.type, (self._team.size,)) if settings.shard else None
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


# Checkpoints to resume from, and the Hugging Face folder at the end.

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Saver:
    """Every worker makes every call. Any number of workers, sharded or not, read a checkpoint."""

    def __init__(self, learner: Learner, folder: TrainingFolder, team: ProcessGroup) -> None:
        self._learner, self._folder, self._team = learner, folder, team

    def save_checkpoint(self, step: int) -> None:
        folder = self._folder
        draft = folder.scratch / f"checkpoint-{step}"
        with _explained(f"write to {folder.training}", "Mend the cause and run the same command."):
            save(self._state(), checkpoint_id=draft, no_dist=self._team.size == 1)
            if self._team.leads:
                draft.rename(folder.checkpoint(step))
                folder.remove_checkpoints(keep=step)
        self._team.wait()

    def load_checkpoint(self, step: int) -> None:
        for weight in self._learner.weights.values():
            self._learner.optimizer.state[weight] = {
                "step": torch.tensor(float(step), device=self._team.device),
                **{moment: torch.zeros_like(weight) for moment in _MOMENTS},
            }
        path = self._folder.checkpoint(step)
        with _explained(f"read {path}", "Restore it, or start again with --overwrite."):
            load(self._state(), checkpoint_id=path, no_dist=self._team.size == 1)

    @torch.no_grad()
    def save_model(self, source: Checkpoint, settings: UnlearnSettings, target: Path) -> None:
        """The weights go one at a time into a copy on the first worker's CPU. Ends the training."""
        self._learner.optimizer.zero_grad()
        self._learner.optimizer.state.clear()
        copy = with_lora(load_trainable(source, "float32"), settings) if self._team.leads else None
        places = trained_weights(copy) if copy is not None else {}
        for name, weight in self._learner.weights.items():
            value = whole(weight)
            if copy is not None:
                places[name].copy_(value)
        if copy is not None:
            draft = self._folder.scratch / "model"
            with _explained(f"write to {target}", "Mend the cause and run the same command."):
                _write_model(copy, source, settings, draft)
                _move_in(draft, target)

    def _state(self) -> dict[str, torch.Tensor]:
        state: dict[str, torch.Tensor] = {}
        for name, weight in self._learner.weights.items():
            moments = self._learner.optimizer.state[weight]
            state |= {name: weight.detach(), **{f"{name}:{key}": moments[key] for key in _MOMENTS}}
        return state


def _write_model(network: Any, source: Checkpoint, settings: UnlearnSettings, folder: Path) -> None:
    if settings.no_merge:
        config = network.active_peft_config
        config.base_model_name_or_path = source.weights.location
        config.revision = source.weights.pin
        # Left to decide about the embeddings, PEFT would ask the hub.
        network.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)
    else:
        network = network.merge_and_unload() if settings.lora_rank else network
        # transformers refuses to save some generation configs that it loads, so the file is copied.
        network.generation_config = transformers.GenerationConfig()
        network.save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
        if original := source.weights.find("generation_config.json"):
            shutil.copyfile(original, folder / original.name)
    Tokenizer(source).transformers.save_pretrained(folder)


def _move_in(draft: Path, target: Path) -> None:
    files = [path for path in draft.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda path: path.name in CONFIGS):
        with path.open("rb+") as written:
            os.fsync(written.fileno())
        place = target / path.relative_to(draft)
        place.parent.mkdir(exist_ok=True)
        path.replace(place)


@contextmanager
def _explained(action: str, advice: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise EvalrayError(f"Cannot {action} ({describe(cause)}). {advice}") from error
    except (OSError, SafetensorError) as error:
        raise EvalrayError(f"Cannot {action} ({describe(error)}). {advice}") from error
