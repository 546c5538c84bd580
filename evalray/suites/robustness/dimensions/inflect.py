"""Other forms of the same word, after Morpheus (Tan et al. 2020)."""

from collections.abc import Sequence
from typing import Any

from evalray.suites.robustness.dimensions.base import AuxiliaryModels
from evalray.suites.robustness.dimensions.editing import WordDimension
from evalray.suites.robustness.dimensions.lexicon import check_tagger, class_of, forms_of, lemma_of
from evalray.suites.robustness.dimensions.text import Example


class Inflect(WordDimension):
    def check(self, corpus: Sequence[str]) -> dict[str, Any]:
        return check_tagger(self.options.parser)

    def load(self, toolbox: AuxiliaryModels) -> None:
        self._tagger = toolbox.tagger(self.options.parser)

    def candidates_in(self, examples: Sequence[Example]) -> list[list[Sequence[str]]]:
        return [
            list(map(_other_forms, example.cores, self._tagger.tag(example)))
            for example in examples
        ]


def _other_forms(core: str, tag: str) -> Sequence[str]:
    word, word_class = core.lower(), class_of(tag)
    if word_class is None or word_class == "ADV":
        return ()
    return [form for form in forms_of(lemma_of(word, word_class), word_class) if form != word]
