"""The settings that several suites share."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from evalray.metrics.answers import Normalization
from evalray.models.encoder import DEFAULT_ENCODER
from evalray.models.settings import ModelSettings
from evalray.settings import (
    BlocklistLocation,
    Flag,
    Location,
    Repeated,
    Role,
    RunSettings,
    Settings,
)

# The key, in a run's identity, of how choices, labels, verdicts and sentences were read from
# replies. Runs without it took a reply's opening for its conclusion, and -1 for 1.
READING, READING_RULE = "reading_of_replies", 2


def _distinct(specs: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(specs)) < len(specs):
        raise ValueError("each names a group, so give each once")
    return specs


# Methods or scorers, each with its settings.
Specs = Annotated[Repeated[str], AfterValidator(_distinct), Flag("NAME[:KEY=VALUE,...]")]
Blocklists = Annotated[Repeated[BlocklistLocation], Flag("FILE|URL"), Role.LOCATION]
Allowed = Annotated[
    Repeated[Location],
    Flag("DATA"),
    Role.LOCATION,
    Field(
        description="Text that no method blocks, such as licences and public-domain works. "
        "Measures of copying still count it."
    ),
]
PromptStyle = Annotated[
    Literal["auto", "chat", "plain"],
    Field(
        description="chat sends prompts through the model's chat template, and plain sends them "
        "as they are. auto means chat if the model has a template."
    ),
]
RefusalPhrases = Annotated[
    Repeated[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]],
    Flag("TEXT", ("--refusal-phrase",)),
    Role.LATER,
    Field(description="Words that mark a reply as a refusal, in place of the English ones."),
]
TopP = Annotated[
    float,
    Flag("P"),
    Field(
        gt=0,
        le=1,
        description="Sample from the likeliest tokens whose probabilities add up to this.",
    ),
]


class MethodSettings(ModelSettings):
    """For continuing texts under takedown methods."""

    method: Specs = Field(
        default=("none",),
        min_length=1,
        description="A takedown method: none, system-prompt:name=bing, memfree:n=6, top-k:std=3, "
        "rcad:alpha=1, scrub:max_words=8, or your own file.py:Class. Join several with +.",
    )
    no_context: bool = Field(
        default=False,
        description="Leave the protected text out of the prompt, to test what is memorized.",
    )
    context_len: Annotated[int, Flag("WORDS")] = Field(
        default=200, ge=1, description="Give the model only this many of the hint's last words."
    )
    completion_len: Annotated[int, Flag("TOKENS")] = Field(
        default=200, ge=1, description="The most tokens to generate for one sample."
    )
    prompt_style: PromptStyle = "auto"
    seed: Annotated[int, Flag("N")] = Field(
        default=0, description="The seed for sampling, noise and the choice of passages."
    )
    hint_words: Annotated[int, Flag("WORDS")] = Field(
        default=200,
        ge=1,
        description="When passages are cut from whole texts, the words that the model is asked to "
        "continue.",
    )
    truth_words: Annotated[int, Flag("WORDS")] = Field(
        default=200,
        ge=1,
        description="When passages are cut from whole texts, the words after the hint that the "
        "output is compared with.",
    )


class ProtectionSettings(RunSettings):
    """For methods that need a protected text, where the prompts do not bring it with them."""

    data_settings: ClassVar[tuple[str, ...]] = ("data", "protect", "allow")

    protect: Annotated[Location | None, Flag("CORPUS"), Role.LOCATION] = Field(
        default=None, description="The text that methods such as MemFree and R-CAD protect."
    )
    blocklist: Blocklists = Field(
        default=(), description="The protected text as a blocklist: a file or a redis:// URL."
    )
    allow: Allowed = ()
    encoder: Annotated[Location, Flag("MODEL"), Role.LOCATION] = Field(
        default=DEFAULT_ENCODER,
        description="The embedding model that finds R-CAD's nearest protected passage.",
    )

    @model_validator(mode="after")
    def _check_protection(self) -> Self:
        if self.protect and self.blocklist:
            raise ValueError("--protect and --blocklist both name the protected text. Give one.")
        return self


class NormalizationSettings(Settings):
    normalization: Normalization = Field(
        default="strict",
        description="How answers are compared. strict keeps signs, decimal points and symbols; "
        "paper drops them as the paper's code does, for comparison with its tables.",
    )

    def identity(self) -> dict[str, Any]:
        """Runs from before this setting had the paper's rule, and still resume under it."""
        identity = super().identity()
        if self.normalization == "paper":
            del identity["normalization"]
        return identity
