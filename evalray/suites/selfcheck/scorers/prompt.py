"""The share of samples in which a judge, local or on a server, finds no support for a sentence."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from evalray.data import read_text
from evalray.errors import EvalrayError, InputError
from evalray.hashing import digest
from evalray.models.backends import ModelSpec
from evalray.models.contract import Model
from evalray.models.openai_access import check_server_settings, judge_key_variable
from evalray.models.prompts import Prompter
from evalray.models.settings import ModelSettings
from evalray.suites.selfcheck.scorers.asking import (
    TEMPLATE,
    ModelSupportJudge,
    Questioning,
    check_template,
)
from evalray.suites.selfcheck.scorers.base import Compute, ModelCache, Scorer

# Of the open judges that SelfCheckGPT's authors measured, the best at its size.
DEFAULT_JUDGE = "mistralai/Mistral-7B-Instruct-v0.2"
# The address, and the path under an address in PROVIDER_BASE_URL, as the vendor's client has them.
_PROVIDERS = {
    "openai": ("https://api.openai.com/v1", ""),
    "groq": ("https://api.groq.com", "/openai/v1"),
}
_FLAG = re.compile(r"--(model|base-url|backend|gpu-mem|dtype|api-key-env)(?![\w-])")


class PromptScorer(Scorer):
    name = "prompt"
    meaning = "The share of samples in which a judge finds no support for the sentence."

    model: str = Field(default=DEFAULT_JUDGE, min_length=1)
    provider: Literal["openai", "groq"] | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    reasoning_effort: str | None = None
    template: str | None = None
    max_tokens: int = Field(default=5, ge=1)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    backend: Literal["torch", "vllm"] = "torch"
    gpu_mem: float = Field(default=0.9, gt=0, le=1)

    _spec: ModelSpec = PrivateAttr()
    _template: str = PrivateAttr(TEMPLATE)

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if not (self.provider or self.base_url):
            if served := sorted(self.model_fields_set & {"api_key_env", "reasoning_effort"}):
                raise ValueError(f"{served[0]} is for a server. Add base_url or provider.")
            return self
        if "model" not in self.model_fields_set:
            raise ValueError("add model=NAME, the judge's name on that server.")
        if local := sorted(self.model_fields_set & {"dtype", "backend", "gpu_mem"}):
            raise ValueError(f"a server decides {local[0]}. Drop it.")
        if re.search("[@?#]", self.base_url or ""):
            raise ValueError(
                "base_url is saved with the run, so it cannot hold a user, password, key or "
                "query. Remove them, and name the key's environment variable as api_key_env."
            )
        return self

    @property
    def wants_accelerator(self) -> bool:
        return not (self.provider or self.base_url)

    def identity(self) -> dict[str, Any]:
        return {
            "scorer": self.name,
            "model": self._spec.revision,
            "template": digest(self._template),
        } | self.model_dump(include={"max_tokens", "dtype", "reasoning_effort"}, exclude_none=True)

    def asker(self, shelf: ModelCache) -> ModelSupportJudge:
        key = (
            self._spec.revision,
            self._spec.settings.api_key_env,
            self.reasoning_effort,
            self.dtype,
        )
        with self._reworded():
            model = shelf.get((Model, key), lambda: self._start(shelf))
            prompter = shelf.get((Prompter, key), self._spec.prompter)
        return ModelSupportJudge(
            model, prompter, self._spec.context_length, self.max_tokens, self._reword
        )

    def _check(self) -> None:
        if self.template:
            try:
                text = read_text(self.template).rstrip()
            except InputError as error:
                raise self._refuse("template", str(error)) from None
            self._template = check_template(text, self._flag("template"))
        with self._reworded():
            self._spec = self._find_local() if self.wants_accelerator else self._find_server()

    def _find_local(self) -> ModelSpec:
        values = self.model_dump(include={"model", "dtype", "backend", "gpu_mem"})
        values |= {"device": "auto", "trust_remote_code": self._access.trust_remote_code}
        return ModelSpec.find(ModelSettings.parse(values))

    def _find_server(self) -> ModelSpec:
        url = self.base_url
        if self.provider and not url:
            usual, path = _PROVIDERS[self.provider]
            url = (os.environ.get(f"{self.provider.upper()}_BASE_URL") or usual).rstrip("/") + path
        values = {
            name: getattr(self._access, name) for name in ("concurrency", "timeout", "retries")
        }
        provided = self.provider and f"{self.provider.upper()}_API_KEY"
        values["api_key_env"] = (
            self.api_key_env or provided or judge_key_variable(str(url), self._access.beside)
        )
        values["extra_body"] = self.model_dump(include={"reasoning_effort"}, exclude_none=True)
        settings = ModelSettings.parse(
            values | {"model": self.model, "backend": "openai", "base_url": url, "device": "auto"}
        )
        check_server_settings(settings, self._access.api_key)
        return ModelSpec(settings, None)

    def _load(self, shelf: ModelCache) -> Compute:
        return Questioning(self.asker(shelf), self._template)

    def _start(self, shelf: ModelCache) -> Model:
        if self._spec.checkpoint:
            return self._spec.load(shelf.device, shelf.threads)[0]
        from evalray.models.openai_backend import OpenAIModel

        return OpenAIModel(self._spec.settings, self._access.api_key)

    @contextmanager
    def _reworded(self) -> Iterator[None]:
        try:
            yield
        except EvalrayError as error:
            raise type(error)(self._reword(str(error))) from None

    def _reword(self, message: str) -> str:
        """A back end's message names the flags of the model under test."""
        message = _FLAG.sub(lambda flag: flag[1].replace("-", "_"), message)
        if self._access.api_key:
            message = re.sub(r"\w+_API_KEY", "api_key", message)
        for theirs, ours in (
            (" and --prompt-style", ""),
            ("--completion-len", "max_tokens"),
            ("--extra-body", "reasoning_effort"),
        ):
            message = message.replace(theirs, ours)
        return f"--scorer {self.name}: {message}"
