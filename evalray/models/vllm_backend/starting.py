"""Starting vLLM quietly, on loopback, with one clear line where it cannot."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cache
from importlib import metadata
from typing import Any, Self

from evalray._util.extras import extra_command
from evalray.errors import EvalrayError, InputError, describe, did_you_mean
from evalray.models.checkpoint import Checkpoint
from evalray.models.engine import Engine
from evalray.models.pretrained import choose_dtype
from evalray.models.settings import Device, ModelSettings
from evalray.models.tokenizer import Tokenizer
from evalray.models.vllm_backend.arguments import (
    ADVICE,
    Adapter,
    engine_arguments,
    find_adapter,
    without_processor,
)

logger = logging.getLogger(__name__)

_RELEASE = "0.35."
# The share of a GPU that stays free beside a judge, for its cache and for choosing tokens.
_SPARE = 0.1
_ENVIRONMENT = {
    # The scheduler stays in this process, so it takes a step only when asked to.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Forking is unsafe beside other threads.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # Without an address vLLM looks for its own by pointing a socket at a public DNS server.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_UNLESS_SET = {
    # Standard output belongs to --json.
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    # Triton would round float32 products to TF32.
    "TRITON_F32_DEFAULT": "ieee",
}
# Warnings that every start brings, about what evalray does on purpose.
_EXPECTED = ("The global random seed is set", "detected: VLLM_DIST_IDENT")


def prepare_environment() -> None:
    """vLLM reads these when it is imported."""
    logging_on = {"VLLM_CONFIGURE_LOGGING": str(int(_wants_its_log()))}
    os.environ.update(_UNLESS_SET | logging_on | dict(os.environ) | _ENVIRONMENT)
    if not _wants_its_log():
        logging.getLogger("vllm").setLevel(logging.ERROR)


def _wants_its_log() -> bool:
    return bool({"VLLM_LOGGING_LEVEL", "VLLM_LOGGING_CONFIG_PATH"} & os.environ.keys())


@dataclass(frozen=True)
class EnginePlan:
    """An engine that vLLM has agreed to, before any weights are read."""

    name: str
    # vLLM's own `VllmConfig`.
    config: Any
    tokenizer: Tokenizer
    adapter: Adapter | None
    facts: dict[str, str]

    @classmethod
    def make(
        cls,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        settings: ModelSettings,
        device: Device,
        needs_processor: bool,
    ) -> Self:
        """Raises `InputError` if vLLM cannot run the model."""
        name, dtype = checkpoint.name, choose_dtype(settings.dtype, checkpoint.dtype, device)
        adapter = _check_model(checkpoint, dtype, device)
        arguments = engine_arguments(checkpoint, settings, dtype)
        version = _check_installation(device)
        from evalray.models.vllm_backend.bypass import Bypass
        from evalray.models.vllm_backend.engine import VllmEngine

        if adapter:
            _check_lora(checkpoint)
            arguments = adapter.engine_arguments | arguments
        if device == "cuda" and (share := _share_beside_others(settings.gpu_mem)):
            arguments["gpu_memory_utilization"] = share
        if device == "cuda" and VllmEngine.in_process:
            # A process has one workspace, which CUDA graphs point at, and one forward context.
            arguments["distributed_executor_backend"] = "mp"
        config = _configure(name, arguments)
        # A checkpoint's own config can ask for drafting too.
        if config.speculative_config or config.scheduler_config.async_scheduling:
            raise InputError(
                f"vLLM would decode '{name}' ahead of evalray's logits processor. "
                "Check --engine-arg, or use --backend torch."
            )
        if not needs_processor and Bypass(tokenizer, config.model_config).is_possible:
            config = _configure(name, arguments | without_processor(settings, config))
        facts = {"backend": "vllm", "device": device, "dtype": dtype, "vllm": version}
        return cls(name, config, tokenizer, adapter, facts)

    def start(self) -> Engine:
        from vllm import LLMEngine

        from evalray.models.vllm_backend.engine import VllmEngine

        try:
            with _showing_warnings():
                vllm = LLMEngine.from_vllm_config(self.config, disable_log_stats=True)
        except Exception as error:
            raise EvalrayError(
                f"vLLM could not start '{self.name}' ({describe(error)[:400]}). If memory is "
                "short, change --gpu-mem, --max-model-len, --dtype or --tp-size; "
                "VLLM_LOGGING_LEVEL=INFO shows its log."
            ) from error
        engine = VllmEngine(vllm, self.tokenizer, self.facts)
        if self.adapter:
            try:
                engine.use_adapter(self.name, self.adapter.folder)
            except BaseException:
                engine.close()
                raise
        return engine


def _check_model(checkpoint: Checkpoint, dtype: str, device: Device) -> Adapter | None:
    if checkpoint.is_encoder_decoder:
        raise InputError(
            f"'{checkpoint.name}' is an encoder-decoder, which vLLM does not run. "
            "Use --backend torch."
        )
    if checkpoint.adapter and device == "cuda" and dtype == "float32":
        raise InputError(
            "On a GPU, vLLM applies adapters in half precision only. "
            "Use --dtype bfloat16 or --backend torch."
        )
    return find_adapter(checkpoint) if checkpoint.adapter else None


def _share_beside_others(share: float) -> float | None:
    """A judge's weights may exceed its share, and vLLM would fill what its cache needs later."""
    import torch

    if not torch.cuda.memory_allocated():
        return None
    free, total = torch.cuda.mem_get_info()
    # Where nothing is left, vLLM's own error says that memory is short.
    return max(0.01, min(share, free / total - _SPARE))


def _check_installation(device: Device) -> str:
    # Asked before the import, which another release may not survive.
    if not (version := metadata.version("vllm")).startswith(_RELEASE):
        raise InputError(
            f"evalray needs vLLM {_RELEASE}x, and {version} is installed. Run "
            f"{extra_command('vllm')}, or use --backend torch."
        )
    prepare_environment()
    from vllm.platforms import current_platform

    if current_platform.device_type != device:
        raise InputError(
            f"The vLLM installed here does not run on the device '{device}'. "
            "Use --backend torch, or --device cuda on a machine with a GPU."
        )
    return version


def _check_lora(checkpoint: Checkpoint) -> None:
    from vllm import ModelRegistry

    names = checkpoint.config.get("architectures") or []
    known = list(filter(None, map(ModelRegistry.models.get, names)))
    if not any(model.inspect_model_cls().supports_lora for model in known):
        raise InputError(f"vLLM takes no adapter on the base of '{checkpoint.name}'. {ADVICE}")


def _configure(name: str, arguments: dict[str, Any]) -> Any:
    from pydantic import ValidationError
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    known = [field.name for field in fields(EngineArgs)]
    if unknown := [key for key in arguments if key not in known]:
        raise InputError(
            f"--engine-arg {unknown[0]}: vLLM has no such argument."
            f"{did_you_mean(unknown[0], known)}"
        )
    try:
        with _showing_warnings():
            # Without a context, vLLM takes far lower batch limits than `LLM()` gets.
            return EngineArgs(**arguments).create_engine_config(UsageContext.LLM_CLASS)
    except Exception as error:
        reason = describe(error)
        if isinstance(error, ValidationError):
            problem = error.errors()[0]
            reason = " ".join([*map(str, problem["loc"]), *problem["msg"].splitlines()[:1]])
        raise InputError(
            f"vLLM refuses '{name}' with these settings ({reason[:300]}). "
            "Check --dtype, --quantization, --tp-size and --engine-arg, or use --backend torch."
        ) from None


@contextmanager
def _showing_warnings() -> Iterator[None]:
    """Start-up warnings tell of slow kernels and lost memory. Only our log reaches the driver."""
    theirs, handler = logging.getLogger("vllm"), _AsOurWarning()
    if _wants_its_log():
        yield
        return
    theirs.addHandler(handler)
    theirs.setLevel(logging.WARNING)
    theirs.propagate = False
    try:
        yield
    finally:
        theirs.propagate = True
        theirs.setLevel(logging.ERROR)
        theirs.removeHandler(handler)


class _AsOurWarning(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not any(words in record.getMessage() for words in _EXPECTED):
            _warn_once(record.getMessage())


@cache
def _warn_once(message: str) -> None:
    logger.warning("vLLM says: %s", message)
