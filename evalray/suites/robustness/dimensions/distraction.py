"""Irrelevant text after the original, after Naik et al. (2018) and CheckList (Ribeiro 2020)."""

import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from evalray.data import read_text
from evalray.errors import InputError
from evalray.hashing import digest
from evalray.suites.robustness.dimensions.base import (
    Choose,
    EmbeddingDimension,
    Variant,
    VariantRequest,
    joined,
)
from evalray.suites.robustness.dimensions.lexicon import read_table
from evalray.suites.robustness.dimensions.text import Example

_MOST_ADDITIONS = 9
_CHOICES = 15
KINDS = ("url", "truism", "fact", "words")
_TRUISMS = ("True is not false.", "One equals one.")
# Reserved for examples, so that no made-up address belongs to anybody.
_HOSTS = ("example.com", "example.org", "example.net")
_PATH_CHARACTERS = string.ascii_letters + string.digits
_CORPUS_TEXTS = 30
_WORDS_PER_TEXT = 500


@dataclass
class _Attempt:
    request: int
    random: Random
    variant: Variant
    kinds: set[str] = field(default_factory=set)


class Distraction(EmbeddingDimension):
    settings = ("malicious",)

    def check(self, corpus: Sequence[str]) -> dict[str, Any]:
        own = self.options.distractions
        lines = (read_text(own, "--distractions") if own else read_table("facts.txt")).split("\n")
        self._facts = [" ".join(line.split()) for line in lines if line.strip()]
        if not self._facts:
            raise InputError(f"--distractions {own} is empty. Write one sentence on each line.")
        self._words = _words_of(corpus[:_CORPUS_TEXTS]) or _words_of(self._facts) or self._facts
        return super().check(corpus) | {"facts": digest(self._facts), "words": digest(self._words)}

    def perturb(
        self, requests: Sequence[VariantRequest], choose: Choose | None = None
    ) -> list[list[Variant]]:
        attempts = [
            [_Attempt(at, random, Variant(one.example.text)) for random in self.generators(one)]
            for at, one in enumerate(requests)
        ]
        live = [
            attempt
            for request, some in zip(requests, attempts, strict=True)
            if request.degree > 0 and request.example.words
            for attempt in some
        ]
        for _ in range(_MOST_ADDITIONS):
            if live:
                live = self._grow(live, requests, choose)
        return [[attempt.variant for attempt in some] for some in attempts]

    def _grow(
        self, live: list[_Attempt], requests: Sequence[VariantRequest], choose: Choose | None
    ) -> list[_Attempt]:
        """Add to each attempt, and return those that this leaves below their degree."""
        offers = [[self._longer(one) for _ in range(_CHOICES if choose else 1)] for one in live]
        asked = [
            (attempt.request, [text for text, _ in some])
            for attempt, some in zip(live, offers, strict=True)
        ]
        picks = choose(asked) if choose else [0] * len(live)
        taken = [some[pick] for some, pick in zip(offers, picks, strict=True)]
        originals = [requests[attempt.request].example.text for attempt in live]
        pairs = [(original, text) for original, (text, _) in zip(originals, taken, strict=True)]
        grown = []
        degrees = self.embedder.distances(pairs)
        for attempt, (text, kind), degree in zip(live, taken, degrees, strict=True):
            if degree < requests[attempt.request].degree:
                attempt.kinds.add(kind)
                attempt.variant = Variant(text, degree, joined(attempt.kinds))
                grown.append(attempt)
        return grown

    def _longer(self, attempt: _Attempt) -> tuple[str, str]:
        kind, text = attempt.random.choice(KINDS), attempt.variant.text
        space = "" if text[-1].isspace() else " "
        return text + space + self._addition(kind, attempt.random), kind

    def _addition(self, kind: str, random: Random) -> str:
        if kind == "url":
            sizes = [random.randint(1, 5) for _ in range(random.randint(1, 5))]
            parts = ["".join(random.choices(_PATH_CHARACTERS, k=size)) for size in sizes]
            return "/".join([f"https://{random.choice(_HOSTS)}", *parts])
        if kind == "words":
            return " ".join(random.choices(self._words, k=random.randint(1, 5)))
        return random.choice(_TRUISMS if kind == "truism" else self._facts)


def _words_of(texts: Sequence[str]) -> list[str]:
    cores = (core for text in texts for core in Example(text).cores[:_WORDS_PER_TEXT])
    return [core for core in cores if 0 < len(core) <= 30]
