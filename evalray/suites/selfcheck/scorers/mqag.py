"""MQAG: whether the samples answer multiple-choice questions about a sentence as the answer does.

The method is that of Manakul, Liusie and Gales (2023). Its models are in `mqag_models`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PrivateAttr

from evalray.models.classifier import Classifier, ClassifierSpec, NliSpec
from evalray.suites.selfcheck.scorers import mqag_models
from evalray.suites.selfcheck.scorers.base import (
    Compute,
    ModelCache,
    Passage,
    Scorer,
    Scores,
    split_to_fit,
)
from evalray.suites.selfcheck.scorers.mqag_models import (
    Answerability,
    Answerer,
    Case,
    ChoiceQuestion,
    Seq2Seq,
    Writers,
)
from evalray.suites.selfcheck.scorers.nli import load_nli
from evalray.suites.selfcheck.scorers.sentences import require_spacy

ScoringMethod = Literal["counting", "bayes", "bayes_with_alpha"]
_UNDECIDED = 0.5

ROLES = ("question", "distractors", "answering", "answerability")
MODELS = {
    "paper": (
        "potsawee/t5-large-generation-squad-QuestionAnswer",
        "potsawee/t5-large-generation-race-Distractor",
        "potsawee/longformer-large-4096-answering-race",
        "potsawee/longformer-large-4096-answerable-squad2",
    ),
    "small": ("google/flan-t5-base",) * 4,
}


def _evidence(answerability: ArrayLike, method: ScoringMethod, threshold: float) -> np.ndarray:
    """How much each sample's answer counts."""
    alphas = np.asarray(answerability, float)
    return alphas if method == "bayes_with_alpha" else (alphas >= threshold).astype(float)


def question_score(
    matches: ArrayLike,
    answerability: ArrayLike,
    own_answerability: float,
    method: ScoringMethod,
    threshold: float,
    beta1: float,
    beta2: float,
) -> float:
    """`matches` says which samples lead to the option that the passage itself leads to."""
    if method != "bayes_with_alpha" and own_answerability < threshold:
        return _UNDECIDED
    weights, same = _evidence(answerability, method, threshold), np.asarray(matches, bool)
    agree, differ = float(weights[same].sum()), float(weights[~same].sum())
    if method == "counting":
        return differ / (agree + differ) if agree + differ else _UNDECIDED
    # In logarithms, since the powers overflow.
    odds = differ * math.log(beta1 / (1 - beta2)) - agree * math.log(beta2 / (1 - beta1))
    return float(np.exp(-np.logaddexp(0, -odds)))


def distances(first: ArrayLike, second: ArrayLike, as_reference: bool = False) -> dict[str, float]:
    """Under two of the names, the `selfcheckgpt` package computes other formulas."""
    p, q = np.asarray(first, float), np.asarray(second, float)
    smooth_p, smooth_q = ((one + 1e-12) / (one + 1e-12).sum() for one in (p, q))
    roots, gaps = float(((np.sqrt(p) - np.sqrt(q)) ** 2).sum()), np.abs(p - q)
    return {
        "kl_div": float(smooth_p @ np.log(smooth_p / smooth_q)),
        "counting": float(p.argmax() != q.argmax()),
        "hellinger": (roots if as_reference else math.sqrt(roots)) / math.sqrt(2),
        "total_variation": float(gaps.max() if as_reference else gaps.sum() / 2),
    }


@dataclass(frozen=True)
class ChoiceAnswer:
    probabilities: np.ndarray
    answerability: float
    is_split: bool


def _answer_all(
    cases: Sequence[Case], answerer: Answerer, answerability: Answerability
) -> dict[Case, ChoiceAnswer]:
    """A long text answers from its most answerable piece. A case that cannot fit is left out."""

    def pieces_of(question: ChoiceQuestion, text: str) -> list[Case]:
        def fits(piece: str) -> bool:
            return answerer.fits(question, piece) and answerability.fits(question, piece)

        return [(question, piece) for piece in split_to_fit(text, fits)]

    pieces = {case: own for case in dict.fromkeys(cases) if (own := pieces_of(*case))}
    every = [piece for own in pieces.values() for piece in own]
    alphas = dict(zip(every, answerability(every), strict=True))
    best = [max(own, key=alphas.__getitem__) for own in pieces.values()]
    return {
        case: ChoiceAnswer(probabilities, alphas[piece], len(pieces[case]) > 1)
        for case, piece, probabilities in zip(pieces, best, answerer(best), strict=True)
    }


class MqagScorer(Scorer):
    name = "mqag"
    meaning = "How much the samples disagree with the answer on questions about the sentence."

    method: ScoringMethod = "bayes_with_alpha"
    questions: int = Field(default=5, ge=1)
    beta1: float = Field(default=0.8, gt=0, lt=1)
    beta2: float = Field(default=0.8, gt=0, lt=1)
    threshold: float = Field(default=0.5, ge=0, le=1)
    # The models of the roles that are not named.
    models: Literal["paper", "small"] = "paper"
    question: str | None = None
    distractors: str | None = None
    answering: str | None = None
    answerability: str | None = None

    _nli: NliSpec = PrivateAttr()

    def writers(self, shelf: ModelCache) -> Writers:
        return Writers(self._seq2seq("question", shelf), self._seq2seq("distractors", shelf))

    def answerer(self, shelf: ModelCache) -> Answerer:
        checkpoint = self._checkpoints["answering"]
        if self._is("answering", "SequenceClassification"):
            return mqag_models.NliAnswerer(load_nli(self._nli, shelf))
        if checkpoint.is_encoder_decoder:
            return mqag_models.LikelihoodAnswerer(self._seq2seq("answering", shelf))
        return shelf.get(
            (mqag_models.ChoiceAnswerer, checkpoint.weights),
            lambda: mqag_models.ChoiceAnswerer(checkpoint, self._flag("answering"), shelf),
        )

    def _answerability(self, shelf: ModelCache) -> Answerability:
        if self._writes("answerability"):
            return mqag_models.InstructedAnswerability(self._seq2seq("answerability", shelf))
        spec = self._classifier()
        key = (Classifier, spec.checkpoint.weights)
        return mqag_models.ClassifiedAnswerability(
            shelf.get(key, lambda: spec.load(shelf.device, shelf.threads))
        )

    def _models(self) -> dict[str, str]:
        usual = zip(ROLES, MODELS[self.models], strict=True)
        return {role: getattr(self, role) or model for role, model in usual}

    def _check(self) -> None:
        require_spacy()
        for role in ("question", "distractors"):
            if not self._writes(role):
                raise self._refuse(role, "give an encoder-decoder model, such as flan-t5-base.")
        if self._is("answering", "SequenceClassification"):
            model, trusted = self._models()["answering"], self._access.trust_remote_code
            self._nli = NliSpec.find(model, self._flag("answering"), trusted)
        elif not (self._writes("answering") or self._is("answering", "MultipleChoice")):
            raise self._refuse("answering", "give a multiple-choice, NLI or encoder-decoder model.")
        if not self._writes("answerability") and len(self._classifier().labels) != 1:
            raise self._refuse(
                "answerability", "give a classifier with one output, or an encoder-decoder model."
            )

    def _is(self, role: str, kind: str) -> bool:
        kinds = self._checkpoints[role].config.get("architectures") or ()
        return any(name.endswith(kind) for name in kinds)

    def _writes(self, role: str) -> bool:
        is_classifier = self._is(role, "SequenceClassification")
        return self._checkpoints[role].is_encoder_decoder and not is_classifier

    def _classifier(self) -> ClassifierSpec:
        return ClassifierSpec(self._checkpoints["answerability"], self._flag("answerability"))

    def _seq2seq(self, role: str, shelf: ModelCache) -> Seq2Seq:
        checkpoint = self._checkpoints[role]
        key = (Seq2Seq, checkpoint.weights)
        return shelf.get(key, lambda: Seq2Seq(checkpoint, self._flag(role), shelf))

    def _load(self, shelf: ModelCache) -> Compute:
        roles = self.writers(shelf), self.answerer(shelf), self._answerability(shelf)
        return lambda passages: [self._score(passage, *roles) for passage in passages]

    def _score(
        self, passage: Passage, writers: Writers, answerer: Answerer, answerability: Answerability
    ) -> Scores:
        drawn = writers.write(passage.sentences, passage.response, self.questions, passage.seed)
        texts = (passage.response, *passage.samples)
        cases = [(one, text) for own in drawn for one in own if one for text in texts]
        answers = _answer_all(cases, answerer, answerability)
        counts = Counter(
            split_samples=len({text for (_, text), one in answers.items() if one.is_split})
        )
        scores, against = [], []
        for own in drawn:
            asked = [one for one in own if one and all((one, text) in answers for text in texts)]
            score, sample = self._sentence(
                [[answers[one, text] for text in texts] for one in asked]
            )
            scores.append(score)
            against.append(sample)
            counts.update(
                questions=len(asked),
                dropped_questions=len(own) - len(asked),
                unquestioned_sentences=int(not asked),
            )
        return Scores(tuple(scores), fmean(scores), tuple(against), counts)

    def _sentence(self, questions: Sequence[Sequence[ChoiceAnswer]]) -> tuple[float, int | None]:
        """From each question's answers: the passage's own, and then the samples'."""
        if not questions:
            return _UNDECIDED, None
        scores, dissent = [], np.zeros(len(questions[0]) - 1)
        for own, *others in questions:
            chosen = np.array([one.probabilities.argmax() for one in others])
            matches = chosen == own.probabilities.argmax()
            alphas = [one.answerability for one in others]
            rule = self.method, self.threshold
            scores.append(
                question_score(matches, alphas, own.answerability, *rule, self.beta1, self.beta2)
            )
            dissent += _evidence(alphas, *rule) * ~matches
        return fmean(scores), int(dissent.argmax()) if dissent.any() else None
