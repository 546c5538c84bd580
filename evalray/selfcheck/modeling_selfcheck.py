"""SelfCheckGPT's scorers with local models. In each, a higher score is more likely invented."""

import re
from collections.abc import Iterable
from typing import Any

from evalray.models.backends import local_gpus
from evalray.selfcheck._adapter import (
    ArgumentError,
    Array,
    JudgeAdapter,
    about,
    make,
    passage_of,
    predict,
    shelf_on,
)
from evalray.suites.selfcheck.scorers.bertscore import BertScorer
from evalray.suites.selfcheck.scorers.llm_judge import PromptScorer
from evalray.suites.selfcheck.scorers.mqag import ROLES, MqagScorer
from evalray.suites.selfcheck.scorers.ngram import NgramScorer, pooled
from evalray.suites.selfcheck.scorers.nli import NliScorer

_LANGUAGE = re.compile(r"[A-Za-z]{2,3}(-[A-Za-z]{2,4})?")
# As in the `bert_score` package: some languages have a model, and the rest share one.
_LANGUAGE_MODELS = {
    "en": "FacebookAI/roberta-large",
    "en-sci": "allenai/scibert_scivocab_uncased",
    "tr": "dbmdz/bert-base-turkish-cased",
    "zh": "google-bert/bert-base-chinese",
}
_MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
_MULTILINGUAL_BASELINES = {
    "cs": 0.604006,
    "de": 0.6147353,
    "es": 0.6342529,
    "et": 0.6106605,
    "fi": 0.6107369,
    "fr": 0.6252499,
    "it": 0.62006223,
    "lv": 0.614489,
    "pt": 0.63099706,
}
_MQAG_ARGUMENTS = ("g1_model", "g2_model", "answering_model", "answerability_model")


class SelfCheckBERTScore:
    """Scores a sentence by its distance from each sample's closest sentence, by BERTScore.

    Args:
        default_model: A language code such as "en", or an encoder's name or folder.
        rescale_with_baseline: Rescale, so that unrelated sentences score about 1.
        device: A torch device or its name; by default a GPU if there is one.
        layer: The layer to read, for a model that BERTScore's authors chose none for.
        baseline: The mean F of unrelated sentences, for a model whose baseline is not known.
        leading_space: Put a space before each sentence, as RoBERTa's tokenizer expects.
    """

    def __init__(
        self,
        default_model: str = "en",
        rescale_with_baseline: bool = True,
        *,
        device: object = None,
        layer: int | None = None,
        baseline: float | None = None,
        leading_space: bool = True,
    ) -> None:
        self.default_model, self.rescale_with_baseline = default_model, rescale_with_baseline
        model = str(default_model)
        if _LANGUAGE.fullmatch(model):
            if baseline is None and layer is None:
                baseline = _MULTILINGUAL_BASELINES.get(model.lower())
            model = _LANGUAGE_MODELS.get(model.lower(), _MULTILINGUAL)
        scorer = make(
            BertScorer,
            model=model,
            layer=layer,
            rescale=rescale_with_baseline,
            baseline=baseline,
            leading_space=leading_space,
        )
        device = "cuda" if device is None and local_gpus() else device
        with about(self, {"model": "default_model"}), shelf_on(self, device) as shelf:
            self._compute = scorer.find().load(shelf)

    def predict(self, sentences: Iterable[str], sampled_passages: Iterable[str]) -> Array:
        """Return a score for each of the answer's `sentences`, given other answers."""
        return predict(self._compute, passage_of(sentences, sampled_passages))


class SelfCheckNgram:
    """Scores a sentence by how rare its n-grams are among the answer and its samples.

    Args:
        n: The number of words in an n-gram.
        lowercase: Ignore capitals.
    """

    def __init__(self, n: int, lowercase: bool = True) -> None:
        self.n, self.lowercase = n, lowercase
        self._scorer = make(NgramScorer, n=n, lowercase=lowercase).find()

    def predict(
        self, sentences: Iterable[str], passage: str, sampled_passages: Iterable[str]
    ) -> dict[str, dict[str, Any]]:
        """Score the `sentences` of the answer `passage`, given other answers.

        Returns:
            The mean and the largest -ln p of the n-grams: under "sent_level" for each sentence,
            and under "doc_level" for the whole answer.
        """
        surprisals = self._scorer.rarity(
            passage_of(sentences, sampled_passages, passage)
        ).surprisals
        if not any(surprisals):
            raise ArgumentError("There is no sentence to score.")
        each, filled = [own or [0.0] for own in surprisals], list(filter(None, surprisals))
        return {
            "sent_level": {
                "avg_neg_logprob": list(pooled(each, "mean")[0]),
                "max_neg_logprob": list(pooled(each, "max")[0]),
            },
            "doc_level": {
                "avg_neg_logprob": pooled(filled, "mean")[1],
                "avg_max_neg_logprob": pooled(filled, "max")[1],
            },
        }


class SelfCheckNLI:
    """Scores a sentence by the probability that the samples contradict it.

    Args:
        nli_model: An NLI classifier's name or folder; by default the paper's.
        device: A torch device or its name; by default the CPU.
        premise: Which text is the premise: "sentence", as in the paper's code, or "sample".
    """

    def __init__(
        self, nli_model: str | None = None, device: object = None, *, premise: str = "sentence"
    ) -> None:
        scorer = make(
            NliScorer, model=nli_model or "potsawee/deberta-v3-large-mnli", premise=premise
        )
        with about(self, {"model": "nli_model"}), shelf_on(self, device) as shelf:
            self._compute = scorer.find().load(shelf)

    def predict(self, sentences: Iterable[str], sampled_passages: Iterable[str]) -> Array:
        """Return a score from 0 to 1 for each of the answer's `sentences`, given other answers."""
        return predict(self._compute, passage_of(sentences, sampled_passages))


class SelfCheckLLMPrompt(JudgeAdapter):
    """Scores a sentence by asking a local language model whether each sample supports it.

    Args:
        model: The judge's name or folder; by default Llama 2 7B Chat.
        device: A torch device or its name; by default the CPU.
        dtype: The type of the judge's weights, such as "bfloat16".
    """

    def __init__(
        self, model: str | None = None, device: object = None, *, dtype: str = "auto"
    ) -> None:
        if re.fullmatch(r"(cuda:)?[1-9]\d*", str(device)):
            raise ArgumentError(
                "The judge runs on the first visible GPU. Choose it with CUDA_VISIBLE_DEVICES, "
                "and give device='cuda'."
            )
        scorer = make(PromptScorer, model=model or "meta-llama/Llama-2-7b-chat-hf", dtype=dtype)
        with about(self), shelf_on(self, device) as shelf:
            super().__init__(scorer, scorer.find().judge(shelf))


class SelfCheckMQAG:
    """Scores a sentence by whether the samples answer questions about it as the answer does.

    Args:
        g1_model: The model that writes a question with its answer.
        g2_model: The model that writes wrong options.
        answering_model: The model that picks an option, given a text.
        answerability_model: The model that tells whether a text answers a question.
        device: A torch device or its name; by default the CPU.
        models: The models that are not named: "paper", or "small" for flan-t5-base.
    """

    def __init__(
        self,
        g1_model: str | None = None,
        g2_model: str | None = None,
        answering_model: str | None = None,
        answerability_model: str | None = None,
        device: object = None,
        *,
        models: str = "paper",
    ) -> None:
        given = (g1_model, g2_model, answering_model, answerability_model)
        self._scorer = make(MqagScorer, models=models, **dict(zip(ROLES, given, strict=True)))
        arguments = dict(zip(ROLES, _MQAG_ARGUMENTS, strict=True))
        with about(self, arguments), shelf_on(self, device) as self._shelf:
            self._scorer.find().load(self._shelf)

    def predict(
        self,
        sentences: Iterable[str],
        passage: str,
        sampled_passages: Iterable[str],
        num_questions_per_sent: int = 5,
        scoring_method: str = "bayes_with_alpha",
        *,
        AT: float = 0.5,
        beta1: float = 0.8,
        beta2: float = 0.8,
        seed: int = 0,
    ) -> Array:
        """Score the `sentences` of the answer `passage`, given other answers.

        Args:
            num_questions_per_sent: How many questions to draw for each sentence.
            scoring_method: "counting", "bayes" or "bayes_with_alpha".
            AT: The answerability from which a text's answer counts, in the first two methods.
            beta1: The chance that a sample disagrees with an invented sentence.
            beta2: The chance that a sample agrees with a true sentence.
            seed: Seeds the questions.

        Returns:
            A score from 0 to 1 for each sentence.
        """
        asked = {"questions": num_questions_per_sent, "method": scoring_method, "threshold": AT}
        checked = make(MqagScorer, **asked, beta1=beta1, beta2=beta2)
        scorer = self._scorer.model_copy(update=checked.model_dump(exclude_unset=True))
        given = passage_of(sentences, sampled_passages, passage, seed)
        return predict(scorer.load(self._shelf), given)
