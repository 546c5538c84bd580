"""Between a caller's arguments and a scorer: devices, checks, errors and warnings."""

import re
import sys
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from evalray.errors import EvalrayError, InputError
from evalray.models.backends import local_gpus
from evalray.plugins import explain
from evalray.suites.selfcheck.scorers import SCORER_COUNTS, Compute, ModelCache, Passage, Scorer
from evalray.suites.selfcheck.scorers.base import NO_SAMPLES
from evalray.suites.selfcheck.scorers.llm_judge import (
    TEMPLATE,
    UNREADABLE,
    JudgedSupport,
    PromptScorer,
    SupportJudge,
    check_template,
    read_reply,
)

ScorerT = TypeVar("ScorerT", bound=Scorer)
Array = NDArray[np.float64]

# The others are routine, or have a warning of their own.
_WARNED = ("empty_samples", "cut_texts", "failed_requests", "unquestioned_sentences")
_FLAG = re.compile(r"^--scorer [\w-]+(?::(\w+))?")


class ArgumentError(InputError, ValueError):
    """Callers of the original classes catch ValueError."""


@contextmanager
def about(owner: object, arguments: Mapping[str, str] | None = None) -> Iterator[None]:
    """Messages then name the class, and its argument for each of the scorer's settings."""
    name = type(owner).__name__

    def opening(flag: re.Match[str]) -> str:
        return f"{name}({(arguments or {}).get(flag[1], flag[1])})" if flag[1] else name

    try:
        yield
    except InputError as error:
        raise ArgumentError(_FLAG.sub(opening, str(error))) from None
    except EvalrayError as error:
        raise EvalrayError(_FLAG.sub(opening, str(error))) from None


def make(kind: type[ScorerT], **settings: Any) -> ScorerT:
    """None leaves a setting at its default, and a path counts as its text."""
    given = {
        name: str(value) if hasattr(value, "__fspath__") else value
        for name, value in settings.items()
        if value is not None
    }
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise ArgumentError(explain(error, kind)) from None


@contextmanager
def shelf_on(owner: object, device: object) -> Iterator[ModelCache]:
    """A place to load in, for as long as the owner lives. `device` is torch's, or its name."""
    kind, _, index = str("cpu" if device is None else device).partition(":")
    if kind.isdigit():
        kind, index = "cuda", kind
    if kind not in ("cpu", "cuda"):
        warnings.warn(f"evalray does not compute on '{device}', and uses the CPU.", stacklevel=4)
    place: Any = nullcontext()
    if kind == "cuda":
        if int(index or 0) >= local_gpus():
            raise ArgumentError(f"This machine shows no GPU '{device}'. Use device='cpu'.")
        import torch

        place = torch.cuda.device(int(index or 0))
    shelf = ModelCache("cuda" if kind == "cuda" else "cpu")
    # Not in the collecting thread, which may be the very one that closing waits for.
    closer = threading.Thread(target=shelf.close, daemon=False)
    weakref.finalize(owner, closer.start).atexit = False
    with place:
        yield shelf


def texts(values: Iterable[str], name: str) -> tuple[str, ...]:
    # One string would pass as a list of its characters, and get believable scores.
    found = None if isinstance(values, str) or not isinstance(values, Iterable) else tuple(values)
    if found is None or not all(isinstance(one, str) for one in found):
        raise ArgumentError(f"{name} must be a list of strings.")
    return found


def passage_of(
    sentences: Iterable[str], samples: Iterable[str], response: str | None = None, seed: int = 0
) -> Passage:
    own = texts(sentences, "sentences")
    if not isinstance(response, str | None):
        raise ArgumentError("passage must be a string.")
    whole = " ".join(own) if response is None else response
    return Passage(whole, own, texts(samples, "sampled_passages"), seed=seed)


def predict(compute: Compute, passage: Passage) -> Array:
    if not passage.sentences:
        return np.zeros(0)
    (scores,) = compute([passage])
    if scores.error:
        is_input = scores.error == NO_SAMPLES or not any(map(str.strip, passage.sentences))
        raise (ArgumentError if is_input else EvalrayError)(scores.error)
    for name in _WARNED:
        if count := scores.counts.get(name):
            warnings.warn(f"{count} {SCORER_COUNTS[name]}.", stacklevel=3)
    return np.array(scores.sentences, np.float64)


class JudgeAdapter:
    """What the two classes that ask a judge have in common."""

    def __init__(self, scorer: PromptScorer, judge: SupportJudge) -> None:
        self._scorer, self._judge = scorer, judge
        self.prompt_template = TEMPLATE
        # The replies that could not be read.
        self.not_defined_text: set[str] = set()

    def set_prompt_template(self, prompt_template: str) -> None:
        """Replace the judge's prompt with one that has the fields {context} and {sentence}."""
        with about(self):
            self.prompt_template = check_template(prompt_template, "prompt_template")

    def text_postprocessing(self, text: str) -> float:
        """Read a reply: 0 for a yes, 1 for a no, and otherwise 0.5, with a warning."""
        value = read_reply(text or "")
        if value == UNREADABLE and text not in self.not_defined_text:
            self.not_defined_text.add(text)
            warnings.warn(f"The reply {text!r} is neither yes nor no: it counts 0.5.", stacklevel=2)
        return value

    def predict(
        self, sentences: Iterable[str], sampled_passages: Iterable[str], verbose: bool = False
    ) -> Array:
        """Ask the judge about each sentence beside each sample.

        Args:
            sentences: The answer's sentences.
            sampled_passages: Other answers to the same prompt.
            verbose: Print the number of questions to standard error.

        Returns:
            For each sentence, the share of samples in which the judge finds no support for it.
        """
        passage = passage_of(sentences, sampled_passages)
        if verbose:
            count = len(passage.sentences) * len(passage.samples)
            print(f"Asking the judge {count:,} questions.", file=sys.stderr)
        with about(self):
            template = check_template(self.prompt_template, "prompt_template")
            compute = JudgedSupport(self._current_judge(), template, self.text_postprocessing)
            return predict(self._scorer.guard(compute), passage)

    def _current_judge(self) -> SupportJudge:
        return self._judge
