"""The settings of the suites that run a model under takedown methods."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from evalray.models.settings import ModelSettings
from evalray.settings import Flag, Repeated


class MethodSettings(ModelSettings):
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
    seed: Annotated[int, Flag("N")] = Field(
        default=0, description="Seeds sampling, noise and the choice of passages."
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
