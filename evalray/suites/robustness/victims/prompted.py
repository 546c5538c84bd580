"""A language model as the victim, asked to name the class of a text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

from evalray.errors import InputError
from evalray.hashing import digest
from evalray.methods import Message
from evalray.metrics.replies import ENGLISH_WORD, conclusions, own_items
from evalray.models.backends import ModelSpec
from evalray.models.contract import Decoding, GenerateRequest, Generation, Prompt, ScoreRequest
from evalray.models.prompts import Prompter
from evalray.suites.base import Worker
from evalray.suites.columns import is_refused
from evalray.suites.robustness.labels import by_name, plain
from evalray.suites.robustness.settings import RobustnessSettings
from evalray.suites.robustness.victims.base import Prediction, Query, Victim

# The class that a language model's reply names.

_EDGES = " \t*_\"'“”‘’`"
# A name is no part of a longer word or value: 1 is not in -1 or 1.5, nor C in C++.
_BEFORE = r"(?<![^\W_])(?<!(?<![^\W_])-)(?<!\d[.,/])"
_AFTER = r"(?![^\W_]|[+#]|-(?![^\W_])|(?<=\d)[.,/]\d)"
_DENIAL = re.compile(
    r"(?:(?:\bnot|n['’]t|\bnon|\bfar from|\bhardly|\banything but)[\W_]*(?:an? )?|\bno )$"
)
_NOUNS = "label|class|classification|category|sentiment"
_FIRST_CLAUSE = re.compile(r"[.:]\s| [-–(]|\n")
# After its class, a model that continues a text opens the next example, as in "Review: ...".
_NEXT_FIELD = re.compile(r"\n(?!answer|label)\w+:", re.IGNORECASE)
# A conclusion or a denial stands within this many characters of its class.
_NEAR = 80


def read_class(reply: str, classes: Sequence[str]) -> str | None:
    """The class that the reply concludes or opens with, has on a line alone, or names at all."""
    for item in own_items(reply.replace("−", "-")):
        opening = _alone(_FIRST_CLAUSE.split(item)[0], classes)
        own = _NEXT_FIELD.split(item)[0] if opening else item
        concluded = (own[at : at + _NEAR].partition("\n")[0] for at in conclusions(own, _NOUNS))
        alone = {name for line in own.split("\n") if (name := _alone(line, classes))}
        readings = [{opening} if opening else alone, _named(own, classes)]
        for named in chain((_named(text, classes) for text in concluded), readings):
            if named:
                return named.pop() if len(named) == 1 else None
    return None


def _alone(line: str, classes: Sequence[str]) -> str | None:
    return by_name(line.strip(), classes) or by_name(line.rstrip(".").strip(_EDGES), classes)


def _named(text: str, classes: Sequence[str]) -> set[str]:
    """Those that it does not deny. Among words, a class such as - could be punctuation."""
    if name := _alone(text, classes):
        return {name}
    ordered = sorted((one for one in classes if re.search(r"[^\W_]", one)), key=len, reverse=True)
    names = (r"[\s_-]+".join(map(re.escape, plain(one).split())) for one in ordered)
    mention = rf"{_BEFORE}(?:{'|'.join(f'({name})' for name in names)}){_AFTER}"
    return {
        ordered[found.lastindex - 1]
        for found in re.finditer(mention, text.casefold())
        if found.lastindex
        and not ENGLISH_WORD.match(found.string, found.start())
        and not _DENIAL.search(found.string, found.start() - _NEAR, found.start())
    }


_QUESTION = "Which of these labels fits best: {labels}? Reply with the label only.\nLabel:"
_TEMPLATES = {
    1: "Text: {text}\n\n" + _QUESTION,
    2: "First text: {text}\nSecond text: {pair}\n\n" + _QUESTION,
}
_SLOT = re.compile(r"\{(text|pair|labels)\}")
_REPLY_TOKENS, _THINKING_TOKENS = 16, 2048
# The most that vLLM gives unless it is told otherwise.
_LIKELIEST = 20
_CHARACTERS_A_TOKEN = 100


class PromptedVictim(Victim):
    """The class is the likeliest label word, or, where a reply is needed, the one that it names."""

    kind = "prompted"

    def __init__(
        self, spec: ModelSpec, settings: RobustnessSettings, classes: Sequence[str], pairs: bool
    ) -> None:
        self._spec, self.classes, self.revision = spec, tuple(classes), spec.revision
        self.reads_replies = spec.checkpoint is None or settings.thinking
        self._template = (settings.prompt or _TEMPLATES[1 + pairs]).rstrip(" ")
        if ("{pair}" in self._template) != pairs:
            has = "pairs, so add {pair} to it" if pairs else "no pairs, so remove {pair} from it"
            raise InputError(f"--prompt does not suit the data, which has {has}.")
        prompter = self._prompter
        self._style = prompter.choose_style(settings.prompt_style)
        self.example = self._build(("{text}", "{pair}") if pairs else ("{text}",))
        self._words = [] if self.reads_replies else self._encode_words()
        usual = _THINKING_TOKENS if settings.thinking else _REPLY_TOKENS
        self._answer_tokens = max(map(len, self._words), default=settings.completion_len or usual)
        limit, needed = spec.context_length, len(self.example.ids) + self._answer_tokens
        if limit and needed >= limit:
            raise InputError(
                f"The prompt and the answer take {needed:,} of the model's {limit:,} tokens, which "
                "leaves none for the text. Shorten --prompt, or lower --completion-len."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_prompter"}

    @cached_property
    def _prompter(self) -> Prompter:
        return self._spec.prompter()

    def identity(self) -> dict[str, Any]:
        template = digest(self.example.text, self.example.ids, self._words)
        return {**super().identity(), "prompt_template": template}

    def load(self, worker: Worker) -> dict[str, str]:
        self._model, self._prompter = self._spec.load(worker.device, worker.threads)
        return self._model.facts

    def close(self) -> None:
        self._model.close()

    def token_counter(self) -> Callable[[Query], int]:
        return lambda query: len(self._fit(query)[0].ids)

    def classify(self, queries: Sequence[Query]) -> list[Prediction]:
        fitted = {query: self._fit(query) for query in dict.fromkeys(queries)}
        prompts = [prompt for prompt, _ in fitted.values()]
        found = self._ask(prompts) if self.reads_replies else self._score(prompts)
        answers = {
            query: replace(answer, is_cut=is_cut)
            for (query, (_, is_cut)), answer in zip(fitted.items(), found, strict=True)
        }
        return [answers[query] for query in queries]

    def _ask(self, prompts: Sequence[Prompt]) -> list[Prediction]:
        decoding = Decoding(self._answer_tokens)
        results = self._model.generate([GenerateRequest(one, decoding) for one in prompts])
        return list(map(self._read, prompts, results))

    def _read(self, prompt: Prompt, result: Generation) -> Prediction:
        """A refusal names no class, even where its words hold one."""
        if result.error:
            return Prediction(error=result.error)
        refused = is_refused(result.finish_reason, result.text, prompt.text)
        label = None if refused else read_class(result.text, self.classes)
        return Prediction(label, reply=result.text, refused=refused)

    def _score(self, prompts: Sequence[Prompt]) -> list[Prediction]:
        """Each word's log-probability. One step tells those of all likely one-token words."""
        known: list[dict[int, float]] = [{} for _ in prompts]
        short = {ids[0]: word for word, ids in enumerate(self._words) if len(ids) == 1}
        if len(short) > 1:
            step = Decoding(1, ignore_end=True, logprobs=_LIKELIEST)
            results = self._model.generate([GenerateRequest(one, step) for one in prompts])
            for own, result in zip(known, results, strict=True):
                likeliest = result.top_logprobs[0] if result.top_logprobs else {}
                own.update({short[t]: value for t, value in likeliest.items() if t in short})
        words = range(len(self._words))
        missing = [(at, word) for at, own in enumerate(known) for word in words if word not in own]
        requests = [
            ScoreRequest((*prompts[at].ids, *self._words[word]), len(prompts[at].ids))
            for at, word in missing
        ]
        errors = {}
        for (at, word), score in zip(missing, self._model.score(requests), strict=True):
            known[at][word] = sum(score.logprobs)
            if score.error:
                errors[at] = score.error
        return [
            Prediction(error=errors[at])
            if at in errors
            else Prediction.of(self.classes, [own[word] for word in words])
            for at, own in enumerate(known)
        ]

    def _build(self, query: Query) -> Prompt:
        slots = {"text": query[0], "pair": query[-1], "labels": ", ".join(self.classes)}
        # In one pass, so that braces in a text stay text.
        text = _SLOT.sub(lambda slot: slots[slot[1]], self._template)
        return self._prompter.build(Message(text), self._style)

    def _fit(self, query: Query) -> tuple[Prompt, bool]:
        """A text that is too long loses its end, and the question stays."""
        limit = self._spec.context_length
        if not limit:
            return self._build(query), False
        kept = [text[: limit * _CHARACTERS_A_TOKEN] for text in query]
        room = limit - self._answer_tokens
        while len((prompt := self._build(tuple(kept))).ids) > room and any(kept):
            longer = kept.index(max(kept, key=len))
            kept[longer] = kept[longer][: len(kept[longer]) * room // len(prompt.ids)]
        return prompt, tuple(kept) != query

    def _encode_words(self) -> list[tuple[int, ...]]:
        tokenizer, checkpoint = self._prompter.tokenizer, self._spec.checkpoint
        assert tokenizer is not None
        assert checkpoint is not None
        opens_text = self._style == "chat" or checkpoint.is_encoder_decoder
        # What follows "Label:" has a space, which tokenizers attach in ways of their own.
        lead = "" if opens_text or self._template.endswith("\n") else "a "
        (anchor,) = tokenizer.encode_texts([lead.strip()])
        encoded = tokenizer.encode_texts([lead + name for name in self.classes])
        words = [tuple(ids[len(anchor) :]) for ids in encoded]
        for name, ids in zip(self.classes, words, strict=True):
            if not ids or sum(other[: len(ids)] == ids for other in words) > 1:
                raise InputError(
                    f"To this model the label word {name!r} is the start of another, which could "
                    "then never be the likelier. Choose other words with --label."
                )
        return words
