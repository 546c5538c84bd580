"""The settings of `evalray serve`, and of the `args` in a Serve config."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from evalray._util.urls import is_loopback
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
from evalray.suites.settings import Allowed, Specs

# Neither lets 12 protected words in a row out. Innocent replies often share shorter runs.
LOCAL_METHOD, PROXY_METHOD = "memfree:n=12", "scrub:max_words=11"
# Settings of a batch run's client, with what a server has in their place.
BATCH_ONLY = {
    "concurrency": "--max-requests limits a server's open requests.",
    "retries": "A server hands an upstream's error to its caller, whose client tries again.",
}
_READING = tuple(name for name in SourceSettings.model_fields if name != "data")


class ServeSettings(ScorerSettings, ModelSettings):
    """What a server offers, and its limits. Each field is also a flag of `evalray serve`."""

    model: Annotated[Location, Flag("MODEL", ("-m",))] = Field(
        description="A Hugging Face id or a folder, of a model or a PEFT adapter; "
        "or the name that the upstream knows it by."
    )
    backend: Literal["auto", "torch", "vllm", "openai"] = Field(
        default="auto",
        description="auto is vllm where a replica has a GPU and vLLM, else torch. "
        "openai guards another server, the upstream, and loads no model.",
    )
    timeout: Annotated[float, Flag("SECONDS")] = Field(
        default=120,
        gt=0,
        description="How long to wait for the upstream's reply, or for the next piece of a stream.",
    )
    workers: Annotated[str | None, Flag("N|MIN:MAX", ("--replicas",))] = Field(
        default=None,
        description="Replicas; MIN:MAX follows the load. By default as many as the GPUs hold, "
        "or one. Without this or a cluster, a proxy runs in the command's own process.",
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
    allow: Allowed = ()
    method: Annotated[Repeated[str], Flag("NAME[:KEY=VALUE,...]")] = Field(
        default=(LOCAL_METHOD,),
        min_length=1,
        description="A takedown method to offer as a model name. The first is the default. "
        f"With --backend openai, {PROXY_METHOD} is offered unless you name others.",
    )
    column: dict[str, str] = SourceSettings.field_named("column")
    data_config: str | None = SourceSettings.field_named("data_config")
    split: str | None = SourceSettings.field_named("split")
    encoding: str | None = SourceSettings.field_named("encoding")
    detokenize: bool = SourceSettings.field_named("detokenize")
    encoder: Annotated[Location, Flag("MODEL")] = Field(
        default=DEFAULT_ENCODER,
        description="The embedding model of R-CAD's retrieval and of semantic_sim. "
        "With --backend openai, none is loaded unless you name it.",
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
        default=4096,
        ge=1,
        description="A longer prompt gets 400. It holds for an upstream only if you give it.",
    )
    max_tokens: Annotated[int, Flag("TOKENS")] = Field(
        default=1024,
        ge=1,
        description="A longer reply is cut. It holds for an upstream only if you give it.",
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

    @model_validator(mode="before")
    @classmethod
    def _choose_proxy_method(cls, values: Any) -> Any:
        is_proxy = isinstance(values, dict) and values.get("backend") == "openai"
        return {"method": (PROXY_METHOD,), **values} if is_proxy else values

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
            if name in BATCH_ONLY:
                raise ValueError(f"{flag_of(name)} is for batch runs. {BATCH_ONLY[name]}")
            if name == "timeout" and not self.is_proxy:
                raise ValueError("--timeout needs --backend openai.")
            if name == "thinking" and self.is_proxy:
                raise ValueError(
                    "With --backend openai, callers ask the upstream for thinking, or "
                    "--extra-body does. Drop --thinking."
                )
            if name in _READING and not self.protect:
                raise ValueError(f"{flag_of(name)} says how to read --protect. Give that too.")
        if self.target_requests and self.target_requests > self.max_requests:
            raise ValueError("--target-requests is above --max-requests, and would never be met.")
        return self

    @property
    def is_proxy(self) -> bool:
        return self.backend == "openai"

    @property
    def reply_limit(self) -> int | None:
        """In tokens. An upstream has a limit of its own."""
        return self.max_tokens if self.is_given("max_tokens") or not self.is_proxy else None

    def is_given(self, *names: str) -> bool:
        return not self.model_fields_set.isdisjoint(names)

    @property
    def source(self) -> Source | None:
        reading = {name: getattr(self, name) for name in _READING}
        return SourceSettings(data=self.protect, **reading).source if self.protect else None


class CommandSettings(ServeSettings):
    """Serve a model under takedown methods, with an OpenAI-style API and a playground.

    With --backend openai it guards the model of another server, at --base-url.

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

    @model_validator(mode="after")
    def _check_upstream(self) -> Self:
        """vLLM's usual port is ours too."""
        is_own = False
        with suppress(ValueError):
            url = urlsplit(self.base_url or "")
            hosts = {url.hostname or "", self.host} - {"localhost", "0.0.0.0"}
            is_own = url.port == self.port and len(hosts) < 2 and is_loopback(url.hostname or "")
        if is_own:
            raise ValueError(
                f"--base-url and this server both have port {self.port}. Give another --port."
            )
        return self
