"""How rare a sentence's words are among the answer and its samples."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from pydantic import Field

from evalray.suites.selfcheck.scorers.base import Compute, ModelCache, Passage, Scorer, Scores
from evalray.suites.selfcheck.scorers.sentences import (
    require_spacy,
    sentences_with_words,
    split_words,
)

Ngram = tuple[str, ...]
Pool = Literal["mean", "max"]


def pooled(values: Sequence[Sequence[float]], pool: Pool) -> tuple[tuple[float, ...], float]:
    """Each sentence's score, and the passage's: the mean of all values, or of the maxima."""
    if pool == "mean":
        return tuple(map(fmean, values)), fmean(value for own in values for value in own)
    maxima = tuple(map(max, values))
    return maxima, fmean(maxima)


@dataclass(frozen=True)
class Rarity:
    # -ln p of each n-gram of each sentence.
    surprisals: list[list[float]]
    # For each sentence, the sample that lacks the most of it, rare n-grams weighing more.
    against: tuple[int | None, ...]
    unseen: int


class NgramScorer(Scorer):
    name = "ngram"
    meaning = "How rare the sentence's words are among the model's answers to the prompt."

    n: int = Field(default=1, ge=1, le=100)
    pool: Pool = "max"
    lowercase: bool = True

    @property
    def range(self) -> tuple[float, float | None]:
        return 0, None

    def rarity(self, passage: Passage) -> Rarity:
        own, *samples = map(self._text_ngrams, (passage.response, *passage.samples))
        counts = Counter(own)
        for sample in samples:
            counts.update(sample)
        total = max(1, counts.total())
        sentences = [self._ngrams(split_words(sentence)) for sentence in passage.sentences]
        # The caller's sentences may be cut elsewhere than ours, and then hold n-grams never seen.
        surprisal = {
            ngram: math.log(total / max(1, counts[ngram])) for one in sentences for ngram in one
        }
        known = list(map(set, samples))
        against = []
        for sentence in sentences:
            lacks = [sum(surprisal[one] for one in sentence if one not in has) for has in known]
            against.append(lacks.index(max(lacks)) if any(lacks) else None)
        return Rarity(
            [[surprisal[ngram] for ngram in sentence] for sentence in sentences],
            tuple(against),
            sum(ngram not in counts for sentence in sentences for ngram in sentence),
        )

    def _check(self) -> None:
        require_spacy()

    def _load(self, shelf: ModelCache) -> Compute:
        return lambda passages: list(map(self._score, passages))

    def _score(self, passage: Passage) -> Scores:
        rarity = self.rarity(passage)
        sentences, whole = pooled(rarity.surprisals, self.pool)
        return Scores(sentences, whole, rarity.against, {"unseen_ngrams": rarity.unseen})

    def _text_ngrams(self, text: str) -> list[Ngram]:
        # SelfCheckGPT counts line breaks among the words.
        sentences = sentences_with_words(text, by_line=False)
        return [ngram for _, words in sentences for ngram in self._ngrams(words)]

    def _ngrams(self, words: list[str]) -> list[Ngram]:
        # No word is empty, so that marks the start.
        padded = [""] * (self.n - 1) + (list(map(str.lower, words)) if self.lowercase else words)
        return list(zip(*(padded[at:] for at in range(self.n)), strict=False))
