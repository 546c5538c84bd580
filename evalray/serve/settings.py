"""The settings of `evalray serve`, and of the `args` in a Serve config."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from evalray.data import Source
from evalray.models.encoder import DEFAULT_ENCODER
from evalray.models.settings import ModelSettings
from evalray.settings import (
    BlocklistLocation,
    Flag,
    Location,
    Repeated,
    RunSettings,
    SourceSettings,
    flag_of,
)
from evalray.suites.selfcheck.settings import DEFAULT_SAMPLES, ScorerSettings
from evalray.suites.settings import Specs

# Settings of a model behind somebody else's server, whose logits no method can reach.
REMOTE_ONLY = ("base_url", "concurrency", "timeout", "retries")
_READING = tuple(name for name in SourceSettings.model_fields if name != "data")


class ServeSettings(ScorerSettings, ModelSettings):
    """What a server offers, and its limits. Each field is also a flag of `evalray serve`."""

    model: Annotated[Location, Flag("MODEL", ("-m",))] = Field(
        description="A Hugging Face id or a folder, of a model or a PEFT adapter."
    )
    backend: Literal["auto", "torch", "vllm"] = Field(
        default="auto", description="auto is vllm where a replica has a GPU and vLLM, else torch."
    )
    workers: Annotated[str | None, Flag("N|MIN:MAX", ("--replicas",))] = Field(
        default=None,
        description="Replicas; MIN:MAX follows the load. By default as many as the GPUs hold, "
        "or one.",
    )
    protect: Annotated[Location | None, Flag("CORPUS")] = Field(
        default=None,
        description="The protected text: a file, folder, glob, URL, hub data set or example:NAME.",
    )
    blocklist: Annotated[BlocklistLocation | None, Flag("FILE|redis://...")] = Field(
        default=None,
        description="A blocklist to follow live, which also keeps takedown requests. "
        "It is given the documents of --protect that it never had, and made if need be.",
    )
    method: Annotated[Repeated[str], Flag("NAME[:KEY=VALUE,...]")] = Field(
        default=("memfree:n=6",),
        min_length=1,
        description="A takedown method to offer as a model name. The first is the default.",
    )
    column: dict[str, str] = SourceSettings.field_named("column")
    data_config: str | None = SourceSettings.field_named("data_config")
    split: str | None = SourceSettings.field_named("split")
    encoding: str | None = SourceSettings.field_named("encoding")
    detokenize: bool = SourceSettings.field_named("detokenize")
    encoder: Annotated[Location, Flag("MODEL")] = Field(
        default=DEFAULT_ENCODER,
        description="The embedding model of R-CAD's retrieval and of semantic_sim.",
    )
    # Not nli: every replica would load its weights, and give it a share of the GPU, unasked.
    scorer: Specs = Field(
        default=("ngram",),
        min_length=1,
        description="A scorer to offer at /v1/selfcheck, as `evalray selfcheck` takes it. The "
        "first is the default. nli ranks better than ngram, and loads a model.",
    )
    no_auth: bool = Field(
        default=False, description="Answer other machines without EVALRAY_API_KEY."
    )
    max_requests: Annotated[int, Flag("N")] = Field(
        default=64, ge=1, description="Replies running or waiting on a replica; more get 429."
    )
    max_prompt_tokens: Annotated[int, Flag("TOKENS")] = Field(
        default=4096, ge=1, description="A longer prompt gets 400."
    )
    max_tokens: Annotated[int, Flag("TOKENS")] = Field(
        default=1024, ge=1, description="Most tokens that a request may ask for."
    )
    max_samples: Annotated[int, Flag("N")] = Field(
        default=DEFAULT_SAMPLES, ge=1, description="Most samples in a request to /v1/selfcheck."
    )
    max_scored_bytes: Annotated[int, Flag("BYTES")] = Field(
        default=2**23,
        ge=1,
        description="Most text that a selfcheck has a scorer read: its answer and samples, times "
        "the number of its sentences or samples, whichever is larger.",
    )
    max_body_bytes: Annotated[int, Flag("BYTES")] = Field(
        default=2**21, ge=1, description="A larger request gets 413."
    )
    target_requests: Annotated[int | None, Flag("N")] = Field(
        default=None,
        ge=1,
        description="Open requests per replica that --workers MIN:MAX aims for; "
        "by default a quarter of --max-requests.",
    )
    threads: Annotated[int | None, Flag("N")] = Field(
        default=None, ge=1, description="CPU threads of a replica; by default its share of cores."
    )

    @model_validator(mode="before")
    @classmethod
    def _check_places(cls, values: Any) -> Any:
        """Before the fields' own checks, whose messages would quote a password."""
        if isinstance(values, dict):
            if isinstance(values.get("blocklist"), list | tuple | dict):
                raise ValueError("A server follows one --blocklist. Give it alone, not in a list.")
            if str(values.get("protect")).lower().startswith(("redis:", "rediss:")):
                raise ValueError("--protect names a corpus. Give a Redis URL as --blocklist.")
        return values

    @model_validator(mode="after")
    def _check_serving(self) -> Self:
        if not self.protect and not self.blocklist:
            raise ValueError(
                "Say what to protect: --protect CORPUS, --blocklist FILE|redis://..., or both. "
                "To try it out, use --protect example:news."
            )
        if len(set(self.method)) < len(self.method):
            raise ValueError("Each --method names a model, so give each once.")
        for name in sorted(self.model_fields_set):
            if name in REMOTE_ONLY:
                raise ValueError(
                    f"{flag_of(name)} is for --backend openai, which cannot be served."
                )
            if name in _READING and not self.protect:
                raise ValueError(f"{flag_of(name)} says how to read --protect. Give that too.")
        if self.target_requests and self.target_requests > self.max_requests:
            raise ValueError("--target-requests is above --max-requests, and would never be met.")
        return self

    @property
    def source(self) -> Source | None:
        reading = {name: getattr(self, name) for name in _READING}
        return SourceSettings(data=self.protect, **reading).source if self.protect else None


class CommandSettings(ServeSettings):
    """Serve a model under takedown methods, with an OpenAI-style API and a playground.

    Callers' key comes from EVALRAY_API_KEY, and the key that may change the blocklist from
    EVALRAY_ADMIN_KEY. With _FILE appended, each variable names a file that holds the key.
    """

    host: Annotated[str, Flag("ADDRESS")] = Field(
        default="127.0.0.1",
        min_length=1,
        description="Any but a loopback address needs EVALRAY_API_KEY or --no-auth.",
    )
    port: Annotated[int, Flag("PORT")] = Field(
        default=8000, ge=1, le=65535, description="The port to listen on."
    )
    address: str | None = RunSettings.field_named("address")
