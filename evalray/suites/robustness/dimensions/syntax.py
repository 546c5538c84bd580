"""The same words in another sentence structure."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from evalray.errors import InputError
from evalray.own_code import code_of, load_plugin
from evalray.suites.robustness.dimensions.base import Variant
from evalray.suites.robustness.dimensions.clauses import COMMA, Sentence, pattern_rewrites
from evalray.suites.robustness.dimensions.rewriting import RewriteDimension
from evalray.suites.robustness.dimensions.tagging import check_tagger
from evalray.suites.robustness.dimensions.toolbox import AuxiliaryModels
from evalray.suites.robustness.dimensions.trees import tree_rewrites
from evalray.text.lines import blocks

# Each rewrite is a whole text to embed and to classify, so a long text gets fewer.
MOST_REWRITES = 20
_REWRITTEN_CHARACTERS = 100_000
_LONGEST_SENTENCE = 600
_BREAK = re.compile(r"(?<=[.!?])\s+")
_ABBREVIATION = re.compile(
    r"(?:\b(?:mr|mrs|ms|dr|st|jr|sr|vs|prof|inc|corp|co|ltd|gen|gov|sen|rep|[a-z])|\.)\.$",
    re.IGNORECASE,
)


class Syntax(RewriteDimension):
    def check(self, corpus: Sequence[str]) -> dict[str, Any]:
        identity = super().check(corpus) | check_tagger(self.options.parser)
        self._paraphraser = None
        if spec := self.options.paraphraser:
            self._paraphraser = load_plugin(spec, "--paraphraser")
            if not callable(self._paraphraser):
                raise InputError(
                    f"--paraphraser {spec} is not a function. Name one that takes a text and "
                    "returns a list of texts."
                )
            identity["paraphraser"] = [spec.rpartition(":")[2], code_of(self._paraphraser)]
        return identity

    def load(self, toolbox: AuxiliaryModels) -> None:
        super().load(toolbox)
        self._pipeline = toolbox.tagger(self.options.parser).pipeline

    def rewrites(self, text: str) -> list[Variant]:
        most = min(MOST_REWRITES, max(1, _REWRITTEN_CHARACTERS // len(text)))
        return [*islice(self._by_rule(text), most), *self._paraphrases(text)]

    def _by_rule(self, text: str) -> Iterator[Variant]:
        for start, end in _sentences(text):
            sentence = Sentence.of(text[start:end])
            is_usable = sentence.body[:1].isalnum() and COMMA not in sentence.body
            if is_usable and end - start <= _LONGEST_SENTENCE:
                by_tree = tree_rewrites(sentence, self._pipeline) if self._pipeline else ()
                for new, rule in dict(chain(pattern_rewrites(sentence), by_tree)).items():
                    yield Variant(text[:start] + new + text[end:], source=rule)

    def _paraphrases(self, text: str) -> list[Variant]:
        if self._paraphraser is None:
            return []
        given = self._paraphraser(text)
        texts = [given] if isinstance(given, str) else given
        if not isinstance(texts, list | tuple) or not all(isinstance(one, str) for one in texts):
            raise InputError(
                f"--paraphraser {self.options.paraphraser} must return a text or a list of texts, "
                f"but gave {given!r:.80}."
            )
        return [Variant(one, source="paraphraser") for one in texts]


def _sentences(text: str) -> Iterator[tuple[int, int]]:
    for start, end in blocks(text):
        opening = start
        for gap in _BREAK.finditer(text, start, end):
            if not _ABBREVIATION.search(text[max(0, gap.start() - 8) : gap.start()]):
                yield opening, gap.start()
                opening = gap.end()
        yield opening, end
