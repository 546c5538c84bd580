"""Choosing a back end, and checking what can be checked before any weights load."""

import platform
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from evalray._util.extras import extra_command
from evalray._util.provenance import note_unpinned
from evalray.errors import InputError
from evalray.hashing import digest
from evalray.models.checkpoint import Checkpoint
from evalray.models.contract import Model
from evalray.models.engine import EngineModel
from evalray.models.prompts import Prompter
from evalray.models.settings import Device, ModelSettings
from evalray.models.tokenizer import Tokenizer
from evalray.models.validation import find_language_model

# NVIDIA, AMD, and either under WSL.
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class ModelSpec:
    """A model that has been checked and pinned to one revision, but not loaded.

    Make one with `find` on the driver, keep it in a stage, and `load` it on each worker. A model
    behind a server has no `checkpoint`.
    """

    settings: ModelSettings
    checkpoint: Checkpoint | None

    @classmethod
    def find(cls, settings: ModelSettings) -> "ModelSpec":
        """Find the model without reading its weights. Raises `InputError` if it cannot run."""
        if settings.backend == "openai":
            from evalray.models.openai_api import check_server_settings

            check_server_settings(settings)
            note_unpinned(f"the model '{settings.model}' on a server")
            return cls(settings, None)
        if settings.backend == "vllm":
            from evalray.models.vllm_backend import check_engine_args

            check_engine_args(settings)
        checkpoint = find_language_model(
            settings.model, settings.revision, settings.trust_remote_code
        )
        own, asked = checkpoint.context_length, settings.max_model_len
        if own and asked and asked > own:
            raise InputError(f"--max-model-len {asked} is more than the model's {own}. Lower it.")
        return cls(settings, checkpoint)

    @property
    def revision(self) -> str:
        if self.checkpoint:
            return self.checkpoint.revision
        return "server-" + digest(self.settings.base_url, self.settings.model)

    @property
    def context_length(self) -> int | None:
        own = self.checkpoint.context_length if self.checkpoint else None
        return self.settings.max_model_len or own

    def prompter(self) -> Prompter:
        """Return the builder of the model's prompts, which needs only its tokenizer."""
        if self.checkpoint is None:
            return Prompter(None)
        return Prompter(Tokenizer(self.checkpoint, self.settings.thinking))

    def load(self, device: Device, threads: int | None = None) -> tuple[Model, Prompter]:
        """Load the model on this machine.

        Args:
            device: "cpu" or "cuda". In a stage, give `worker.device`.
            threads: The number of CPU threads to compute with; by default torch's own.

        Returns:
            The model, and the builder of its prompts.
        """
        if device == "cuda" and self.checkpoint and not local_gpus():
            raise InputError(
                f"The worker on {platform.node()} was given a GPU, but torch can use none there. "
                "Check the node's driver, and that its torch is a CUDA build. To compute on the "
                "CPUs of such nodes, give --device cpu --gpus-per-worker 1."
            )
        prompter, checkpoint = self.prompter(), self.checkpoint
        settings = self.settings.within_gpu_share() if device == "cuda" else self.settings
        tokenizer = prompter.tokenizer
        if checkpoint is None or tokenizer is None:
            from evalray.models.openai_backend import OpenAIModel

            return OpenAIModel(settings), prompter
        if _choose_backend(settings, checkpoint, device) == "vllm":
            from evalray.models.vllm_backend import start_engine as start_vllm

            return EngineModel(
                tokenizer, lambda: start_vllm(checkpoint, tokenizer, settings, device)
            ), prompter
        from evalray.models.torch_backend import start_engine

        return EngineModel(
            tokenizer, lambda: start_engine(checkpoint, tokenizer, settings, device, threads)
        ), prompter


def _choose_backend(settings: ModelSettings, checkpoint: Checkpoint, device: Device) -> str:
    """Runs on the worker, since a cluster's head need have neither a GPU nor vLLM."""
    if settings.backend == "auto":
        from evalray.models.vllm_backend import can_run

        suits = device == "cuda" and find_spec("vllm") and can_run(checkpoint, settings, device)
        return "vllm" if suits else "torch"
    if settings.backend == "vllm":
        require_vllm()
    return settings.backend


def require_vllm() -> None:
    if not find_spec("vllm"):
        raise InputError(
            f"--backend vllm needs vLLM. Run {extra_command('vllm')}, or use --backend torch."
        )


def has_gpu_driver() -> bool:
    """Only Linux shows it."""
    return any(Path(device).exists() for device in _GPU_DRIVERS)


def local_gpus() -> int:
    # Importing torch takes seconds, and an error about the input should not wait for that.
    if sys.platform == "linux" and not has_gpu_driver():
        return 0
    import torch

    return torch.cuda.device_count()


def load_model(settings: ModelSettings) -> tuple[Model, Prompter]:
    """Load a model in this process, or connect to its server.

    Args:
        settings: Which model to load, and on which back end and device.

    Returns:
        The model, and the builder of its prompts. Close the model, or use it in a `with` block.
    """
    spec = ModelSpec.find(settings)
    if spec.checkpoint is None or settings.device == "cpu":
        return spec.load("cpu")
    if settings.device == "cuda" and not local_gpus():
        raise InputError("--device cuda: this machine shows no GPU. Use --device cpu.")
    return spec.load("cuda" if local_gpus() else "cpu")
