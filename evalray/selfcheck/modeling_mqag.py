"""MQAG (Manakul, Liusie and Gales, 2023): two texts compared by multiple-choice questions."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from evalray.errors import EvalrayError
from evalray.hashing import derive_seed
from evalray.selfcheck._adapter import ArgumentError, Array, about, make, shelf_on
from evalray.suites.selfcheck.scorers.base import split_to_fit
from evalray.suites.selfcheck.scorers.mqag import MODELS, MqagScorer, distances
from evalray.suites.selfcheck.scorers.mqag_models import OPTIONS, ChoiceQuestion, distinct

_ARGUMENTS = {"question": "g1_model", "distractors": "g2_model", "answering": "answering_model"}


class MQAG:
    """Compares two texts by how they answer multiple-choice questions.

    Args:
        g1_model_type: Which of the paper's models writes the questions: "race" or "squad".
        device: A torch device or its name; by default the CPU.
        g1_model: Another model to write the questions.
        g2_model: Another model to write the wrong options.
        answering_model: Another model to pick an option.
        reference_distances: Use the `selfcheckgpt` package's own formulas for `hellinger` and
            `total_variation`, in place of the usual ones.
        seed: Seeds the questions.
    """

    def __init__(
        self,
        g1_model_type: str = "race",
        device: object = None,
        *,
        g1_model: str | None = None,
        g2_model: str | None = None,
        answering_model: str | None = None,
        reference_distances: bool = False,
        seed: int = 0,
    ) -> None:
        if g1_model_type not in ("race", "squad"):
            raise ArgumentError("g1_model_type must be 'race' or 'squad'.")
        question = g1_model or MODELS["paper"][0].replace("squad", g1_model_type)
        # The fourth role is never loaded here, so it names a model that is needed anyway.
        self._scorer = make(
            MqagScorer,
            question=question,
            distractors=g2_model,
            answering=answering_model,
            answerability=question,
        )
        self._as_reference, self._seed, self._calls = reference_distances, seed, 0
        with about(self, _ARGUMENTS), shelf_on(self, device) as shelf:
            self._writers = self._scorer.find().writers(shelf)
            self._answerer = self._scorer.answerer(shelf)

    def generate(
        self, context: str, do_sample: bool = True, num_questions: int = 5
    ) -> list[dict[str, Any]]:
        """Write up to `num_questions` questions about `context`, or one without `do_sample`.

        Returns:
            A dict with "question" and "options" for each. The first option is the answer.
        """
        if num_questions < 1:
            raise ArgumentError("num_questions must be at least 1.")
        # Each call draws anew, and a program's calls repeat from run to run.
        self._calls += 1
        seed = derive_seed(self._seed, self._calls) if do_sample else None
        draws = num_questions * 3 // 2 if do_sample else 1
        (drawn,) = self._writers.write([context], context, draws, seed)
        return [
            {"question": one.text, "options": [*one.options, *one.options[-1:] * OPTIONS][:OPTIONS]}
            for one in filter(None, drawn)
        ][:num_questions]

    def answer(self, questions: Sequence[Mapping[str, Any]], context: str) -> Array:
        """Answer `questions`, as `generate` gives them, from `context`.

        Returns:
            [question, option] probabilities. An option that repeats an earlier one gets 0.
        """
        table = np.zeros(
            (len(questions), max([OPTIONS, *(len(one["options"]) for one in questions)]))
        )
        for row, given in zip(table, questions, strict=True):
            options = [option.strip() for option in given["options"]]
            question = ChoiceQuestion(given["question"], distinct(options))
            if not question.options:
                raise ArgumentError(f"The question '{question.text}' has no options.")
            row[list(map(options.index, question.options))] = self._answer(question, context)
        return table

    def score(
        self, candidate: str, reference: str, num_questions: int = 10, verbose: bool = False
    ) -> dict[str, float]:
        """Ask both texts up to `num_questions` questions about the candidate.

        Returns:
            By name, four mean distances between their answers. `verbose` prints the answers too.
        """
        if not (questions := self.generate(candidate, num_questions=num_questions)):
            raise EvalrayError("No usable question came of the candidate. Ask for more questions.")
        pairs = list(
            zip(*(self.answer(questions, one) for one in (candidate, reference)), strict=True)
        )
        if verbose:
            for question, (first, second) in zip(questions, pairs, strict=True):
                print(question["question"])
                for option, p, q in zip(question["options"], first, second, strict=True):
                    print(f"  candidate {p:6.1%}  reference {q:6.1%}  {option}")
        each = [distances(first, second, self._as_reference) for first, second in pairs]
        return {name: fmean(one[name] for one in each) for name in each[0]}

    def _answer(self, question: ChoiceQuestion, context: str) -> Array:
        """Of a long text's pieces, the one that is surest of an option."""
        pieces = split_to_fit(context, lambda piece: self._answerer.fits(question, piece))
        if not pieces:
            raise ArgumentError(f"The question '{question.text[:60]}' is too long for the model.")
        return max(self._answerer([(question, piece) for piece in pieces]), key=np.max)
