"""The settings of `evalray selfcheck`, and those that `evalray serve` shares with it."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from evalray.models.settings import ModelSettings
from evalray.settings import Flag, Location, Role, RunSettings, Settings, flag_of
from evalray.suites.settings import PromptStyle, Specs, TopP

# The paper's.
DEFAULT_SAMPLES = 20
DEFAULT_TOKENS = 256
# Flags that would go unheeded without a model.
_GENERATING = (
    *("revision", "base_url", "thinking", "max_model_len", "system_prompt"),
    *("prompt_style", "max_tokens", "temperature", "top_p", "answer_temperature"),
)


def _as_texts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [f"{scorer}={number}" for scorer, number in value.items()]
    return [str(one) for one in value] if isinstance(value, list | tuple) else [str(value)]


class ScorerSettings(Settings):
    scorer: Specs = Field(
        default=("nli",),
        min_length=1,
        description="How sentences are checked: nli, ngram, bertscore, mqag, prompt, probability "
        "or semantic-entropy, as in nli:model=NAME; or your own module:Class.",
    )
    threshold: Annotated[
        tuple[str, ...], BeforeValidator(_as_texts), Flag("[SCORER=]SCORE"), Role.LOCATION
    ] = Field(default=(), description="Flag the sentences that score above this.")
    threshold_from: Annotated[Location | None, Flag("RUN"), Role.LOCATION] = Field(
        default=None, description="Flag sentences by the thresholds that a labelled run fitted."
    )
    scorer_gpu_mem: Annotated[float, Flag("SHARE"), Role.OPERATIONAL] = Field(
        default=0.3,
        ge=0,
        lt=1,
        description="The share of each GPU that the model leaves of --gpu-mem to the scorers' "
        "models; 0 puts them on CPUs.",
    )


class SelfcheckSettings(ScorerSettings, RunSettings, ModelSettings):
    """Find invented sentences, by checking an answer against other answers to its prompt.

    The data has a prompt column, and -m generates the answers and samples; or it has them ready,
    in the columns response and samples. With sentences and labels, the scorers are judged too.
    """

    model: Annotated[Location | None, Flag("MODEL", ("-m",)), Role.LOCATION] = Field(  # type: ignore[assignment]
        default=None,
        description="The model that writes the answers or samples that the data lacks: a Hugging "
        "Face id, a folder, or the name that a server knows it by.",
    )
    num_samples: Annotated[int | None, Flag("N")] = Field(
        default=None,
        ge=1,
        le=1000,
        description=f"Samples for each answer: by default {DEFAULT_SAMPLES} are generated, and "
        "all the ready ones are used.",
    )
    max_tokens: Annotated[int, Flag("TOKENS", ("--max-new-tokens", "--completion-len"))] = Field(
        default=DEFAULT_TOKENS, ge=1, description="Most tokens in an answer or a sample."
    )
    temperature: Annotated[float, Flag("T")] = Field(
        default=1.0, ge=0.01, description="The temperature of the samples."
    )
    answer_temperature: Annotated[float, Flag("T")] = Field(
        default=0.0, ge=0, description="The temperature of the answer; 0 is greedy."
    )
    top_p: TopP = 1.0
    system_prompt: Annotated[str | None, Flag("TEXT")] = Field(
        default=None, min_length=1, description="A system prompt to put before every prompt."
    )
    prompt_style: PromptStyle = "auto"
    seed: Annotated[int, Flag("N")] = Field(
        default=0, description="Seeds the samples, and MQAG's questions."
    )

    @property
    def computes_locally(self) -> bool:
        from evalray.suites.selfcheck.scorers import parse_scorer

        if self.model and self.backend != "openai":
            return True
        return any(parse_scorer(spec).wants_accelerator for spec in self.scorer)

    @model_validator(mode="after")
    def _check_generating(self) -> Self:
        for name in () if self.model else _GENERATING:
            if self.is_changed(name):
                raise ValueError(
                    f"{flag_of(name)} is for the model that writes the answers. Add -m MODEL, or "
                    "drop it. A scorer's own model is set as in --scorer nli:model=NAME."
                )
        return self
