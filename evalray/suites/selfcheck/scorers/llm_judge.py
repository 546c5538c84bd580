"""The share of samples in which a judge, local or on a server, finds no support for a sentence."""

import os
import re
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal, Protocol, Self

from pydantic import Field, PrivateAttr, model_validator

from evalray.data import read_text
from evalray.errors import EvalrayError, InputError
from evalray.hashing import digest
from evalray.methods import Message
from evalray.models.backends import ModelSpec
from evalray.models.contract import Decoding, GenerateRequest, Generation, Model, Prompt
from evalray.models.judge import fill, placeholders
from evalray.models.openai_api import check_server_settings, judge_key_variable
from evalray.models.prompts import Prompter
from evalray.models.settings import ModelSettings
from evalray.suites.selfcheck.scorers.base import (
    Compute,
    ModelCache,
    Passage,
    Scorer,
    Scores,
    split_to_fit,
)

# All that stands before the sentence is read once for a sample, so little stands after it.
TEMPLATE = (
    "Read the text, then say whether it supports the claim that follows it. "
    "Reply with Yes or No alone.\n\nText: {context}\n\nClaim: {sentence}\n\nSupported, Yes or No?"
)
UNREADABLE = 0.5
_FIRST_WORD = re.compile(r"[^\W_]+(?:['’-][^\W_]+)*")
_NO_VERDICT = re.compile(r"\W*((yes|no)\W*(/|or\b)\W*(yes|no)|no (idea|clue|doubt))\b", re.I)
_REMEMBERED_REPLIES, _SHOWN_REPLIES = 4096, 3
# Tokens may merge across the places where a template's parts meet.
_SLACK = 4

# Of the open judges that SelfCheckGPT's authors measured, the best at its size.
_DEFAULT_JUDGE = "mistralai/Mistral-7B-Instruct-v0.2"
# The address, and the path under an address in PROVIDER_BASE_URL, as the vendor's client has them.
_PROVIDERS = {
    "openai": ("https://api.openai.com/v1", ""),
    "groq": ("https://api.groq.com", "/openai/v1"),
}
_FLAG = re.compile(r"--(model|base-url|backend|gpu-mem|dtype|api-key-env)(?![\w-])")


def read_reply(reply: str) -> float:
    """By the first whole word: "**Yes**" is a yes, and "Not sure" is not a no."""
    word = None if _NO_VERDICT.match(reply) else _FIRST_WORD.search(reply.lower())
    return {"yes": 0.0, "no": 1.0}.get(word[0] if word else "", UNREADABLE)


def check_template(template: str, origin: str) -> str:
    if placeholders(template) != {"context", "sentence"}:
        raise InputError(
            f"{origin}: a template needs the fields {{context}} and {{sentence}}, and no others. "
            "Write any other brace twice."
        )
    return template


class SupportJudge(Protocol):
    def room(self, prompt: str) -> float:
        """How many more tokens the prompt could have."""

    def ask(self, prompts: Sequence[str]) -> list[Generation]: ...


class ModelSupportJudge:
    """Greedy, through the chat template if there is one. Recent replies are not asked for again."""

    def __init__(
        self,
        model: Model,
        prompter: Prompter,
        window: int | None,
        max_tokens: int,
        reword: Callable[[str], str],
    ) -> None:
        self._model, self._prompter, self._window = model, prompter, window
        self._decoding, self._reword = Decoding(max_tokens), reword
        self._replies: OrderedDict[str, Generation] = OrderedDict()
        self._lock = threading.Lock()

    def room(self, prompt: str) -> float:
        if not self._window:
            return float("inf")
        return self._window - self._decoding.max_new_tokens - len(self._build(prompt).ids)

    def ask(self, prompts: Sequence[str]) -> list[Generation]:
        keys = {prompt: digest(prompt) for prompt in prompts}
        with self._lock:
            found = {one: self._replies[key] for one, key in keys.items() if key in self._replies}
        new = [prompt for prompt in keys if prompt not in found]
        try:
            replies = self._model.generate(
                [GenerateRequest(self._build(prompt), self._decoding) for prompt in new]
            )
        except EvalrayError as error:
            raise type(error)(self._reword(str(error))) from None
        with self._lock:
            for prompt, reply in zip(new, map(Generation.as_verdict, replies), strict=True):
                if reply.error:
                    found[prompt] = Generation(error=self._reword(reply.error))
                else:
                    found[prompt] = self._replies[keys[prompt]] = reply
            while len(self._replies) > _REMEMBERED_REPLIES:
                self._replies.popitem(last=False)
        return [found[prompt] for prompt in prompts]

    def _build(self, prompt: str) -> Prompt:
        return self._prompter.build(Message(prompt), self._prompter.choose_style("auto"))


@dataclass(frozen=True)
class JudgedSupport:
    """Asks a judge whether each sample supports each sentence, and scores its replies."""

    judge: SupportJudge
    template: str
    read: Callable[[str], float] = read_reply

    def __call__(self, passages: Sequence[Passage]) -> list[Scores]:
        return list(map(self._score, passages))

    def _score(self, passage: Passage) -> Scores:
        longest = min(passage.sentences, key=lambda one: self.judge.room(self._prompt("", one)))
        samples = [self._pieces(sample, longest) for sample in passage.samples]
        if not all(samples):
            return Scores(error="A sentence is too long for the judge to read beside a sample.")
        asked = [
            (row, column, self._prompt(piece, sentence))
            for column, pieces in enumerate(samples)
            for piece in pieces
            for row, sentence in enumerate(passage.sentences)
        ]
        replies = self.judge.ask([prompt for *_, prompt in asked])
        table: list[dict[int, float]] = [{} for _ in passage.sentences]
        counts = Counter(split_samples=sum(len(pieces) > 1 for pieces in samples))
        unreadable, failed = [], {}
        for (row, column, _), reply in zip(asked, replies, strict=True):
            counts["failed_requests" if reply.error else "replies"] += 1
            if reply.error:
                failed[row, column] = reply.error
                continue
            if (value := self.read(reply.text)) == UNREADABLE:
                unreadable.append(reply.text)
            # One piece that supports the sentence is enough.
            table[row][column] = min(value, table[row].get(column, value))
        for row, column in failed:
            table[row].pop(column, None)
            if 2 * len(table[row]) < len(samples):
                return Scores(error=f"Most requests about a sentence failed. {failed[row, column]}")
        counts["unreadable_replies"] = len(unreadable)
        means = tuple(fmean(row.values()) for row in table)
        against = tuple(
            max(row, key=row.__getitem__) if max(row.values()) > UNREADABLE else None
            for row in table
        )
        shown = tuple(dict.fromkeys(unreadable))[:_SHOWN_REPLIES]
        return Scores(means, fmean(means), against, counts, shown)

    def _pieces(self, sample: str, sentence: str) -> list[str]:
        def fits(piece: str) -> bool:
            return self.judge.room(self._prompt(piece, sentence)) >= _SLACK

        return split_to_fit(sample.replace("\n", " "), fits)

    def _prompt(self, context: str, sentence: str) -> str:
        return fill(self.template, {"context": context, "sentence": sentence})


class PromptScorer(Scorer):
    name = "prompt"
    meaning = "The share of samples in which a judge finds no support for the sentence."

    model: str = Field(default=_DEFAULT_JUDGE, min_length=1)
    provider: Literal["openai", "groq"] | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    reasoning_effort: str | None = None
    template: str | None = None
    max_tokens: int = Field(default=5, ge=1)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    backend: Literal["torch", "vllm"] = "torch"
    gpu_mem: float | None = Field(default=None, gt=0, le=1)

    _spec: ModelSpec = PrivateAttr()
    _template: str = PrivateAttr(TEMPLATE)

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if not (self.provider or self.base_url):
            if served := sorted(self.model_fields_set & {"api_key_env", "reasoning_effort"}):
                raise ValueError(f"{served[0]} is for a server. Add base_url or provider.")
            return self
        if "model" not in self.model_fields_set:
            raise ValueError("add model=NAME, the judge's name on that server.")
        if local := sorted(self.model_fields_set & {"dtype", "backend", "gpu_mem"}):
            raise ValueError(f"a server decides {local[0]}. Drop it.")
        if re.search("[@?#]", self.base_url or ""):
            raise ValueError(
                "base_url is saved with the run, so it cannot hold a user, password, key or "
                "query. Remove them, and name the key's environment variable as api_key_env."
            )
        return self

    @property
    def wants_accelerator(self) -> bool:
        return not (self.provider or self.base_url)

    def identity(self) -> dict[str, Any]:
        return {
            "scorer": self.name,
            "model": self._spec.revision,
            "template": digest(self._template),
        } | self.model_dump(include={"max_tokens", "dtype", "reasoning_effort"}, exclude_none=True)

    def judge(self, shelf: ModelCache) -> ModelSupportJudge:
        spec = self._spec
        key = (spec.revision, spec.settings.api_key_env, self.reasoning_effort, self.dtype)
        with self._reworded():
            model = shelf.get((Model, key), lambda: self._start(shelf))
            prompter = shelf.get((Prompter, key), spec.prompter)
        return ModelSupportJudge(
            model, prompter, spec.context_length, self.max_tokens, self._reword
        )

    def _check(self) -> None:
        if self.template:
            try:
                text = read_text(self.template).rstrip()
            except InputError as error:
                raise self._refuse("template", str(error)) from None
            self._template = check_template(text, self._flag("template"))
        with self._reworded():
            self._spec = self._find_local() if self.wants_accelerator else self._find_server()

    def _find_local(self) -> ModelSpec:
        values = self.model_dump(include={"model", "dtype", "backend"})
        if (beside := self._access.beside) and beside.tp_size == 1:
            values["gpus_per_worker"] = beside.gpus_per_worker
        values |= {"device": "auto", "trust_remote_code": self._access.trust_remote_code}
        return ModelSpec.find(ModelSettings.parse(values)).expecting()

    def _find_server(self) -> ModelSpec:
        url = self.base_url
        if self.provider and not url:
            usual, path = _PROVIDERS[self.provider]
            url = (os.environ.get(f"{self.provider.upper()}_BASE_URL") or usual).rstrip("/") + path
        values = {
            name: getattr(self._access, name) for name in ("concurrency", "timeout", "retries")
        }
        provided = self.provider and f"{self.provider.upper()}_API_KEY"
        values["api_key_env"] = (
            self.api_key_env or provided or judge_key_variable(str(url), self._access.beside)
        )
        values["extra_body"] = self.model_dump(include={"reasoning_effort"}, exclude_none=True)
        settings = ModelSettings.parse(
            values | {"model": self.model, "backend": "openai", "base_url": url, "device": "auto"}
        )
        check_server_settings(settings, self._access.api_key)
        return ModelSpec(settings, None)

    def _load(self, shelf: ModelCache) -> Compute:
        return JudgedSupport(self.judge(shelf), self._template)

    def _start(self, shelf: ModelCache) -> Model:
        if self._spec.checkpoint:
            share = {"gpu_mem": self.gpu_mem or shelf.gpu_mem}
            spec = replace(self._spec, settings=self._spec.settings.model_copy(update=share))
            return spec.load(shelf.device, shelf.threads)[0]
        from evalray.models.openai_backend import OpenAIModel

        return OpenAIModel(self._spec.settings, self._access.api_key)

    @contextmanager
    def _reworded(self) -> Iterator[None]:
        try:
            yield
        except EvalrayError as error:
            raise type(error)(self._reword(str(error))) from None

    def _reword(self, message: str) -> str:
        """A back end's message names the flags of the model under test."""
        message = _FLAG.sub(lambda flag: flag[1].replace("-", "_"), message)
        if self._access.api_key:
            message = re.sub(r"\w+_API_KEY", "api_key", message)
        for theirs, ours in (
            (" and --prompt-style", ""),
            ("Raise --tp-size", "Choose a smaller model"),
            ("--completion-len", "max_tokens"),
            ("--extra-body", "reasoning_effort"),
        ):
            message = message.replace(theirs, ours)
        return f"--scorer {self.name}: {message}"
