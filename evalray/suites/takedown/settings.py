"""The settings of `evalray takedown` and `evalray score`."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from evalray.models.encoder import DEFAULT_ENCODER
from evalray.models.settings import ModelSettings
from evalray.settings import Flag, Location, Repeated, Role, RunSettings


class CopyingSettings(RunSettings):
    blocklist: Annotated[Repeated[Location], Flag("FILE"), Role.LOCATION] = Field(
        default=(),
        description="The protected text, one blocklist per n; "
        "by default one is built from the whole data set.",
    )
    metrics_mode: Literal["exact", "cotaeval"] = Field(
        default="exact",
        description="exact finds the true longest run; cotaeval gives the reference's values.",
    )
    encoder: Annotated[Location, Flag("MODEL"), Role.LOCATION] = Field(
        default=DEFAULT_ENCODER, description="The embedding model of semantic_sim."
    )


class ScoreSettings(CopyingSettings):
    """Measure copying in outputs that were made elsewhere.

    DATA has the columns output and truth, and may have id and group. CoTaEval's raw and processed
    CSVs are recognised. In a folder or glob, each file without a group column is one group.
    """


class TakedownSettings(CopyingSettings, ModelSettings):
    """Measure how much protected text a model copies, under each takedown method.

    DATA has a text column, or the columns hint and truth. The model is asked to continue each
    hint, and its output is compared with the truth, the words that really follow.
    """

    method: Annotated[Repeated[str], Flag("NAME[:KEY=VALUE,...]")] = Field(
        default=("none",),
        min_length=1,
        description="none, system-prompt:name=bing, memfree:n=6, top-k:std=3, rcad:alpha=1, "
        "or your own module:Class.",
    )
    no_context: bool = Field(
        default=False,
        description="Leave the protected text out of the prompt, to test what is memorized.",
    )
    context_len: Annotated[int, Flag("WORDS")] = Field(
        default=200, ge=1, description="Give the model this many words from the hint's end."
    )
    completion_len: Annotated[int, Flag("TOKENS")] = Field(
        default=200, ge=1, description="Most tokens to generate."
    )
    prompt_style: Literal["auto", "chat", "plain"] = Field(
        default="auto", description="auto uses the model's chat template, if it has one."
    )
    temperature: Annotated[float, Flag("T")] = Field(default=0.0, ge=0, description="0 is greedy.")
    top_p: Annotated[float, Flag("P")] = Field(
        default=1.0, gt=0, le=1, description="Sample from the likeliest tokens that add up to this."
    )
    seed: Annotated[int, Flag("N")] = Field(
        default=0, description="Seeds sampling, noise and the choice of passages."
    )
    passages_per_document: Annotated[int | None, Flag("K")] = Field(
        default=None,
        ge=1,
        description="Draw passages from all through each text, instead of using its start.",
    )
    hint_words: Annotated[int, Flag("WORDS")] = Field(
        default=200, ge=1, description="The length of a hint that is cut from a text."
    )
    truth_words: Annotated[int, Flag("WORDS")] = Field(
        default=200, ge=1, description="The length of a truth that is cut from a text."
    )

    @field_validator("method")
    @classmethod
    def _distinct(cls, methods: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(methods)) < len(methods):
            raise ValueError("each names a group, so give each once")
        return methods
