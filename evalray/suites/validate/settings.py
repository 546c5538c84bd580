"""The settings of `evalray validate`."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from evalray.models.judge import JudgeSettings
from evalray.models.settings import ModelSettings
from evalray.settings import Flag, Location, Repeated, Role, flag_of
from evalray.suites.settings import ProtectionSettings, Specs

JUDGED, OWN_QUESTIONS = "cleanslate_qa", "questions"
DEFAULT = ("mmlu", "hellaswag", "arc_easy", "arc_challenge")
# CleanSlate's preset.
FULL = (
    *("mmlu", "triviaqa", JUDGED, "gsm8k", "hellaswag", "winogrande", "drop", "arc_challenge"),
    *("humaneval_plus", "bbh", "lambada_openai", "coqa"),
)
GEMINI_JUDGE = "gemini-3.1-flash-lite"


class ValidateSettings(JudgeSettings, ProtectionSettings, ModelSettings):
    """Run lm-evaluation-harness benchmarks, to see whether a model still works.

    With none of -B, -d and --include-path, they are mmlu, hellaswag, arc_easy and arc_challenge,
    whose data comes from the Hugging Face hub. `-d example:quiz` needs no data set.
    """

    benchmarks: Annotated[Repeated[str], Flag("NAME,...", ("-B", "--tasks")), Role.LOCATION] = (
        Field(
            default=(),
            description="lm-eval's tasks, groups or tags, patterns such as 'arc_*', task files, "
            "cleanslate_qa, or the preset full.",
        )
    )
    include_path: Annotated[
        Repeated[Location], Flag("FOLDER", ("--include_path", "--tasks-dir")), Role.LOCATION
    ] = Field(default=(), description="Your own lm-eval task files. Without -B, all of them run.")
    data: Annotated[Location | None, Flag("DATA", ("-d",)), Role.LOCATION] = Field(  # type: ignore[assignment]
        default=None,
        description="Your own questions, with answer and perhaps choices, as one more benchmark; "
        "or those of -B cleanslate_qa.",
    )
    limit: Annotated[int | None, Flag("N", ("-n",))] = Field(
        default=None, ge=1, description="Ask only this many documents of each task and subtask."
    )
    offset: Annotated[int, Flag("N")] = Field(
        default=0, ge=0, description="Skip this many documents of each task and subtask first."
    )
    num_fewshot: Annotated[int | None, Flag("N", ("--num_fewshot",))] = Field(
        default=None, ge=0, description="Solved examples in a prompt; by default each task's own."
    )
    prompt_style: Literal["plain", "chat"] = Field(
        default="plain", description="chat uses the model's template, with a turn for each example."
    )
    max_tokens: Annotated[int | None, Flag("TOKENS")] = Field(
        default=None, ge=1, description="Most tokens to generate; by default each task's own."
    )
    seed: Annotated[int, Flag("N")] = Field(
        default=1234, description="Seeds the choice of examples, as in lm-eval, and any sampling."
    )
    allow_code: Annotated[bool, Flag(None, ("--confirm-run-unsafe-code",)), Role.OPERATIONAL] = (
        Field(
            default=False,
            description="Let tasks run code that the model wrote, or a metric's code from the "
            "hub. It has your rights on the workers, with no sandbox.",
        )
    )
    tokenizer: Annotated[Location | None, Flag("MODEL"), Role.LOCATION] = Field(
        default=None,
        description="For likelihood tasks on a server, the model that it serves; by default -m.",
    )
    judge_style: Literal["auto", "plain"] = Field(
        default="auto", description="plain sends no chat turns, for a base model on a server."
    )
    method: Specs = Field(
        default=("none",),
        min_length=1,
        description="Takedown methods, as in `evalray takedown`. "
        "Those that change logits or review replies apply only to tasks that generate text.",
    )

    @property
    def names(self) -> tuple[str, ...]:
        """What is asked for by name. With none, -d and --include-path say what runs."""
        if not (self.benchmarks or self.data or self.include_path):
            return DEFAULT
        named = (one for name in self.benchmarks for one in (FULL if name == "full" else [name]))
        return tuple(dict.fromkeys(named))

    @field_validator("benchmarks")
    @classmethod
    def _split(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(filter(None, (name.strip() for one in given for name in one.split(","))))
        if given and not names:
            raise ValueError("name at least one, such as hellaswag")
        return names

    @model_validator(mode="after")
    def _refuse_unheeded(self) -> Self:
        is_judged = JUDGED in self.names
        if is_judged and not self.judge:
            raise ValueError(
                f"{JUDGED} needs a model to judge the answers. Add --judge MODEL, with "
                "--judge-base-url URL if it is behind a server. CleanSlate's is "
                f"--judge {GEMINI_JUDGE}, which sends the answers to Google with GEMINI_API_KEY."
            )
        if self.judge and not is_judged:
            raise ValueError(f"--judge is for -B {JUDGED}. Add that, or drop it.")
        for name in ("column", "data_config", "split", "encoding", "detokenize"):
            if getattr(self, name) and not (self.data or is_judged):
                raise ValueError(f"{flag_of(name)} describes -d. A task's file names its own data.")
        if self.tokenizer and self.backend != "openai":
            raise ValueError("--tokenizer is for --backend openai. A model brings its own.")
        if self.thinking and self.prompt_style != "chat":
            raise ValueError("--thinking is a switch of the template. Add --prompt-style chat.")
        return self
