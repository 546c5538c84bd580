"""Checkpoints to resume from, and the Hugging Face folder at the end."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from evalray.errors import EvalrayError, describe
from evalray.models.checkpoint import Checkpoint
from evalray.models.tokenizer import Tokenizer
from evalray.unlearning.folder import CONFIGS, TrainingFolder
from evalray.unlearning.learner import Learner, load_trainable, trained_weights, whole, with_lora
from evalray.unlearning.process_group import ProcessGroup
from evalray.unlearning.settings import UnlearnSettings

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Saver:
    """Every worker makes every call. Any number of workers, sharded or not, read a checkpoint."""

    def __init__(self, learner: Learner, folder: TrainingFolder, group: ProcessGroup) -> None:
        self._learner, self._folder, self._group = learner, folder, group

    def save_checkpoint(self, step: int) -> None:
        folder = self._folder
        draft = folder.scratch / f"checkpoint-{step}"
        with _explained(f"write to {folder.training}", "Mend the cause and run the same command."):
            save(self._state(), checkpoint_id=draft, no_dist=self._group.size == 1)
            if self._group.is_first:
                draft.rename(folder.checkpoint(step))
                folder.remove_checkpoints(keep=step)
        self._group.barrier()

    def load_checkpoint(self, step: int) -> None:
        for weight in self._learner.weights.values():
            self._learner.optimizer.state[weight] = {
                "step": torch.tensor(float(step), device=self._group.device),
                **{moment: torch.zeros_like(weight) for moment in _MOMENTS},
            }
        path = self._folder.checkpoint(step)
        with _explained(f"read {path}", "Restore it, or start again with --overwrite."):
            load(self._state(), checkpoint_id=path, no_dist=self._group.size == 1)

    @torch.no_grad()
    def save_model(self, source: Checkpoint, settings: UnlearnSettings, target: Path) -> None:
        """The weights go one at a time into a copy on the first worker's CPU. Ends the training."""
        self._learner.optimizer.zero_grad()
        self._learner.optimizer.state.clear()
        copy = (
            with_lora(load_trainable(source, "float32"), settings) if self._group.is_first else None
        )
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
