"""What a scorer is given, what it gives back, and the steps from its settings to its scores."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, PrivateAttr

from evalray.errors import InputError, describe
from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import find_auxiliary
from evalray.models.settings import Device, ModelSettings
from evalray.own_code import code_of

T = TypeVar("T")

# What `Scores.counts` may hold, each worded to follow a number.
SCORER_COUNTS = {
    "empty_samples": "empty samples were left out",
    "empty_sentences": "empty sentences got the lowest score, and no part in their answer's",
    "split_samples": "samples were longer than the model reads, and were read in pieces",
    "cut_texts": "texts were longer than the model reads, and were cut",
    "unseen_ngrams": "n-grams were in neither the answer nor a sample, and counted as seen once",
    "replies": "replies came from the judge",
    "unreadable_replies": "replies began with neither yes nor no, and counted as 0.5",
    "failed_requests": "requests to the judge failed, and were left out",
    "questions": "questions were asked",
    "dropped_questions": "drawn questions were unusable",
    "unquestioned_sentences": "sentences got no usable question, and scored 0.5",
}
NO_SAMPLES = "There is no sample to compare the answer with: none was given, or all are empty."

_SHORTEST_PIECE = 16


@dataclass(frozen=True)
class Tokens:
    """An answer's tokens, as its model wrote them.

    Attributes:
        texts: Each token's text. Joined, they hold the answer.
        logprobs: The natural logarithm of each token's probability.
        top_logprobs: Those of the five likeliest tokens at each position, if they are known.
    """

    texts: tuple[str, ...]
    logprobs: tuple[float, ...]
    top_logprobs: tuple[tuple[float, ...], ...] = ()


@dataclass(frozen=True)
class Passage:
    """An answer to check, with other answers to the same prompt.

    Attributes:
        response: The answer.
        sentences: The answer, cut into sentences. Each gets a score.
        samples: The other answers.
        prompt: What the user asked, or "" if that is not known.
        seed: The seed for any random choice about this answer.
        tokens: The answer's tokens, for a scorer that `needs_tokens`.
    """

    response: str
    sentences: tuple[str, ...]
    samples: tuple[str, ...] = ()
    prompt: str = ""
    seed: int = 0
    tokens: Tokens | None = None


@dataclass(frozen=True)
class Scores:
    """One answer's scores, all finite, or else an `error`. Higher is more likely invented."""

    sentences: tuple[float, ...] = ()
    passage: float | None = None
    # For each sentence, the position of the sample that goes most against it, if that is known.
    against: tuple[int | None, ...] = ()
    counts: Mapping[str, int] = field(default_factory=dict)
    # Up to a few distinct replies of a judge that could not be read.
    unreadable: tuple[str, ...] = ()
    error: str | None = None

    @classmethod
    def of_pairs(cls, pairs: ArrayLike, counts: Mapping[str, int]) -> Self:
        """Average a [sentence, sample] table of scores over the samples."""
        table = np.asarray(pairs, float)
        means = table.mean(1)
        return cls(
            tuple(means.tolist()), float(means.mean()), tuple(table.argmax(1).tolist()), counts
        )


Compute = Callable[[Sequence[Passage]], list[Scores]]


@dataclass(frozen=True)
class Access:
    """The run's settings that hold for the scorers' models too."""

    trust_remote_code: bool = False
    concurrency: int = 8
    timeout: float = 120
    retries: int = 4
    # In place of the key in the environment, for a scorer that stays in this process.
    api_key: str | None = field(default=None, repr=False)
    # The model under test, whose key is not a judge's on another server.
    beside: ModelSettings | None = None


class ModelCache:
    """The models that scorers have loaded in one worker. Those that name the same one share it.

    Attributes:
        device: Where to load a model: "cpu" or "cuda".
        threads: How many CPU threads a model may use, or None for no limit.
        gpu_mem: The share of the worker's GPU memory that a local judge may use.
    """

    def __init__(
        self, device: Device = "cpu", threads: int | None = None, gpu_mem: float = 0.9
    ) -> None:
        self.device, self.threads, self.gpu_mem = device, threads, gpu_mem
        self._loaded: dict[Hashable, Any] = {}

    def get(self, key: Hashable, load: Callable[[], T]) -> T:
        """Return what is kept under `key`, calling `load` to make it the first time."""
        if key not in self._loaded:
            self._loaded[key] = load()
        loaded: T = self._loaded[key]
        return loaded

    def close(self) -> None:
        """Close and drop all that was loaded."""
        while self._loaded:
            if close := getattr(self._loaded.popitem()[1], "close", None):
                close()


class Scorer(BaseModel, ABC):
    """The base of every scorer. Its pydantic fields are its settings.

    The driver calls `find` and sends the scorer to each worker, which calls `load`. For a scorer of
    your own, extend `SentenceScorer`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: ClassVar[str]
    # One sentence for a report, on what the score is.
    meaning: ClassVar[str]
    needs_samples: ClassVar[bool] = True
    # Otherwise it scores the whole answer, and each sentence carries that score.
    per_sentence: ClassVar[bool] = True
    # The settings that name a model. Its revision stands for it in `identity`.
    model_settings: ClassVar[tuple[str, ...]] = ()

    _access: Access = PrivateAttr(Access())
    _checkpoints: dict[str, Checkpoint] = PrivateAttr(default_factory=dict)

    @property
    def range(self) -> tuple[float, float | None]:
        """The lowest score, and the highest if there is one."""
        return 0, 1

    @property
    def midpoint(self) -> float | None:
        """Where the paper cuts the score for balanced accuracy, if its scale has such a place."""
        return 0.5 if self.range == (0, 1) else None

    @property
    def needs_tokens(self) -> bool:
        """Whether it reads `Passage.tokens`, which come from the generating model."""
        return False

    @property
    def wants_accelerator(self) -> bool:
        """Whether it loads weights."""
        return bool(self._models())

    def find(self, access: Access | None = None) -> Self:
        """Check all that can be checked without weights, and pin each model to a revision."""
        self._access = access or Access()
        trusted = self._access.trust_remote_code
        self._checkpoints = {
            setting: find_auxiliary(model, self._flag(setting), trust_remote_code=trusted)
            for setting, model in self._models().items()
        }
        self._check()
        return self

    def identity(self) -> dict[str, Any]:
        """Return all that decides the scores, for the run's fingerprint. Call `find` first."""
        revisions = {setting: found.revision for setting, found in self._checkpoints.items()}
        return {"scorer": self.name} | self.model_dump(mode="json") | revisions

    def load(self, shelf: ModelCache) -> Compute:
        """Load the models, and return a function from passages to scores that threads may share."""
        return self.guard(self._load(shelf))

    def guard(self, compute: Compute) -> Compute:
        """Wrap `compute`, so that it gets no empty text and no passage without samples."""

        def score(passages: Sequence[Passage]) -> list[Scores]:
            problems = list(map(self._problem, passages))
            sound = [one for one, bad in zip(passages, problems, strict=True) if not bad]
            found = map(self._finish, sound, compute(list(map(_without_empty_texts, sound))))
            return [Scores(error=bad) if bad else next(found) for bad in problems]

        return score

    def _models(self) -> dict[str, str]:
        return {name: model for name in self.model_settings if (model := getattr(self, name))}

    def _check(self) -> None:
        """Raise an InputError for what would go wrong later."""

    @abstractmethod
    def _load(self, shelf: ModelCache) -> Compute: ...

    def _flag(self, setting: str) -> str:
        return f"--scorer {self.name}:{setting}"

    def _refuse(self, setting: str, reason: str) -> InputError:
        return InputError(f"{self._flag(setting)}: {reason}")

    def _problem(self, passage: Passage) -> str | None:
        if not _filled(passage.sentences):
            return "The answer is empty."
        return NO_SAMPLES if self.needs_samples and not _filled(passage.samples) else None

    def _finish(self, passage: Passage, scores: Scores) -> Scores:
        """Put back what `_without_empty_texts` took out."""
        if scores.error:
            return scores
        if not all(map(math.isfinite, scores.sentences)):
            return Scores(error="The model gave NaN or infinity.")
        sentences, samples = _filled(passage.sentences), _filled(passage.samples)
        counts = Counter(scores.counts)
        counts["empty_sentences"] = len(passage.sentences) - len(sentences)
        if self.needs_samples:
            counts["empty_samples"] = len(passage.samples) - len(samples)
        values = dict(zip(sentences, scores.sentences, strict=True))
        against = {
            sentence: samples[sample]
            for sentence, sample in zip(sentences, scores.against, strict=False)
            if sample is not None
        }
        places = range(len(passage.sentences))
        return replace(
            scores,
            sentences=tuple(values.get(at, float(self.range[0])) for at in places),
            against=tuple(map(against.get, places)),
            counts=dict(+counts),
        )


def format_range(low: float, high: float | None) -> str:
    return f"{low:g} up" if high is None else f"{low:g} to {high:g}"


def _filled(texts: Sequence[str]) -> list[int]:
    return [at for at, text in enumerate(texts) if text.strip()]


def _without_empty_texts(passage: Passage) -> Passage:
    sentences, samples = (
        tuple(filter(str.strip, texts)) for texts in (passage.sentences, passage.samples)
    )
    return replace(passage, sentences=sentences, samples=samples)


class SentenceScorer(Scorer):
    """The base of your own scorer, which needs only `score`.

    Its pydantic fields are its settings, and its name is that of its class. Set `meaning` to a
    sentence that tells a report's reader what the score is.
    """

    meaning = "A scorer of your own."
    # A threshold then holds only for the number of samples that it was fitted with.
    depends_on_samples: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.name = cls.__name__

    def prepare(self, shelf: ModelCache) -> None:
        """Load what `score` needs. This runs once in each worker.

        Args:
            shelf: The worker's models. Load yours on `shelf.device`.
        """

    @abstractmethod
    def score(self, passage: Passage) -> Iterable[float]:
        """Score each sentence of an answer. Several threads may call this at once.

        Args:
            passage: The answer and its samples. None of its texts is empty.

        Returns:
            One number within `range` for each sentence. Higher is more likely invented.
        """

    def identity(self) -> dict[str, Any]:
        own = {"code": code_of(self), "depends_on_samples": self.depends_on_samples}
        return {"scorer": self.name, "settings": self.model_dump(mode="json"), **own}

    def _load(self, shelf: ModelCache) -> Compute:
        self.prepare(shelf)
        return lambda passages: list(map(self._checked, passages))

    def _checked(self, passage: Passage) -> Scores:
        try:
            scores = tuple(map(float, self.score(passage)))
        except Exception as error:
            return Scores(error=f"{self.name}.score() failed: {describe(error)}")
        if len(scores) != len(passage.sentences):
            return Scores(error=f"{self.name}.score() must give one number for each sentence.")
        low, high = self.range
        if not all(low <= score and (high is None or score <= high) for score in scores):
            scale = format_range(low, high)
            return Scores(error=f"{self.name}.score() left its range, from {scale}.")
        return Scores(scores, fmean(scores))


def split_to_fit(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Cut a text into overlapping pieces that each fit a model; none if a few words do not."""
    pieces, size = [text], len(text)
    while not all(map(fits, pieces)):
        if (size := size * 3 // 4) < _SHORTEST_PIECE:
            return []
        pieces = _overlapping(text, size)
    return pieces


def _overlapping(text: str, size: int) -> list[str]:
    pieces, start = [], 0
    while start + size < len(text):
        end = _word_start(text, start + size, size // 8)
        pieces.append(text[start:end])
        # So that a sentence is seldom seen only in halves.
        start = _word_start(text, end - size // 4, size // 8)
    return [*pieces, text[start:]]


def _word_start(text: str, position: int, reach: int) -> int:
    return text.rfind(" ", position - reach, position) + 1 or position
