"""Starting vLLM quietly, on loopback, with one clear line where it cannot."""

import logging
import os
from dataclasses import fields
from importlib import metadata
from typing import Any

from evalray._util.extras import extra_command
from evalray.errors import EvalrayError, InputError, describe, did_you_mean
from evalray.models.checkpoint import Checkpoint
from evalray.models.engine import Engine
from evalray.models.pretrained import choose_dtype
from evalray.models.settings import Device, ModelSettings
from evalray.models.tokenizer import Tokenizer
from evalray.models.vllm_backend.arguments import Adapter, engine_arguments, find_adapter

_RELEASE = "0.35."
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
    "VLLM_LOGGING_LEVEL": "ERROR",
    # Standard output belongs to --json.
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    # Triton would round float32 products to TF32.
    "TRITON_F32_DEFAULT": "ieee",
}


def prepare_environment() -> None:
    """vLLM reads these when it is imported."""
    os.environ.update(_UNLESS_SET | dict(os.environ) | _ENVIRONMENT)
    # vLLM sets up its logging only once an engine starts, and warns before that.
    logging.getLogger("vllm").setLevel(os.environ["VLLM_LOGGING_LEVEL"].upper())


def can_run(checkpoint: Checkpoint, settings: ModelSettings, device: Device) -> bool:
    try:
        _check_model(checkpoint, choose_dtype(settings.dtype, checkpoint.dtype, device), device)
        is_installed = metadata.version("vllm").startswith(_RELEASE)
    except (InputError, metadata.PackageNotFoundError):
        return False
    return is_installed and (not checkpoint.adapter or _takes_adapters(checkpoint))


def _takes_adapters(checkpoint: Checkpoint) -> bool:
    prepare_environment()
    from vllm import ModelRegistry

    names = checkpoint.config.get("architectures") or []
    known = filter(None, map(ModelRegistry.models.get, names))
    return any(model.inspect_model_cls().supports_lora for model in known)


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


def start_engine(
    checkpoint: Checkpoint, tokenizer: Tokenizer, settings: ModelSettings, device: Device
) -> Engine:
    dtype = choose_dtype(settings.dtype, checkpoint.dtype, device)
    adapter = _check_model(checkpoint, dtype, device)
    arguments = engine_arguments(checkpoint, settings, dtype)
    if adapter:
        arguments = adapter.engine_arguments | arguments
    prepare_environment()
    version = _check_installation(device)
    from evalray.models.vllm_backend.engine import VllmEngine

    facts = {"backend": "vllm", "device": device, "dtype": dtype, "vllm": version}
    engine = VllmEngine(_start_vllm(checkpoint.name, arguments), tokenizer, facts)
    if adapter:
        try:
            engine.use_adapter(checkpoint.name, adapter.folder)
        except BaseException:
            engine.close()
            raise
    return engine


def _check_installation(device: Device) -> str:
    from vllm import __version__ as version
    from vllm.platforms import current_platform

    if not version.startswith(_RELEASE):
        raise InputError(
            f"evalray needs vLLM {_RELEASE}x, and {version} is installed. Run "
            f"{extra_command('vllm')}, or use --backend torch."
        )
    if current_platform.device_type != device:
        raise InputError(
            f"The vLLM installed here does not run on the device '{device}'. "
            "Use --backend torch, or --device cuda on a machine with a GPU."
        )
    return str(version)


def _start_vllm(name: str, arguments: dict[str, Any]) -> Any:
    from pydantic import ValidationError
    from vllm import EngineArgs, LLMEngine

    known = [field.name for field in fields(EngineArgs)]
    if unknown := [key for key in arguments if key not in known]:
        raise InputError(
            f"--engine-arg {unknown[0]}: vLLM has no such argument."
            f"{did_you_mean(unknown[0], known)}"
        )
    try:
        config = EngineArgs(**arguments).create_engine_config()
    except Exception as error:
        reason = describe(error)
        if isinstance(error, ValidationError):
            problem = error.errors()[0]
            reason = " ".join([*map(str, problem["loc"]), *problem["msg"].splitlines()[:1]])
        raise InputError(
            f"vLLM refuses '{name}' with these settings ({reason[:300]}). "
            "Check --engine-arg, --quantization and --tp-size, or use --backend torch."
        ) from None
    try:
        return LLMEngine.from_vllm_config(config, disable_log_stats=True)
    except Exception as error:
        raise EvalrayError(
            f"vLLM could not start '{name}' ({describe(error)[:400]}). If memory is short, change "
            "--gpu-mem, --max-model-len or --tp-size; VLLM_LOGGING_LEVEL=INFO shows its log."
        ) from error
