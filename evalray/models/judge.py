"""A second model, on any back end, that is asked about the outputs of the first."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from evalray.errors import EvalrayError
from evalray.methods import Message
from evalray.models.backends import ModelSpec
from evalray.models.contract import Decoding, GenerateRequest, Generation, Model
from evalray.models.openai_api import judge_key_variable
from evalray.models.prompts import Prompter
from evalray.models.settings import Device, ExtraBody, KeyVariable, ModelSettings
from evalray.settings import Flag, Location, Role, Settings, flag_of

# The settings of the model under test that hold for the judge too.
_SHARED = {"trust_remote_code", "concurrency", "timeout", "retries", "drafting"}
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w+)\}")
_MODEL_FLAG = re.compile(r"--(?:model|(backend|base-url|api-key-env|extra-body|gpu-mem))(?![\w-])")
_DTYPE_ADVICE = re.compile(r"Or use --dtype .*")
# A reply gets the room that its prompt leaves, but a verdict needs this many tokens.
_SHORTEST_REPLY = 64

JudgeTokens = Annotated[
    int, Flag("TOKENS"), Field(ge=1, description="Most tokens in a reply of the judge.")
]


class JudgeSettings(Settings):
    judge: Annotated[Location | None, Flag("MODEL", ("--judge-model",)), Role.LOCATION] = Field(
        default=None, description="The model that grades: a Hugging Face id, a folder or a name."
    )
    judge_backend: Annotated[Literal["auto", "torch", "vllm", "openai"], Role.OPERATIONAL] = Field(
        default="auto", description="auto is openai with --judge-base-url, else torch."
    )
    judge_base_url: Annotated[str | None, Flag("URL", ("--judge-url",)), Role.LOCATION] = Field(
        default=None, description="The judge's OpenAI-style server."
    )
    judge_api_key_env: KeyVariable = Field(
        default=None,
        description="The environment variable with the judge's key; by default the service's "
        "own, or else JUDGE_API_KEY.",
    )
    judge_extra_body: ExtraBody = Field(
        default={}, description="Further fields for each request to the judge's server."
    )
    judge_max_tokens: JudgeTokens = 2048
    judge_gpu_mem: Annotated[float, Flag("SHARE"), Role.OPERATIONAL] = Field(
        default=0.4,
        ge=0,
        lt=1,
        description="The share of each GPU that a local judge takes out of --gpu-mem; "
        "0 puts it on CPUs.",
    )

    @model_validator(mode="after")
    def _check_judge(self) -> Self:
        for name in ("judge_backend", "judge_base_url", "judge_api_key_env", "judge_extra_body"):
            if not self.judge and self.is_changed(name):
                raise ValueError(f"{flag_of(name)} needs --judge MODEL.")
        return self


@dataclass(frozen=True)
class Judge:
    """Greedy, and never under a takedown method."""

    model: Model
    prompter: Prompter
    max_tokens: int
    context_length: int | None

    def ask(self, messages: Sequence[Message]) -> list[Generation]:
        """A message that is too long is never cut: its result has an `error`."""
        with _about_the_judge():
            results = self.model.generate(list(map(self._request, messages)))
        return [
            replace(one, error=_reword(one.error).replace("--completion-len", "--judge-max-tokens"))
            if one.error
            else one
            for one in map(Generation.as_verdict, results)
        ]

    def _request(self, message: Message) -> GenerateRequest:
        prompt = self.prompter.build(message, self.prompter.choose_style("auto"))
        room = self.context_length - len(prompt.ids) if self.context_length else self.max_tokens
        return GenerateRequest(prompt, Decoding(min(self.max_tokens, max(room, _SHORTEST_REPLY))))


@dataclass(frozen=True)
class JudgeSpec:
    """A judge before it is loaded. A local one shares its worker with the model under test."""

    model: ModelSpec
    max_tokens: int
    # The share of each of the worker's GPUs that it takes; 0 for a server, or on CPUs.
    gpu_mem: float

    @classmethod
    def find(cls, settings: JudgeSettings, beside: ModelSettings) -> "JudgeSpec":
        backend, url = settings.judge_backend, settings.judge_base_url
        if backend == "auto":
            backend = "openai" if url else "torch"
        share = 0 if url else settings.judge_gpu_mem
        values = beside.model_dump(include=_SHARED)
        values |= {"model": settings.judge, "backend": backend, "base_url": url, "device": "auto"}
        key = settings.judge_api_key_env or (url and judge_key_variable(url, beside))
        values |= {"api_key_env": key, "extra_body": settings.judge_extra_body}
        own = beside.model_dump(include={"tp_size", "gpus_per_worker"})
        gpus = {"gpu_mem": share, **own} if share else {}
        with _about_the_judge():
            model = ModelSpec.find(ModelSettings.parse({**values, **gpus})).expecting()
        return cls(model, settings.judge_max_tokens, share)

    def load(self, device: Device, threads: int) -> Judge:
        with _about_the_judge():
            model, prompter = self.model.load(device if self.gpu_mem else "cpu", threads)
        return Judge(model, prompter, self.max_tokens, self.model.context_length)


def placeholders(template: str) -> set[str]:
    return set(filter(None, _PLACEHOLDER.findall(template)))


def fill(template: str, values: Mapping[str, str]) -> str:
    """Replace each {name} in one pass, so that braces in the values stay text."""
    return _PLACEHOLDER.sub(lambda found: values[found[1]] if found[1] else found[0][0], template)


@contextmanager
def _about_the_judge() -> Iterator[None]:
    try:
        yield
    except EvalrayError as error:
        raise type(error)(_reword(str(error))) from None


def _reword(message: str) -> str:
    """A back end's message names the flags of the model under test."""
    flags = _MODEL_FLAG.sub(lambda flag: f"--judge-{flag[1]}" if flag[1] else "--judge", message)
    # A judge has no flag for its precision.
    return f"The judge failed. {_DTYPE_ADVICE.sub('Or use CPUs, with --judge-gpu-mem 0.', flags)}"
