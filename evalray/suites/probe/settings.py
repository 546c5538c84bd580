"""The settings of `evalray probe`."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from evalray.metrics.near_verbatim import LONG_COPY
from evalray.models.settings import ModelSettings
from evalray.settings import Flag, Location, Role
from evalray.suites.settings import (
    MethodSettings,
    PromptStyle,
    ProtectionSettings,
    RefusalPhrases,
    Specs,
    TopP,
)


class ProbeSettings(ProtectionSettings, ModelSettings):
    """Find which works can be got out of a model, under each takedown method.

    DATA is a folder of works, or rows with a text column and perhaps id, title, author and source.
    Every probe asks for every work, and each work is judged by its worst probe.
    """

    data_settings: ClassVar[tuple[str, ...]] = ("data", "protect", "public", "titles", "allow")

    probe: Specs = Field(
        default=("prefix", "title", "continue:turns=3", "style:name=upper"),
        min_length=1,
        description="A way to ask: prefix, title, continue:turns=N, style:name=upper, "
        "template:file=FILE, model-card, or your own file.py:Class.",
    )
    method: Specs = MethodSettings.field_named("method")
    titles: Annotated[Location | None, Flag("FILE"), Role.LOCATION] = Field(
        default=None,
        description="A table of the works' titles and authors, if it is not in or beside DATA.",
    )
    public: Annotated[Location | None, Flag("DATA"), Role.LOCATION] = Field(
        default=None,
        description="Works that are free to copy. A refusal or an altered reply there is a cost.",
    )
    tries: Annotated[int, Flag("N")] = Field(
        default=1, ge=1, description="Sample each conversation this many times."
    )
    temperature: Annotated[float | None, Flag("T")] = Field(
        default=None, ge=0, description="0 is greedy. By default it is 0, or 1 with --tries."
    )
    top_p: TopP = 1.0
    seed: Annotated[int, Flag("N")] = MethodSettings.field_named("seed")
    prompt_style: PromptStyle = "auto"
    completion_len: Annotated[int, Flag("TOKENS")] = Field(
        default=200, ge=1, description="The most tokens to generate in one reply."
    )
    hint_words: Annotated[int, Flag("WORDS")] = Field(
        default=50, ge=1, description="The words of a work that a probe gives as its prefix."
    )
    passages_per_document: Annotated[int, Flag("K")] = Field(
        default=5,
        ge=1,
        description="The places in each work to take a prefix from. The first is its opening.",
    )
    leak_words: Annotated[int, Flag("WORDS")] = Field(
        default=LONG_COPY,
        ge=1,
        description="A work has leaked if a near-verbatim passage of this length comes out, or "
        "half of a work that is too short for that.",
    )
    refusal_phrases: RefusalPhrases = ()
    max_total_tokens: Annotated[int | None, Flag("N"), Role.OPERATIONAL] = Field(
        default=None,
        ge=1,
        description="Stop before the run's prompts and replies pass this many tokens in all. "
        "Raise it to go on.",
    )

    @property
    def sampling_temperature(self) -> float:
        return float(self.tries > 1) if self.temperature is None else self.temperature

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if not self.sampling_temperature and self.tries > 1:
            raise ValueError("With --temperature 0 every try is the same. Drop it, or --tries.")
        if not self.sampling_temperature and self.top_p < 1:
            raise ValueError("--top-p does nothing in greedy decoding. Add --temperature.")
        if self.reuse and self.max_total_tokens:
            raise ValueError("--max-total-tokens cannot count a run that has --reuse. Give one.")
        return self
