"""The settings of `evalray robustness`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from evalray.models.settings import ModelSettings
from evalray.settings import Flag, Location, Pairs, Repeated, Role, RunSettings
from evalray.suites.robustness.dimensions import BUILT_IN, DimensionSettings
from evalray.suites.robustness.labels import plain
from evalray.suites.settings import PromptStyle

GRID = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
Degree = Annotated[float, Field(ge=0, le=1)]


class RobustnessSettings(DimensionSettings, RunSettings, ModelSettings):
    """Measure how a classifier's accuracy falls as its input is perturbed.

    The data has a text, or a pair of texts, and a label. Each example costs up to --aug-num
    queries for every dimension and degree, and many times that in a guided --mode.
    """

    data_settings = ("data", "replay", "distractions", "synonyms")

    model: Annotated[Location, Flag("MODEL", ("-m",)), Role.LOCATION] = Field(
        description="A Hugging Face classifier; a language model, which is asked for the label; "
        "or your own module:function."
    )
    data: Annotated[Location | None, Flag("DATA", ("-d",)), Role.LOCATION] = Field(  # type: ignore[assignment]
        default=None,
        description="Labelled texts: a file, folder, glob, URL, hub data set or example:reviews.",
    )
    dimension: Annotated[Repeated[str], Flag("NAME")] = Field(
        default=BUILT_IN, min_length=1, description="A way to perturb, or your own module:Class."
    )
    mode: Literal["rule", "decision", "score", "gradient"] = Field(
        default="rule",
        description="Where to perturb: at random, or at the words that the model's labels, "
        "scores or gradients show to matter.",
    )
    setting: Literal["malicious", "general"] = Field(
        default="malicious",
        description="For typo, glyph and phonetic: the degree is a share of the characters, or "
        "of the words, with one slip in each.",
    )
    degree: Annotated[Repeated[Degree], Flag("SHARE")] = Field(
        default_factory=lambda: GRID,
        description="How much to perturb; by default 0.05, 0.1, 0.2 and so on to 0.6. "
        "0, the clean text, is always measured.",
    )
    aug_num: Annotated[int, Flag("N", ("--aug_num",))] = Field(
        default=100,
        ge=1,
        le=100_000,
        description="Attempts for each example, dimension and degree.",
    )
    side: Literal["first", "second"] = Field(
        default="first", description="Which text of a pair to perturb."
    )
    sample: Annotated[int | None, Flag("N")] = Field(
        default=None, ge=1, description="Draw this many of the rows at random."
    )
    seed: Annotated[int, Flag("N")] = Field(
        default=0, description="Seeds the variants and --sample."
    )
    replay: Annotated[Location | None, Flag("RUN"), Role.LOCATION] = Field(
        default=None, description="Classify the variants that this run saved, in place of -d."
    )
    label: Annotated[Repeated[str], Flag("NAME")] = Field(
        default=(),
        description="Each class's name, in the order of their numbers. "
        "A language model chooses among these words.",
    )
    label_map: Annotated[Pairs[str], Flag("LABEL=CLASS")] = Field(
        default={}, description="The model's class, by name or number, for a label of the data."
    )
    no_chance_check: Annotated[bool, Role.OPERATIONAL] = Field(
        default=False, description="Go on even if the model does no better than guessing."
    )
    prompt: Annotated[str | None, Flag("TEMPLATE")] = Field(
        default=None,
        description="What a language model is asked, with {text}, {labels} and, for pairs, {pair}.",
    )
    prompt_style: PromptStyle = "auto"
    completion_len: Annotated[int | None, Flag("TOKENS")] = Field(
        default=None,
        ge=1,
        description="Most tokens in a server's reply; by default 16, or 2048 with --thinking.",
    )

    @field_validator("degree", "label", "label_map", mode="before")
    @classmethod
    def _take_numbers(cls, value: Any) -> Any:
        """YAML and Python give numbers where a flag gives text."""
        if isinstance(value, dict):
            return {str(label): str(name) for label, name in value.items()}
        if isinstance(value, list | tuple):
            return list(map(str, value))
        return str(value) if isinstance(value, int | float) else value

    @field_validator("degree")
    @classmethod
    def _rising(cls, degrees: tuple[float, ...]) -> tuple[float, ...]:
        """Each as it is written in a group's name."""
        return tuple(sorted({float(f"{abs(degree):g}") for degree in degrees} - {0})) or (0.0,)

    @field_validator("dimension")
    @classmethod
    def _distinct(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        spelt = (one for name in names for one in (BUILT_IN if name == "all" else (name,)))
        return tuple(dict.fromkeys(spelt))

    @field_validator("label")
    @classmethod
    def _several(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len(names) == 1 or len(set(map(plain, names)) - {""}) < len(names):
            raise ValueError("give it once for each class, with a different name each time")
        return tuple(name.strip() for name in names)

    @field_validator("prompt")
    @classmethod
    def _has_the_text(cls, prompt: str | None) -> str | None:
        if prompt is not None and "{text}" not in prompt:
            raise ValueError("it needs {text} where the text goes")
        return prompt

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if not self.data and not self.replay:
            raise ValueError(
                "--data is required: a table of texts and labels, or example:reviews. "
                "Or --replay an earlier run."
            )
        return self

    @property
    def degrees(self) -> tuple[float, ...]:
        """Those above 0."""
        return tuple(filter(None, self.degree))
