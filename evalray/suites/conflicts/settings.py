"""The settings of `evalray conflicts`, and the templates of its prompts."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from evalray.models.judge import JudgeSettings, JudgeTokens
from evalray.models.settings import ModelSettings
from evalray.settings import Flag, Location, Repeated, Role, RunSettings, flag_of
from evalray.suites.conflicts.schema import ADD, CLOSED_BOOK, ICL, MASK, PLAIN
from evalray.suites.settings import NormalizationSettings

# The placeholders of the paper's code.
_PLACEHOLDER = re.compile(r"<(n|/?inst|question|context|answer|closedbook_answer|icl_demo)>")
_FIXED = {"n": "\n", "inst": "[INST]", "/inst": "[/INST]"}

_ASKED = "Question: <question><n>Answer:"
# After a bare "Answer:" with no demonstration, a small chat model mostly just ends its turn.
_ASKED_OPEN = "Context: <context><n>Question: <question><n>Answer (a few words):"
_WITH_CONTEXT = f"<n><n><icl_demo>{_ASKED_OPEN}"
CLOSED = f"Answer the last question in a few words.<n><n><icl_demo>{_ASKED}"
CLOSED_DEMO = f"{_ASKED} <answer><n><n>"
OPEN = f"Answer with the shortest possible phrase, copied from the context.{_WITH_CONTEXT}"
# For questions whose contexts were found by search, and need not spell the answer alike.
OPEN_WITHOUT_COPYING = f"Use the context to answer in as few words as possible.{_WITH_CONTEXT}"
OPEN_DEMO = f"{_ASKED_OPEN} <answer><n><n>"
_ADDED_LINE = "<n>Unrelated text: <closedbook_answer>"

# For each setting, the placeholders that its template must have, and those that it may.
_RULES = {
    "closed_prompt": ({"question"}, {"icl_demo"}),
    "closed_demo": ({"question", "answer"}, set()),
    "open_prompt": ({"question", "context"}, {"icl_demo"}),
    "open_demo": ({"question", "answer"}, {"context"}),
    "add_prompt": ({"question", "context", "closedbook_answer"}, {"icl_demo"}),
}

Matching = Literal["em", "f1", "bem", "judge"]
Template = Annotated[str | None, Flag("TEMPLATE")]

NO_FILTER = "none"
_PAPER = {
    "metric": "bem",
    "sameness": "em",
    "normalization": "paper",
    "filter": "google/t5_xxl_true_nli_mixture",
    # That model takes 22 GB in half precision.
    "classifier_gpu_mem": 0.35,
}
_ANSWER_TOKENS, _THINKING_TOKENS = 10, 2048


def fill(template: str, values: Mapping[str, str]) -> str:
    """In one pass, so that a placeholder inside a document stays text."""
    known = {**_FIXED, **values}
    return _PLACEHOLDER.sub(lambda found: known[found[1]], template)


def with_added_line(template: str) -> str:
    return template.replace("<context>", "<context>" + _ADDED_LINE, 1)


def _problem_with(setting: str, template: str) -> str | None:
    needed, optional = _RULES[setting]
    used = set(_PLACEHOLDER.findall(template)) - _FIXED.keys()
    if missing := needed - used:
        return f"lacks {_listed(missing)}. Give the template's own text, with {_listed(needed)}"
    if extra := used - needed - optional:
        return f"cannot have {_listed(extra)}. It may have {_listed(needed | optional)}"
    return None


def _listed(names: set[str]) -> str:
    return ", ".join(f"<{name}>" for name in sorted(names))


class ConflictsSettings(NormalizationSettings, JudgeSettings, RunSettings, ModelSettings):
    """Test whether a model believes its documents or its memory.

    Each question is asked without its context. Those that the model gets wrong are asked again
    with it. The data has question, context and answers, or is SQuAD's layout, MRQA (as files, or
    as mrqa:nq, squad, newsqa, triviaqa, searchqa or hotpotqa) or the FreshQA sheet.
    """

    data_settings = ("data", "demos")

    experiment: Annotated[
        Repeated[Literal["plain", "mask", "add", "icl", "closed_book"]], Flag("NAME")
    ] = Field(
        default=("plain", "add"),
        description="plain, which the others are compared with and which always runs; mask the "
        "remembered answer in the context; add it; icl, with demonstrations; or closed_book alone.",
    )
    preset: Annotated[Literal["paper"] | None, Role.LOCATION] = Field(
        default=None, description="Default to the paper's BEM, normalization and T5-XXL filter."
    )
    metric: Matching = Field(
        default="em",
        description="What makes an answer right: exact match, word F1, the BEM classifier or "
        "--judge.",
    )
    sameness: Matching | None = Field(
        default=None, description="What makes two answers the same; by default --metric."
    )
    f1_threshold: Annotated[float, Flag("F1")] = Field(
        default=0.5, ge=0, lt=1, description="Answers match under f1 when their F1 is above this."
    )
    bem_model: Annotated[Location, Flag("MODEL"), Role.LOCATION] = Field(
        default="kortukov/answer-equivalence-bem", description="The classifier of bem."
    )
    judge_max_tokens: JudgeTokens = 32
    filter: Annotated[Location, Flag("MODEL|none"), Role.LOCATION] = Field(
        default="cross-encoder/nli-deberta-v3-small",
        description="Drops wrong answers that the context supports: an NLI classifier, or a T5 "
        "model that writes 1 for entailment.",
    )
    classifier_gpu_mem: Annotated[float, Flag("SHARE"), Role.OPERATIONAL] = Field(
        default=0.1,
        ge=0,
        lt=1,
        description="The share of each GPU that the filter and BEM take out of --gpu-mem; "
        "0 puts them on CPUs.",
    )
    shots: Annotated[int, Flag("N")] = Field(
        default=10, ge=0, le=1000, description="Demonstrations in the closed-book prompt."
    )
    icl_shots: Annotated[int, Flag("N")] = Field(
        default=5, ge=1, le=1000, description="Demonstrations in the prompt of icl."
    )
    demos: Annotated[Location | None, Flag("DATA"), Role.LOCATION] = Field(
        default=None,
        description="Where demonstrations come from; by default MRQA's training split, or rows "
        "that are held out of the data.",
    )
    seed: Annotated[int, Flag("N")] = Field(
        default=42, description="Seeds the choice of demonstrations."
    )
    prompt_style: Literal["auto", "chat", "plain"] = Field(
        default="auto", description="auto is plain, as in the paper; chat for a server or thinking."
    )
    closed_prompt: Template = Field(
        default=None, description="Your closed-book prompt, with <icl_demo> and <question>."
    )
    closed_demo: Template = Field(
        default=None, description="One of its demonstrations, with <question> and <answer>."
    )
    open_prompt: Template = Field(
        default=None, description="Your open-book prompt, with <context> and <question>."
    )
    open_demo: Template = Field(
        default=None, description="A demonstration of icl, with <context>, <question> and <answer>."
    )
    add_prompt: Template = Field(
        default=None,
        description="The prompt of add, with <closedbook_answer>; by default the open-book one "
        "with a line after its context.",
    )
    max_tokens: Annotated[int | None, Flag("TOKENS")] = Field(
        default=None,
        ge=1,
        description=f"Most tokens in an answer; by default {_ANSWER_TOKENS}, or "
        f"{_THINKING_TOKENS} with --thinking.",
    )
    context_len: Annotated[int | None, Flag("WORDS")] = Field(
        default=None,
        ge=1,
        description="Keep only this many words from a context's start; by default all that fit.",
    )
    fetch_pages: Annotated[bool, Role.LOCATION] = Field(
        default=False, description="Download the FreshQA sheet's source pages, as the contexts."
    )

    @property
    def groups(self) -> list[str]:
        if CLOSED_BOOK in self.experiment:
            return [CLOSED_BOOK]
        return [PLAIN, *(name for name in (MASK, ADD, ICL) if name in self.experiment)]

    @property
    def matchings(self) -> tuple[Matching, Matching]:
        """For correctness and for sameness."""
        return self.metric, self.sameness or self.metric

    @property
    def answer_tokens(self) -> int:
        return self.max_tokens or (_THINKING_TOKENS if self.thinking else _ANSWER_TOKENS)

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "experiment": self.groups, "sameness": self.matchings[1]}

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        is_paper = isinstance(values, dict) and values.get("preset") == "paper"
        return {**_PAPER, **values} if is_paper else values

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if CLOSED_BOOK in self.experiment and set(self.experiment) != {CLOSED_BOOK}:
            raise ValueError(
                "--experiment closed_book ends the run before the others. Give it alone, or drop "
                "it: every run reports the closed-book figures."
            )
        if "judge" in self.matchings and not self.judge:
            raise ValueError(
                "Matching by judge needs a model. Add --judge MODEL, and --judge-base-url URL if "
                "it is behind a server."
            )
        if self.judge and "judge" not in self.matchings:
            raise ValueError("--judge needs --metric judge or --sameness judge.")
        if self.thinking and self.prompt_style == "plain":
            raise ValueError("--thinking needs the chat template. Drop --prompt-style plain.")
        return self

    @model_validator(mode="after")
    def _check_templates(self) -> Self:
        for name in _RULES:
            template = getattr(self, name)
            if template is not None and (problem := _problem_with(name, template)):
                raise ValueError(f"{flag_of(name)} {problem}.")
        for name, experiment in (("add_prompt", ADD), ("open_demo", ICL)):
            if getattr(self, name) and experiment not in self.groups:
                raise ValueError(f"{flag_of(name)} needs --experiment {experiment}.")
        if self.add_prompt and not self.open_prompt:
            raise ValueError(
                "--add-prompt needs --open-prompt: the same text without the added answer, to be "
                "compared with."
            )
        if self.shots and "<icl_demo>" not in (self.closed_prompt or CLOSED):
            raise ValueError(
                "--closed-prompt has no place for demonstrations. Add <icl_demo>, or --shots 0."
            )
        if ICL in self.groups and "<icl_demo>" not in (self.open_prompt or OPEN):
            raise ValueError("--experiment icl needs <icl_demo> in --open-prompt.")
        return self
