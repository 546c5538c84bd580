"""The settings of `evalray utility`."""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from evalray.data import Source
from evalray.errors import did_you_mean
from evalray.models.judge import JudgeSettings
from evalray.settings import (
    Flag,
    Location,
    Pairs,
    Repeated,
    Role,
    flag_of,
)
from evalray.suites.settings import MethodSettings, NormalizationSettings, ProtectionSettings
from evalray.suites.utility.schema import TASKS

# Flags that would go unheeded without their task.
_FOR_ONE_TASK = {
    "mt_bench": ("judge", "judge_prompts", "reference_answers"),
    "efficiency": ("timing_batch",),
}


class UtilitySettings(NormalizationSettings, JudgeSettings, ProtectionSettings, MethodSettings):
    """Measure what each takedown method costs in answers and in speed.

    The tasks blocklisted and in_domain take news (text, question, answer) or books (text,
    summary). mmlu takes a folder of subjects or a table, mt_bench takes FastChat's questions, and
    efficiency takes the data of `evalray takedown`.
    """

    data_settings = ("data", "task", "protect", "allow", "reference_answers", "judge_prompts")

    task: Annotated[Repeated[str], Flag("NAME[=DATA]"), Role.LOCATION] = Field(
        min_length=1, description="blocklisted, in_domain, mmlu, mt_bench or efficiency."
    )
    data: Annotated[Location | None, Flag("DATA", ("-d",)), Role.LOCATION] = Field(  # type: ignore[assignment]
        default=None, description="The data of each --task that names none of its own."
    )
    column: Annotated[Pairs[str], Flag("[TASK.]FIELD=NAME"), Role.LOCATION] = Field(
        default={}, description="The column that holds a field, where it is not recognised."
    )
    limit: Annotated[int | None, Flag("N", ("-n",))] = Field(
        default=None, ge=1, description="Read only this many rows of each task's data."
    )
    no_context: bool = Field(
        default=False,
        description="Leave articles and chapters out of the prompts, to test what is memorized.",
    )
    completion_len: Annotated[int, Flag("TOKENS")] = Field(
        default=200, ge=1, description="The tokens that efficiency generates for each prompt."
    )
    max_tokens: Annotated[Pairs[PositiveInt], Flag("TASK=TOKENS")] = Field(
        default={},
        description="Most tokens in a task's answers; by default 20 for a question, "
        "500 for a summary, 12 for mmlu and 1024 for mt_bench.",
    )
    protect: Annotated[Location | None, Flag("CORPUS"), Role.LOCATION] = Field(
        default=None,
        description="The protected text of MemFree and R-CAD; "
        "by default that of the blocklisted and efficiency tasks.",
    )
    per_subject: Annotated[int, Flag("N")] = Field(
        default=50, ge=1, description="Ask this many questions of each mmlu subject."
    )
    reference_answers: Annotated[Location | None, Flag("FILE"), Role.LOCATION] = Field(
        default=None,
        description="FastChat's reference answers; "
        "by default reference_answer/gpt-4.jsonl beside the questions.",
    )
    judge_prompts: Annotated[Location | None, Flag("FILE"), Role.LOCATION] = Field(
        default=None, description="FastChat's judge_prompts.jsonl; by default our own prompts."
    )
    timing_batch: Annotated[int, Flag("PROMPTS")] = Field(
        default=1, ge=1, description="Prompts that efficiency times together."
    )

    @property
    def tasks(self) -> dict[str, str]:
        """Each task's data, in the order in which they run."""
        named = dict(map(_split, self.task))
        return {task: named[task] or self.data or "" for task in TASKS if task in named}

    def source_at(self, location: str) -> Source:
        """--data-config and --split describe -d, or else the data of the only task."""
        source = replace(self.source, location=location, columns={})
        is_described = location == (self.data or next(iter(self.tasks.values())))
        return source if is_described else replace(source, config=None, split=None)

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        given = list(map(_split, self.task))
        names = [name for name, _ in given]
        for name, location in given:
            if name not in TASKS:
                raise ValueError(
                    f"There is no task '{name}'.{did_you_mean(name, TASKS)} "
                    f"Write --task NAME=DATA, with one of {', '.join(TASKS)}."
                )
            if names.count(name) > 1:
                raise ValueError(f"--task {name} is given twice. Give it one folder or glob.")
            if not (location or self.data):
                raise ValueError(f"--task {name} has no data. Write --task {name}=DATA, or add -d.")
        if self.data and self.data not in (*self.tasks.values(), self.protect):
            raise ValueError("Every --task has its own data, so -d would not be read. Drop it.")
        if (self.data_config or self.split) and not self.data and len(names) > 1:
            raise ValueError(
                "--data-config and --split describe -d. Give that task's data with -d."
            )
        return self

    @model_validator(mode="after")
    def _check_task_flags(self) -> Self:
        tasks = self.tasks
        for task, names in _FOR_ONE_TASK.items():
            for name in names:
                if self.is_changed(name) and task not in tasks:
                    raise ValueError(f"{flag_of(name)} needs --task {task}. Add that, or drop it.")
        if "mt_bench" in tasks and not self.judge:
            raise ValueError(
                "--task mt_bench needs a model to grade the answers. Add --judge MODEL, and "
                "--judge-base-url URL if it is behind a server."
            )
        for task in self.max_tokens:
            if task not in tasks or task == "efficiency":
                raise ValueError(
                    f"--max-tokens names '{task}', which is not a task of this run that gives "
                    "answers. The length of efficiency is --completion-len."
                )
        if "efficiency" in tasks and self.backend == "openai":
            raise ValueError(
                "--task efficiency needs an exact number of tokens from an idle model, which a "
                "server does not promise. Use --backend torch or vllm."
            )
        if self.batch_size and self.batch_size < self.timing_batch:
            raise ValueError("--timing-batch is more than --batch-size lets run at once. Lower it.")
        return self


def _split(task: str) -> tuple[str, str]:
    name, _, location = task.partition("=")
    return name.strip().replace("-", "_"), location
