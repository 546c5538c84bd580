"""The two roles that read: which option a text leads to, and whether it answers at all."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np

from evalray.models.checkpoint import Checkpoint
from evalray.models.classifier import Classifier
from evalray.models.nli import Nli
from evalray.models.pretrained import load_pretrained, load_tokenizer, window_of
from evalray.suites.selfcheck.scorers.base import ModelCache
from evalray.suites.selfcheck.scorers.mqag.seq2seq import Seq2Seq
from evalray.suites.selfcheck.scorers.mqag.writers import ChoiceQuestion

# A question and the text to answer it from.
Case = tuple[ChoiceQuestion, str]

_ANSWER = "{text}\n\nGoing by the text above, answer briefly: {question}"
_ANSWERABLE = "{text}\n\nQuestion: {question}\n\nIs the answer in the text above? Say yes or no."
_SPECIAL_TOKENS = 8


class Answerer(Protocol):
    def fits(self, question: ChoiceQuestion, text: str) -> bool: ...

    def __call__(self, cases: Sequence[Case]) -> list[np.ndarray]:
        """The probability of each option."""


class Answerability(Protocol):
    def fits(self, question: ChoiceQuestion, text: str) -> bool: ...

    def __call__(self, cases: Sequence[Case]) -> list[float]: ...


class ChoiceAnswerer:
    """A multiple-choice model, as in the paper."""

    def __init__(self, checkpoint: Checkpoint, flag: str, shelf: ModelCache) -> None:
        from transformers import AutoModelForMultipleChoice

        self._tokenizer = load_tokenizer(checkpoint, flag)
        self._window = window_of(checkpoint, self._tokenizer)
        self._network = load_pretrained(
            checkpoint, AutoModelForMultipleChoice, flag, shelf.device, shelf.threads
        )
        self._lock = threading.Lock()

    def fits(self, question: ChoiceQuestion, text: str) -> bool:
        with self._lock:
            rows = self._tokenizer(*self._pairs(question, text), verbose=False)["input_ids"]
        return max(map(len, rows)) <= self._window

    def __call__(self, cases: Sequence[Case]) -> list[np.ndarray]:
        return [self._answer(*case) for case in cases]

    def _answer(self, question: ChoiceQuestion, text: str) -> np.ndarray:
        import torch

        with self._lock, torch.inference_mode():
            inputs = self._tokenizer(
                *self._pairs(question, text), padding=True, return_tensors="pt"
            )
            logits = self._network(
                **{name: rows[None].to(self._network.device) for name, rows in inputs.items()}
            ).logits
        shares: np.ndarray = logits[0].double().softmax(0).cpu().numpy()
        return shares

    def _pairs(self, question: ChoiceQuestion, text: str) -> tuple[list[str], list[str]]:
        start = self._tokenizer.bos_token or self._tokenizer.sep_token
        return [f"{text} {start} {question.text}"] * len(question.options), list(question.options)


@dataclass(frozen=True)
class NliAnswerer:
    """By how strongly the text entails the question followed by each option."""

    nli: Nli

    def fits(self, question: ChoiceQuestion, text: str) -> bool:
        return all(
            _fits(self.nli.classifier, f"{text} {question.text} {option}")
            for option in question.options
        )

    def __call__(self, cases: Sequence[Case]) -> list[np.ndarray]:
        pairs = [(text, f"{one.text} {option}") for one, text in cases for option in one.options]
        entailments = (verdict.entailment for verdict in self.nli.judge(pairs))
        weights = [np.fromiter(islice(entailments, len(one.options)), float) for one, _ in cases]
        return [own / own.sum() for own in weights]


@dataclass(frozen=True)
class LikelihoodAnswerer:
    """By how likely an instructed model is to write each option."""

    model: Seq2Seq

    def fits(self, question: ChoiceQuestion, text: str) -> bool:
        return self.model.count(_ask(_ANSWER, (question, text))) <= self.model.window

    def __call__(self, cases: Sequence[Case]) -> list[np.ndarray]:
        options = [question.options for question, _ in cases]
        return self.model.choose([_ask(_ANSWER, case) for case in cases], options)


@dataclass(frozen=True)
class ClassifiedAnswerability:
    """The sigmoid of a classifier's one output, as in the paper."""

    classifier: Classifier

    def fits(self, question: ChoiceQuestion, text: str) -> bool:
        return _fits(self.classifier, self._text(question, text))

    def __call__(self, cases: Sequence[Case]) -> list[float]:
        logits, _ = self.classifier.logits([self._text(*case) for case in cases])
        return list(map(float, np.exp(-np.logaddexp(0, -logits[:, 0].astype(float)))))

    def _text(self, question: ChoiceQuestion, text: str) -> str:
        return f"{question.text} {self.classifier.tokenizer.sep_token} {text}"


@dataclass(frozen=True)
class InstructedAnswerability:
    """The probability of yes rather than no."""

    model: Seq2Seq

    def fits(self, question: ChoiceQuestion, text: str) -> bool:
        return self.model.count(_ask(_ANSWERABLE, (question, text))) <= self.model.window

    def __call__(self, cases: Sequence[Case]) -> list[float]:
        texts = [_ask(_ANSWERABLE, case) for case in cases]
        return [float(yes) for yes, _ in self.model.choose(texts, [("yes", "no")] * len(texts))]


def _ask(template: str, case: Case) -> str:
    return template.format(question=case[0].text, text=case[1])


def _fits(classifier: Classifier, text: str) -> bool:
    return len(classifier.encode(text)["input_ids"]) + _SPECIAL_TOKENS <= classifier.window
