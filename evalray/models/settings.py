"""Which model to load, and how."""

import json
import os
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from evalray.settings import Flag, Location, Pairs, Role, Settings, flag_of

Device = Literal["cpu", "cuda"]

_NEEDS_BACKEND = {
    "openai": ("base_url", "api_key_env", "extra_body"),
    "vllm": ("quantization", "engine_arg"),
}
# evalray's own settings decide these, and its results would be misread if they changed.
_OWN_FIELDS = {"model", "messages", "prompt", "max_tokens", "max_completion_tokens", "n", "stream"}


def _as_body(given: Any) -> Any:
    """JSON objects, as other tools take them, or KEY=VALUE as our other flags do."""
    if isinstance(given, str | list | tuple):
        parts = [given] if isinstance(given, str) else given
        given = {name: value for part in parts for name, value in _fields(str(part)).items()}
    if isinstance(given, dict) and (taken := _OWN_FIELDS.intersection(given)):
        raise ValueError(f"evalray sets '{min(taken)}' itself, from its other settings")
    return given


def _fields(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(whole := json.loads(text), dict):
            return whole
    name, sign, value = text.partition("=")
    if not (sign and re.fullmatch(r"[\w.-]+", name)):
        raise ValueError("write a JSON object, or KEY=VALUE")
    with suppress(ValueError):
        return {name: json.loads(value)}
    return {name: value}


ExtraBody = Annotated[
    dict[str, JsonValue], BeforeValidator(_as_body), Flag("JSON|KEY=VALUE"), Role.LATER
]
KeyVariable = Annotated[str | None, Flag("NAME"), Role.OPERATIONAL]


def default_device() -> Any:
    return os.environ.get("EVALRAY_DEVICE") or "auto"


class ModelSettings(Settings):
    """Which model to load, and how. Each field is a flag of the commands that load a model."""

    model: Annotated[Location, Flag("MODEL", ("-m",)), Role.LOCATION] = Field(
        description="A Hugging Face id or a folder, of a model or a PEFT adapter; "
        "or the name that a server knows it by."
    )
    revision: Annotated[str | None, Flag("REF"), Role.LOCATION] = Field(
        default=None, description="A branch, tag or commit of a hub model."
    )
    trust_remote_code: Annotated[bool, Role.OPERATIONAL] = Field(
        default=False, description="Run the code that comes with the model."
    )
    backend: Annotated[Literal["auto", "torch", "vllm", "openai"], Role.OPERATIONAL] = Field(
        default="auto", description="auto is vllm where a worker has a GPU and vLLM, else torch."
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], Role.OPERATIONAL] = Field(
        default_factory=default_device,
        validate_default=True,
        description="Where the model runs; by default EVALRAY_DEVICE, or else auto.",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto",
        description="auto is the checkpoint's precision, or float32 where the hardware lacks it.",
    )
    thinking: bool = Field(
        default=False,
        description="Let a reasoning model think first. Thinking is stored apart and not scored.",
    )
    batch_size: Annotated[int | None, Flag("N"), Role.OPERATIONAL] = Field(
        default=None,
        ge=1,
        description="Most sequences that a worker decodes at once; by default, what memory allows.",
    )
    drafting: Annotated[bool, Role.OPERATIONAL] = Field(
        default=True,
        description="Check several tokens at once where the model is likely to copy. "
        "It saves time, and is on unless you pass --no-drafting.",
    )
    workers: Annotated[str | None, Flag("N|MIN:MAX"), Role.OPERATIONAL] = Field(
        default=None,
        description="Model actors; by default as many as the GPUs hold, or one. "
        "A range grows with the cluster.",
    )
    gpus_per_worker: Annotated[float | None, Flag("GPUS"), Role.OPERATIONAL] = Field(
        default=None,
        ge=0.01,
        description="GPUs that a model actor reserves; by default --tp-size. "
        "Actors with a fraction share a GPU and its memory.",
    )
    accelerator_type: Annotated[str | None, Flag("NAME"), Role.OPERATIONAL] = Field(
        default=None,
        min_length=1,
        description="On a cluster, use only GPUs of this type, as Ray names it: A10G, L4, H100.",
    )
    tp_size: Annotated[int, Flag("GPUS"), Role.OPERATIONAL] = Field(
        default=1,
        ge=1,
        description="GPUs per model actor: tensor parallel on vllm, layer by layer on torch.",
    )
    gpu_mem: Annotated[float, Flag("SHARE"), Role.OPERATIONAL] = Field(
        default=0.9,
        gt=0,
        le=1,
        description="The share of the worker's GPU memory to use. If it is not given, a model "
        "that is alone on vLLM takes all that is free.",
    )
    max_model_len: Annotated[int | None, Flag("TOKENS")] = Field(
        default=None, ge=2, description="Most tokens in prompt plus output; by default the model's."
    )
    quantization: Annotated[str | None, Flag("NAME", ("--quantisation",))] = Field(
        default=None, description="vLLM's quantisation method, such as awq or fp8."
    )
    engine_arg: Annotated[Pairs[Any], Flag("KEY=VALUE")] = Field(
        default={}, description="A further vLLM engine argument; the value is read as JSON."
    )
    base_url: Annotated[str | None, Flag("URL"), Role.LOCATION] = Field(
        default=None, description="An OpenAI-style server, for --backend openai."
    )
    api_key_env: KeyVariable = Field(
        default=None,
        description="The environment variable with the server's key; by default the service's "
        "own, such as OPENAI_API_KEY, or else MODEL_API_KEY.",
    )
    extra_body: ExtraBody = Field(
        default={},
        description="Further fields for each request to the server. null leaves a field out.",
    )
    concurrency: Annotated[int, Flag("N"), Role.OPERATIONAL] = Field(
        default=8, ge=1, description="Requests that a worker keeps open to a server."
    )
    timeout: Annotated[float, Flag("SECONDS"), Role.OPERATIONAL] = Field(
        default=120, gt=0, description="How long to wait for a server's reply."
    )
    retries: Annotated[int, Flag("N"), Role.OPERATIONAL] = Field(
        default=4,
        ge=0,
        description="Further tries of a request that a server failed. "
        "A rate limit is waited out for 30 seconds for each.",
    )

    @field_validator("workers", mode="before")
    @classmethod
    def _check_workers(cls, value: Any) -> str | None:
        if value is None:
            return None
        match = re.fullmatch(r"([1-9]\d*)(?::([1-9]\d*))?", str(value))
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError("write N or MIN:MAX, with 1 <= MIN <= MAX")
        return str(value)

    @model_validator(mode="before")
    @classmethod
    def _spread_over_the_gpus(cls, values: Any) -> Any:
        """Several GPUs for a worker mean one model across them."""
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            if (gpus := int(float(values["gpus_per_worker"]))) > 1:
                return {"tp_size": gpus, **values}
        return values

    @model_validator(mode="after")
    def _check_gpus(self) -> Self:
        gpus = self.gpus_per_worker
        if gpus and gpus > 1 and not gpus.is_integer():
            raise ValueError(
                f"--gpus-per-worker {gpus:g}: give a fraction of 1, or a whole number."
            )
        if gpus and max(gpus, 1) != self.tp_size:
            raise ValueError(
                f"--tp-size {self.tp_size} and --gpus-per-worker {gpus:g} disagree: a worker "
                "spreads its model over all its GPUs. Give one of them."
            )
        if not self.computes_locally and (gpus or self.accelerator_type):
            raise ValueError(
                f"With --backend openai the server has the GPUs. Drop {self.gpu_flag}."
            )
        return self

    @model_validator(mode="after")
    def _check_backend(self) -> Self:
        if self.backend == "openai" and not self.base_url:
            raise ValueError("--backend openai needs --base-url, as in http://localhost:8000/v1.")
        for backend, names in _NEEDS_BACKEND.items():
            for name in names:
                if getattr(self, name) and self.backend != backend:
                    raise ValueError(f"{flag_of(name)} needs --backend {backend}.")
        return self

    @property
    def computes_locally(self) -> bool:
        """Whether the model's stage has work for its worker's GPUs or cores."""
        return self.backend != "openai"

    @property
    def gpu_flag(self) -> str | None:
        """A setting, as typed, that makes no sense without GPUs."""
        if self.gpus_per_worker:
            return f"--gpus-per-worker {self.gpus_per_worker:g}"
        if self.tp_size > 1:
            return f"--tp-size {self.tp_size}"
        return self.accelerator_type and f"--accelerator-type {self.accelerator_type}"

    def within_gpu_share(self) -> Self:
        """`gpu_mem` is a share of the worker's part of a GPU. Engines want one of the whole."""
        share = min(1, self.gpus_per_worker or 1)
        return self.model_copy(update={"gpu_mem": self.gpu_mem * share}) if share < 1 else self

    @property
    def worker_range(self) -> tuple[int, int] | None:
        if self.workers is None:
            return None
        low, _, high = self.workers.partition(":")
        return int(low), int(high or low)
