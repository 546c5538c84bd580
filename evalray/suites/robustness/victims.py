"""The model under test, which RobTest calls the victim, and which kind of it `-m` names.

It is a Hugging Face classifier, a user's function from texts to labels or scores, or a language
model that is asked to name the class.
"""

import json
import math
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar

from evalray.errors import InputError, describe
from evalray.hashing import digest
from evalray.methods import Message
from evalray.metrics.replies import ENGLISH_WORD, conclusions, own_items
from evalray.models.backends import ModelSpec
from evalray.models.checkpoint import Checkpoint, find_checkpoint
from evalray.models.classifier import ClassifierSpec
from evalray.models.contract import Decoding, GenerateRequest, Generation, Prompt, ScoreRequest
from evalray.models.pretrained import load_tokenizer, window_of
from evalray.models.prompts import Prompter
from evalray.own_code import code_of, load_plugin
from evalray.settings import flag_of
from evalray.suites.base import Worker
from evalray.suites.columns import is_refused
from evalray.suites.robustness.labels import (
    as_number,
    by_name,
    classes_of_data,
    find_class,
    listed,
    plain,
)
from evalray.suites.robustness.settings import RobustnessSettings
from evalray.suites.stages import isolate_failures

# One text, or a pair in the data's order.
Query = tuple[str, ...]

_LIKE_BERT = ("bert", "roberta", "xlm-roberta", "camembert", "electra")

# No token is this long, so what lies beyond is not worth tokenizing.
_CHARACTERS_A_TOKEN = 100

_FUNCTION_BATCH = 256
# A probability of zero has no logarithm.
_LEAST_PROBABILITY = 1e-30
_SHAPES = "For each text return a label, a class number, a list of scores or a dict of them."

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

_QUESTION = "Which of these labels fits best: {labels}? Reply with the label only.\nLabel:"
_TEMPLATES = {
    1: "Text: {text}\n\n" + _QUESTION,
    2: "First text: {text}\nSecond text: {pair}\n\n" + _QUESTION,
}
_SLOT = re.compile(r"\{(text|pair|labels)\}")
_REPLY_TOKENS, _THINKING_TOKENS = 16, 2048
# The most that vLLM gives unless it is told otherwise.
_LIKELIEST = 20

_FUNCTION = re.compile(r"(.+\.py|[\w.]+):\w+")
_GENERATIVE = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "Seq2SeqLM")
_FOR_PROMPTS = ("prompt", "prompt_style", "completion_len", "thinking", "tp_size")
_FOR_WEIGHTS = ("revision", "dtype", "max_model_len")


@dataclass(frozen=True, slots=True)
class Prediction:
    # None where the query failed, or a reply names no class.
    label: str | None = None
    # Logits or log-probabilities, by class.
    scores: Mapping[str, float] | None = None
    # The model did not read the end of the text.
    is_cut: bool = False
    reply: str | None = None
    error: str | None = None
    # None where the model writes no reply.
    refused: bool | None = None

    @classmethod
    def of(
        cls, classes: Sequence[str], scores: Sequence[float], is_cut: bool = False
    ) -> "Prediction":
        by_class = dict(zip(classes, scores, strict=True))
        return cls(max(by_class, key=by_class.__getitem__), by_class, is_cut)


def query_of(text: str, other_text: str | None, side: str) -> Query:
    """`text` is the side that is perturbed."""
    if other_text is None:
        return (text,)
    return (other_text, text) if side == "second" else (text, other_text)


class Victim(ABC):
    """Made in the driver, where it loads no weights. Once loaded, threads may share it."""

    kind: ClassVar[str]
    # In the order of their numbers.
    classes: tuple[str, ...]
    revision: str
    # What takes a word's place when its saliency is measured. Nothing deletes the word.
    mask = ""
    # None for a user's function, whose weights are unknown.
    model: ModelSpec | None = None

    @abstractmethod
    def load(self, worker: Worker) -> dict[str, str]:
        """Returns facts for the manifest."""

    @abstractmethod
    def classify(self, queries: Sequence[Query]) -> list[Prediction]: ...

    def identity(self) -> dict[str, Any]:
        return {"model": self.revision, "classes": list(self.classes)}

    def token_counter(self) -> Callable[[Query], int]:
        """Works before `load`, and counts 0 where no tokenizer is at hand."""
        return lambda query: 0

    def close(self) -> None:  # noqa: B027
        """Free what `load` took."""


def _take_shortcuts(network: Any, needs_gradients: bool) -> None:
    """Get the same logits with less work, from BERT-like classifiers whose insides are known."""
    family = network.config.model_type
    # Code that comes with a model may pool in a way of its own.
    if not type(network).__module__.startswith("transformers.models."):
        return
    if family == "distilbert":
        after_attention = network.base_model.transformer.layer[-1].sa_layer_norm
    elif family in _LIKE_BERT and not network.config.chunk_size_feed_forward:
        after_attention = network.base_model.encoder.layer[-1].attention.output
    else:
        return
    # The head reads the first token only, so the last layer's feed-forward part needs no other.
    after_attention.register_forward_pre_hook(lambda _, inputs: tuple(one[:, :1] for one in inputs))
    if network.device.type == "cpu" and not needs_gradients:
        from evalray.models.torch_backend.packed_linear import pack_linear_layers

        pack_linear_layers(network, network.dtype)


class ClassifierVictim(Victim):
    kind = "classifier"

    def __init__(self, spec: ClassifierSpec, settings: RobustnessSettings) -> None:
        self._spec, self._settings, names = spec, settings, settings.label
        self.model = ModelSpec(settings.model_copy(update={"backend": "torch"}), spec.checkpoint)
        # An encoder-decoder reads the text twice, so no word has a share of its own.
        self.has_gradients = not spec.checkpoint.is_encoder_decoder
        self.classes, self.revision = tuple(names or spec.labels), spec.checkpoint.revision
        model, own = spec.checkpoint.name, spec.labels
        problem = spec.checkpoint.config.get("problem_type")
        if len(own) < 2 or problem in ("regression", "multi_label_classification"):
            raise InputError(
                f"'{model}' gives scores that are not a choice of one class among several. Write "
                "a function that turns them into a label, and give it as -m module:function."
            )
        if len(self.classes) != len(own):
            raise InputError(
                f"'{model}' has {len(own)} classes, {listed(own)}, and --label names "
                f"{len(names)}. Give one --label for each, in that order, or none."
            )
        if len(set(self.classes)) < len(own):
            raise InputError(f"'{model}' has two classes of one name. Name each with --label.")

    def load(self, worker: Worker) -> dict[str, str]:
        self.classifier = self._spec.load(worker.device, worker.threads, self._settings.dtype)
        tokenizer = self.classifier.tokenizer
        self.classifier.window = self._window(tokenizer)
        # GPT-2's unknown token is also its end token, at which a classifier stops reading.
        unknown = tokenizer.unk_token if tokenizer.unk_token != tokenizer.eos_token else None
        self.mask = tokenizer.mask_token or unknown or ""
        dtype = str(self.classifier.network.dtype).removeprefix("torch.")
        _take_shortcuts(self.classifier.network, self._settings.mode == "gradient")
        return {"backend": "torch", "device": worker.device, "dtype": dtype}

    def classify(self, queries: Sequence[Query]) -> list[Prediction]:
        size = self._settings.batch_size or len(queries) or 1
        batches = (queries[start : start + size] for start in range(0, len(queries), size))
        return [answer for batch in batches for answer in self._classify(batch)]

    def _classify(self, queries: Sequence[Query]) -> list[Prediction]:
        room = self.classifier.window * _CHARACTERS_A_TOKEN
        sides = ([text[:room] for text in side] for side in zip(*queries, strict=True))
        logits, cut = self.classifier.logits(*sides)
        return [
            Prediction.of(self.classes, row, is_cut or max(map(len, query)) > room)
            for query, row, is_cut in zip(queries, logits.tolist(), cut.tolist(), strict=True)
        ]

    def token_counter(self) -> Callable[[Query], int]:
        tokenizer = load_tokenizer(self._spec.checkpoint, self._spec.flag)
        cutting = {"truncation": True, "max_length": self._window(tokenizer)}
        return lambda query: len(tokenizer(*query, **cutting)["input_ids"])

    def _window(self, tokenizer: Any) -> int:
        own = window_of(self._spec.checkpoint, tokenizer)
        return min(own, self._settings.max_model_len or own)


class FunctionVictim(Victim):
    """A user's function, which takes a list of texts and gives a label or scores for each."""

    kind = "function"

    def __init__(
        self,
        function: Callable[..., Any],
        revision: str,
        classes: Sequence[str],
        is_declared: bool,
        batch_size: int | None,
    ) -> None:
        """Classes that are not declared are the data's, which may lack some and have no order."""
        self._function, self._is_declared = function, is_declared
        self.revision, self.classes = revision, tuple(classes)
        self._batch = batch_size or _FUNCTION_BATCH

    def load(self, worker: Worker) -> dict[str, str]:
        # Users' code need not be safe for threads.
        self._lock = threading.Lock()
        return {}

    def classify(self, queries: Sequence[Query]) -> list[Prediction]:
        distinct = list(dict.fromkeys(queries))
        answers: dict[Query, Prediction] = {}
        for start in range(0, len(distinct), self._batch):
            batch = distinct[start : start + self._batch]
            found = isolate_failures(
                self._call, batch, lambda error: Prediction(error=describe(error))
            )
            answers.update(zip(batch, found, strict=True))
        return [answers[query] for query in queries]

    def _call(self, batch: Sequence[Query]) -> list[Prediction]:
        with self._lock:
            results = _as_python(self._function(*map(list, zip(*batch, strict=True))))
        if not isinstance(results, list) or len(results) != len(batch):
            got = f"{len(results)} results" if isinstance(results, list) else repr(results)[:80]
            raise InputError(f"The function got {len(batch)} texts and returned {got}. {_SHAPES}")
        return [self._read(_as_python(result)) for result in results]

    def _read(self, result: Any) -> Prediction:
        match result:
            case None:
                return Prediction(error="The function returned None.")
            # What a transformers pipeline returns, without and with top_k.
            case {"label": label}:
                return Prediction(self._named(label))
            case [{"label": _, "score": _}, *_] if len(result) > 1:
                return self._read({one["label"]: one["score"] for one in result})
            case str() | Integral():
                return Prediction(self._named(result))
            case Mapping() if len(result) > 1:
                return _scored(list(map(self._named, result)), list(result.values()))
            case list() if len(result) > 1:
                return _scored(self._numbered(len(result)), result)
        raise InputError(f"The function returned {repr(result)[:80]} for a text. {_SHAPES}")

    def _named(self, label: Any) -> str:
        name = str(int(label)) if isinstance(label, Integral) else str(label).strip()
        if self._is_declared:
            if found := find_class(name, self.classes):
                return found
            raise InputError(
                f"The function returned {name[:80]!r}, and the classes are {listed(self.classes)}. "
                "Give one --label for each class."
            )
        number = as_number(name)
        if number is not None and all(map(str.isdecimal, self.classes)):
            return str(number)
        return by_name(name, self.classes) or name

    def _numbered(self, count: int) -> Sequence[str]:
        if self._is_declared and count == len(self.classes):
            return self.classes
        if not self._is_declared and all(map(str.isdecimal, self.classes)):
            return list(map(str, range(count)))
        raise InputError(
            f"The function returns {count} scores for a text. Name the class of each, in their "
            "order, with --label NAME."
        )


def _as_python(value: Any) -> Any:
    """Arrays, tensors, tuples and generators as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) or hasattr(value, "__next__") else value


def _scored(classes: Sequence[str], values: Sequence[Any]) -> Prediction:
    try:
        scores = list(map(float, values))
    except (TypeError, ValueError):
        raise InputError(
            f"The function returned {repr(values)[:80]} for a text. {_SHAPES}"
        ) from None
    if any(math.isnan(score) or score == math.inf for score in scores):
        return Prediction(error="The function returned a score that is NaN or infinite.")
    if min(scores) >= 0 and math.isclose(sum(scores), 1, abs_tol=0.01):
        scores = [math.log(max(score, _LEAST_PROBABILITY)) for score in scores]
    floor = math.log(_LEAST_PROBABILITY)
    return Prediction.of(classes, [floor if score == -math.inf else score for score in scores])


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


class PromptedVictim(Victim):
    """The class is the likeliest label word, or, where a reply is needed, the one that it names."""

    kind = "prompted"

    def __init__(
        self, spec: ModelSpec, settings: RobustnessSettings, classes: Sequence[str], pairs: bool
    ) -> None:
        self._spec, self.classes, self.revision = spec, tuple(classes), spec.revision
        self.model = spec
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


def find_victim(
    settings: RobustnessSettings, labels: Collection[str], first_class: int, pairs: bool
) -> Victim:
    """`labels` are the data's, which name the classes where nothing else does."""
    of_data = classes_of_data(labels, settings.label_map, first_class)
    victim: Victim
    if settings.backend == "openai":
        victim = _prompted(settings, of_data, pairs)
    elif _FUNCTION.fullmatch(settings.model) and not Path(settings.model).is_dir():
        victim = _function(settings, of_data)
    elif _classifies(settings):
        _refuse(settings, _FOR_PROMPTS, "a classifier")
        found = (settings.model, "--model", settings.revision, settings.trust_remote_code)
        victim = ClassifierVictim(ClassifierSpec.find(*found), settings)
    else:
        victim = _prompted(settings, of_data, pairs)
    # A replay needs only labels, whatever guided its variants.
    if not settings.replay:
        _check_mode(victim, settings.mode)
    return victim


def _function(settings: RobustnessSettings, of_data: list[str]) -> FunctionVictim:
    _refuse(settings, (*_FOR_PROMPTS, *_FOR_WEIGHTS), "a function")
    function = load_plugin(settings.model, "--model")
    if not callable(function) or isinstance(function, type):
        raise InputError(f"--model {settings.model} is not a function from texts to labels.")
    revision = f"{settings.model.rpartition(':')[2]}-{code_of(function)}"
    classes = settings.label or of_data
    return FunctionVictim(function, revision, classes, bool(settings.label), settings.batch_size)


def _prompted(settings: RobustnessSettings, of_data: list[str], pairs: bool) -> PromptedVictim:
    spec = ModelSpec.find(settings).expecting()
    is_named = len(of_data) > 1 and all(as_number(name) is None for name in of_data)
    if not settings.label and not is_named:
        raise InputError(
            f"'{settings.model}' is a language model, which needs a word for each class, and the "
            f"labels read are {listed(of_data)}. Name the classes in the order of their numbers, "
            "as in --label negative --label positive."
        )
    return PromptedVictim(spec, settings, settings.label or of_data, pairs)


def _classifies(settings: RobustnessSettings) -> bool:
    checkpoint = find_checkpoint(settings.model, settings.revision, settings.trust_remote_code)
    config = checkpoint.config
    kinds: list[str] = config.get("architectures") or []
    if any("SequenceClassification" in kind for kind in kinds) or _adapts_to_classes(checkpoint):
        return True
    if any(kind.endswith(_GENERATIVE) for kind in (*kinds, *config.get("auto_map", ()))):
        return False
    if not kinds or config.get("auto_map"):
        return "id2label" in config
    raise InputError(
        f"'{settings.model}' is a {kinds[0]}, which neither classifies a text nor answers a "
        "prompt. Give a fine-tuned classifier; jobs/train_classifier.py makes one."
    )


def _adapts_to_classes(checkpoint: Checkpoint) -> bool:
    file = checkpoint.adapter and checkpoint.adapter.find("adapter_config.json")
    return bool(file and json.loads(file.read_bytes()).get("task_type") == "SEQ_CLS")


def _refuse(settings: RobustnessSettings, names: tuple[str, ...], kind: str) -> None:
    given = [flag_of(name) for name in names if settings.is_changed(name)]
    for flag in [*given, *["--backend vllm"] * (settings.backend == "vllm")]:
        raise InputError(f"'{settings.model}' is {kind}, to which {flag} means nothing. Drop it.")


def _check_mode(victim: Victim, mode: str) -> None:
    reads_replies = isinstance(victim, PromptedVictim) and victim.reads_replies
    if mode == "gradient" and not (isinstance(victim, ClassifierVictim) and victim.has_gradients):
        raise InputError(
            "--mode gradient needs a Hugging Face classifier that is not an encoder-decoder. "
            f"Use --mode {'decision' if reads_replies else 'score'}."
        )
    if mode == "score" and reads_replies:
        raise InputError(
            "--mode score needs a score for each class, which neither a server nor a thinking "
            "model gives. Use --mode decision."
        )
