"""Choosing a back end, and checking what can be checked before any weights load."""

import logging
import os
import platform
import sys
import tempfile
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from evalray._util.extras import extra_command
from evalray._util.provenance import note_unpinned
from evalray.errors import InputError
from evalray.hashing import digest
from evalray.methods import Method
from evalray.models.checkpoint import Checkpoint
from evalray.models.contract import Model
from evalray.models.engine import Engine, EngineModel
from evalray.models.prompts import Prompter
from evalray.models.settings import Device, ModelSettings
from evalray.models.tokenizer import Tokenizer
from evalray.models.validation import find_language_model
from evalray.models.vllm_backend import EnginePlan, check_engine_args

logger = logging.getLogger(__name__)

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
    # Whether a request may sample, or have a method act on its tokens. See `expecting`.
    needs_processor: bool = True

    @classmethod
    def find(cls, settings: ModelSettings) -> "ModelSpec":
        """Find the model without reading its weights. Raises `InputError` if it cannot run."""
        if settings.backend == "openai":
            from evalray.models.openai_api import check_server_settings

            check_server_settings(settings)
            note_unpinned(f"the model '{settings.model}' on a server")
            return cls(settings, None)
        if settings.backend == "vllm":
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

    def expecting(self, methods: Iterable[Method] = (), temperature: float = 0.0) -> Self:
        """Return the model for a run that generates only with these methods and this temperature.

        If every row is greedy and no method acts on tokens, vLLM starts without evalray's logits
        processor, which makes it faster. A request that needs the processor is then an error.
        """
        is_steered = any(one.needs_logits or one.needs_protected_text for one in methods)
        return replace(self, needs_processor=is_steered or temperature > 0)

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

        def start_engine() -> Engine:
            # Decided on the worker, since a cluster's head need have neither a GPU nor vLLM.
            plan = _plan_vllm(checkpoint, tokenizer, settings, device, self.needs_processor)
            with _turn_to_load(settings, device):
                if plan:
                    return plan.start()
                from evalray.models.torch_backend import start_engine as start_torch

                return start_torch(checkpoint, tokenizer, settings, device, threads)

        return EngineModel(tokenizer, start_engine), prompter


def _plan_vllm(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    settings: ModelSettings,
    device: Device,
    needs_processor: bool,
) -> EnginePlan | None:
    """None where the model is to run on torch."""
    if settings.backend == "vllm":
        require_vllm()
    elif settings.backend == "torch" or device == "cpu" or not find_spec("vllm"):
        return None
    try:
        return EnginePlan.make(checkpoint, tokenizer, settings, device, needs_processor)
    except InputError as refusal:
        if settings.backend == "vllm":
            raise
        logger.warning("--backend auto takes torch, which is slower. %s", refusal)
        return None


def _turn_to_load(settings: ModelSettings, device: Device) -> AbstractContextManager[Any]:
    """vLLM charges itself with all the memory that its GPU loses while it starts."""
    if device == "cpu" or (settings.gpus_per_worker or 1) >= 1:
        return nullcontext()
    # The lock is the user's and the node's, whereas several nodes may share the cache folder.
    gpu = digest(str(Path.home()), os.environ.get("CUDA_VISIBLE_DEVICES"))
    return FileLock(Path(tempfile.gettempdir(), f"evalray-gpu-{gpu}.lock"))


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
