"""The models in MQAG's four roles.

Two write: a question with its answer, and wrong options for it. Two read: which option a text
leads to, and whether the text answers the question at all.
"""

import random
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from evalray.hashing import derive_seed, keyed_uniform
from evalray.models.checkpoint import Checkpoint
from evalray.models.classifier import Classifier, Nli
from evalray.models.pretrained import (
    BATCH_TOKENS,
    load_pretrained,
    load_tokenizer,
    padded_batches,
    window_of,
)
from evalray.suites.selfcheck.scorers.base import ModelCache
from evalray.suites.selfcheck.scorers.sentences import split_sentences

if TYPE_CHECKING:
    from torch import Tensor


# transformers' usual sampling: at temperature 1, among this many tokens.
_TOP_K = 50
# T5's positions are relative, so it reads past its usual window, at a cost that grows fast.
_LONGEST_INPUT = 4096

OPTIONS = 4
_TRAINED_TOKENS, _QUESTION_TOKENS, _OPTION_TOKENS = 128, 48, 12
_BEAMS, _GUESSES = 5, 6
_ASK = 'Write a question about this text whose answer is "{answer}".\n\n{text}'
_SENTINEL = re.compile(r"<extra_id_\d+>")
_WORD = re.compile(r"\w+(?:['’.,-]\w+)*")

_ANSWER = "{text}\n\nGoing by the text above, answer briefly: {question}"
_ANSWERABLE = "{text}\n\nQuestion: {question}\n\nIs the answer in the text above? Say yes or no."
_SPECIAL_TOKENS = 8


class _Draw:
    """Makes the greedy choice a sample, which depends on the row's seed and not on its batch."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds

    def __call__(self, ids: "Tensor", logits: "Tensor") -> "Tensor":
        top = logits.topk(min(_TOP_K, logits.shape[1]))
        steps = [ids.shape[1]] * len(self._seeds)
        uniform = keyed_uniform(self._seeds, steps, top.indices.cpu().numpy(), "mqag")
        noisy = top.values - logits.new_tensor(np.log(-np.log(uniform)))
        return logits.new_full(logits.shape, -np.inf).scatter(1, top.indices, noisy)


class Seq2Seq:
    """An encoder-decoder model that writes short texts, and weighs given ones."""

    def __init__(self, checkpoint: Checkpoint, flag: str, shelf: ModelCache) -> None:
        from transformers import AutoModelForSeq2SeqLM

        self._tokenizer = tokenizer = load_tokenizer(checkpoint, flag)
        self._network = load_pretrained(
            checkpoint, AutoModelForSeq2SeqLM, flag, shelf.device, shelf.threads
        )
        self._budget, self._lock = BATCH_TOKENS[shelf.device], threading.Lock()
        self._limit = checkpoint.config.get("max_position_embeddings") or _LONGEST_INPUT
        self._pad: int = self._network.config.pad_token_id
        self.window = window_of(checkpoint, tokenizer)
        # Only models that were trained to write several parts have one.
        has_own = tokenizer.sep_token not in (None, tokenizer.eos_token)
        self.separator: str | None = tokenizer.sep_token if has_own else None

    def count(self, text: str) -> int:
        with self._lock:
            return len(self._tokenizer(text, verbose=False)["input_ids"])

    def write(
        self, texts: Sequence[str], most: int, seeds: Sequence[int] | None = None, beams: int = 1
    ) -> list[str]:
        """Sampled if there are seeds. Separators and sentinels are kept."""
        import torch

        ends = {self._pad, self._tokenizer.eos_token_id, self._tokenizer.bos_token_id}
        written: dict[int, str] = {}
        with self._lock, torch.inference_mode():
            for batch, inputs in self._batches(texts):
                rows = self._network.generate(
                    **inputs,
                    max_new_tokens=most,
                    do_sample=False,
                    num_beams=beams,
                    logits_processor=[_Draw([seeds[at] for at in batch])] if seeds else None,
                )
                for at, row in zip(batch, rows.tolist(), strict=True):
                    kept = [token for token in row[1:] if token not in ends]
                    written[at] = self._tokenizer.decode(kept).strip()
        return [written[at] for at in range(len(texts))]

    def choose(self, texts: Sequence[str], options: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """For each text, the probability of each of its options as the reply, among those."""
        import torch

        chosen: dict[int, np.ndarray] = {}
        with self._lock, torch.inference_mode():
            for batch, inputs in self._batches(texts):
                hidden = self._network.get_encoder()(**inputs).last_hidden_state
                for row, at in enumerate(batch):
                    own = hidden[row, : int(inputs["attention_mask"][row].sum())]
                    chosen[at] = self._weigh(own, options[at]).double().softmax(0).cpu().numpy()
        return [chosen[at] for at in range(len(texts))]

    def _weigh(self, hidden: "Tensor", options: Sequence[str]) -> "Tensor":
        labels = self._padded(self._encode(options), -100)
        logits = self._network(
            encoder_outputs=(hidden.expand(len(options), -1, -1),),
            decoder_input_ids=self._network.prepare_decoder_input_ids_from_labels(labels),
            use_cache=False,
        ).logits
        logprobs = logits.float().log_softmax(2).gather(2, labels.clamp(min=0)[..., None])[..., 0]
        total: Tensor = logprobs.where(labels >= 0, 0).sum(1)
        return total

    def _batches(self, texts: Sequence[str]) -> Iterator[tuple[list[int], dict[str, Any]]]:
        return padded_batches(self._encode(texts) if texts else [], self._budget, self._network)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._tokenizer(list(texts), truncation=True, max_length=self._limit)
        return list(encoded["input_ids"])

    def _padded(self, rows: Sequence[list[int]], filler: int) -> "Tensor":
        import torch

        width = max(map(len, rows))
        padded = [row + [filler] * (width - len(row)) for row in rows]
        return torch.tensor(padded, device=self._network.device)


@dataclass(frozen=True)
class ChoiceQuestion:
    text: str
    # The answer first, and none twice.
    options: tuple[str, ...]


@dataclass(frozen=True)
class Writers:
    """The two roles that write.

    A model with a separator token is taken to be trained for its role, as the paper's are. Any
    other is given instructions.
    """

    questions: Seq2Seq
    distractors: Seq2Seq

    def write(
        self, texts: Sequence[str], context: str, count: int, seed: int | None
    ) -> list[list[ChoiceQuestion | None]]:
        """Up to `count` draws for each text, None where one is unusable. No seed, no sampling."""
        draw = self._draw_trained if self.questions.separator else self._draw_instructed
        drawn = draw(texts, count, seed)
        asked = list(dict.fromkeys(one for own in drawn for one in own if one))
        distract = self._wrong_trained if self.distractors.separator else self._wrong_guessed
        made: dict[tuple[str, str] | None, ChoiceQuestion] = {}
        for (text, answer), wrong in zip(asked, distract(asked, context, seed), strict=True):
            if len(options := distinct([answer, *wrong])[:OPTIONS]) > 1:
                made[text, answer] = ChoiceQuestion(text, options)
        return [list(map(made.get, own)) for own in drawn]

    def _draw_trained(
        self, texts: Sequence[str], count: int, seed: int | None
    ) -> list[list[tuple[str, str] | None]]:
        inputs = [text for text in texts for _ in range(count)]
        seeds = [derive_seed(seed, text, at) for text in texts for at in range(count)]
        drawn: list[tuple[str, str] | None] = []
        for output in _write(self.questions, inputs, _TRAINED_TOKENS, seeds, seed):
            parts = [part.strip() for part in output.split(self.questions.separator)]
            drawn.append((parts[0], parts[1]) if len(parts) == 2 and all(parts) else None)
        return [drawn[start : start + count] for start in range(0, len(drawn), count)]

    def _draw_instructed(
        self, texts: Sequence[str], count: int, seed: int | None
    ) -> list[list[tuple[str, str] | None]]:
        """Such a model writes a sound question only when it is given the answer, and greedily."""
        spans = [answer_spans(text, derive_seed(seed, text))[:count] for text in texts]
        inputs = [_ASK.format(text=text, answer=answer) for own in spans for text, answer in own]
        written = iter(self.questions.write(inputs, _QUESTION_TOKENS))
        return [[_unless_given_away(next(written), answer) for _, answer in own] for own in spans]

    def _wrong_trained(
        self, asked: Sequence[tuple[str, str]], context: str, seed: int | None
    ) -> list[list[str]]:
        separator = self.distractors.separator or ""
        inputs = [f" {separator} ".join((*one, context)) for one in asked]
        seeds = [derive_seed(seed, *one) for one in asked]
        outputs = _write(self.distractors, inputs, _TRAINED_TOKENS, seeds, seed)
        return [_SENTINEL.sub(separator, output).split(separator) for output in outputs]

    def _wrong_guessed(
        self, asked: Sequence[tuple[str, str]], context: str, seed: int | None
    ) -> list[list[str]]:
        """Blind guesses are of the right kind. Asked for a wrong answer, it may give the right."""
        inputs = [question for question, _ in asked for _ in range(_GUESSES)]
        seeds = [derive_seed(seed, *one, at) for one in asked for at in range(_GUESSES)]
        guesses = self.distractors.write(inputs, _OPTION_TOKENS, seeds)
        return [
            [one for one in guesses[at * _GUESSES :][:_GUESSES] if not _overlap(one, answer)]
            for at, (_, answer) in enumerate(asked)
        ]


def distinct(options: Sequence[str]) -> tuple[str, ...]:
    """An option that is there twice would split its probability."""
    first: dict[str, str] = {}
    for option in filter(None, map(str.strip, options)):
        first.setdefault(option.casefold(), option)
    return tuple(first.values())


def answer_spans(text: str, seed: int) -> list[tuple[str, str]]:
    """(sentence, a stretch of it to ask for): names and numbers first, then other content words."""
    from spacy.lang.en.stop_words import STOP_WORDS

    ranks: dict[tuple[str, str], int] = {}
    for sentence in split_sentences(text):
        runs: list[tuple[int, int, bool]] = []
        for word in _WORD.finditer(sentence):
            if word[0].lower() in STOP_WORDS:
                continue
            start, is_name = word.start(), not word[0].islower()
            if runs and runs[-1][2] == is_name and sentence[runs[-1][1] : start].isspace():
                start = runs.pop()[0]
            runs.append((start, word.end(), is_name))
        # What opens a sentence is mostly its topic, on which all samples agree.
        ranks |= {
            (sentence, sentence[start:end]): 2 if start == 0 else 0 if is_name else 1
            for start, end, is_name in runs
        }
    return sorted(random.Random(seed).sample(list(ranks), len(ranks)), key=ranks.__getitem__)


def _write(
    model: Seq2Seq, texts: Sequence[str], most: int, seeds: Sequence[int], seed: int | None
) -> list[str]:
    if seed is None:
        return model.write(texts, most, beams=_BEAMS)
    return model.write(texts, most, seeds)


def _unless_given_away(question: str, answer: str) -> tuple[str, str] | None:
    return (question, answer) if question and not _holds(question, answer) else None


def _overlap(first: str, second: str) -> bool:
    return _holds(first, second) or _holds(second, first)


def _holds(text: str, words: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text, re.IGNORECASE))


# A question and the text to answer it from.
Case = tuple[ChoiceQuestion, str]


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
