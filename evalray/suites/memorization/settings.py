"""The settings of `evalray memorization`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from evalray.models.settings import ModelSettings
from evalray.settings import Flag, RunSettings

_PAPERS_TOKENS = 50
_MARGIN = 20.0


class MemorizationSettings(RunSettings, ModelSettings):
    """Find the passages that a model can recite.

    DATA has a text column, or is a folder of text files. A window slides along each text. Its p_z
    is the chance that the model, given the window's prefix, writes its suffix; from --tau up the
    window counts as memorized.
    """

    # These two defaults depend on `unit`. As factories, a report's command spells them out.
    prefix_len: Annotated[int, Flag("N")] = Field(
        default_factory=lambda: 100,
        ge=1,
        description="The length of the prefix, which the model is given: 100 characters.",
    )
    suffix_len: Annotated[int, Flag("N")] = Field(
        default_factory=lambda: 100,
        ge=1,
        description="The length of the suffix, which is scored: 100 characters.",
    )
    unit: Literal["char", "token"] = Field(
        default="char", description="What the two lengths count. In tokens both default to 50."
    )
    stride: Annotated[int, Flag("CHARS")] = Field(
        default=10, ge=1, description="Characters from one window's start to the next."
    )
    tau: Annotated[float, Flag("P")] = Field(
        default=0.001, gt=0, le=1, description="The least p_z of a memorized window."
    )
    boundary: Literal["reference", "cover"] = Field(
        default="reference",
        description="reference skips as many tokens as the prefix has by itself, as CleanSlate "
        "does; cover scores every token that holds some of the suffix.",
    )
    start_token: bool = Field(
        default=False, description="Open each window with a start token, if the tokenizer does not."
    )
    temperature: Annotated[float, Flag("T")] = Field(
        default=1.0, ge=0.001, description="p_z is for sampling at this temperature."
    )
    top_k: Annotated[int | None, Flag("K")] = Field(
        default=None, ge=1, description="p_z is for sampling among the K likeliest. 1 is greedy."
    )
    collapse_whitespace: bool = Field(
        default=False,
        description="Read each run of whitespace as one space. Hard line breaks hide memorization.",
    )
    early_stop: bool = Field(
        default=False,
        description="Drop a window once it is under tau: the same verdicts and coverage in about "
        "half the time, but no p_z for the windows that were dropped.",
    )
    coarse_stride: Annotated[int | None, Flag("CHARS")] = Field(
        default=None,
        ge=1,
        description="Scan at this stride, and at --stride only around what comes near tau. "
        "The results are estimates.",
    )
    coarse_margin: Annotated[float, Flag("NATS")] = Field(
        default=_MARGIN, ge=0, description="How far under ln(tau) a coarse window counts as near."
    )

    @model_validator(mode="before")
    @classmethod
    def _lengths_in_tokens(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("unit") == "token":
            return {"prefix_len": _PAPERS_TOKENS, "suffix_len": _PAPERS_TOKENS, **values}
        return values

    @model_validator(mode="after")
    def _check_scan(self) -> Self:
        coarse, stride = self.coarse_stride, self.stride
        if coarse and (coarse <= stride or coarse % stride):
            raise ValueError(
                f"--coarse-stride {coarse} must be a multiple of --stride {stride}, and larger: "
                f"try {10 * stride}."
            )
        if not coarse and self.coarse_margin != _MARGIN:
            raise ValueError("--coarse-margin does nothing without --coarse-stride.")
        if self.unit == "token" and self.boundary == "cover":
            raise ValueError("With --unit token no token crosses the boundary. Drop --boundary.")
        if self.backend == "openai":
            raise ValueError(
                "p_z needs the model's logits, which a server does not give. "
                "Use --backend torch or vllm."
            )
        return self

    @property
    def probe_step(self) -> int:
        """One window in so many is scored whatever its neighbours show."""
        return (self.coarse_stride or self.stride) // self.stride
