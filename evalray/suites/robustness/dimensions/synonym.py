"""Words that mean the same in their sentence."""

from collections.abc import Sequence
from typing import Any

from evalray.suites.robustness.dimensions.editing import Draft, EditDimension, usable
from evalray.suites.robustness.dimensions.lexicon import (
    antonyms_of,
    class_of,
    inflected,
    is_adjective,
    is_negation,
    lemma_of,
    resources,
    stop_words,
)
from evalray.suites.robustness.dimensions.masking import MaskedLM, around, find_masked_lm
from evalray.suites.robustness.dimensions.tagging import check_tagger
from evalray.suites.robustness.dimensions.text import Example
from evalray.suites.robustness.dimensions.thesauri import SynonymTable, Thesaurus, find_thesauri
from evalray.suites.robustness.dimensions.toolbox import AuxiliaryModels

# Their synonyms cannot stand where they stand: "does" is not "performs" in "it does work".
_AUXILIARIES = ("be", "do", "have")
_PERFECT = ("have", "has", "had", "having", "'ve")
# A synonym fits with at least this probability in the word's place, and this share of the best's.
_LEAST_PROBABILITY, _LEAST_SHARE = 0.001, 0.1

# The synonyms of a word from each thesaurus that has any, with its name.
Sourced = list[tuple[str, list[str]]]


class Synonym(EditDimension):
    def check(self, corpus: Sequence[str]) -> dict[str, Any]:
        self._thesauri = find_thesauri(self.options.synonyms, self.options.senses)
        identity = (
            {"sources": [[one.name, one.identity] for one in self._thesauri]}
            | resources("stop_words.txt", "wordnet.tsv.gz")
            | check_tagger(self.options.parser)
        )
        self._checkpoint = None
        is_users = all(isinstance(one, SynonymTable) for one in self._thesauri)
        if self.options.synonym_lm != "none" and not is_users:
            self._checkpoint = find_masked_lm(self.options.synonym_lm, "--synonym-lm")
            identity["fit"] = [self._checkpoint.revision, _LEAST_PROBABILITY, _LEAST_SHARE]
        return identity

    def load(self, toolbox: AuxiliaryModels) -> None:
        self._tagger = toolbox.tagger(self.options.parser)
        self._model = None
        if self._checkpoint:
            self._model = MaskedLM(
                self._checkpoint, "--synonym-lm", toolbox.device, toolbox.threads
            )

    def prepare(self, texts: Sequence[str]) -> list[Example]:
        examples = super().prepare(texts)
        for example in examples:
            tags, before = self._tagger.tag(example), ["", *example.words]
            example.prepared = list(map(self._by_source, example.cores, tags, before))
            # A text at a time, so that its neighbours' padding cannot round a word over the line.
            if self._model:
                _keep_fitting(example, self._model)
            example.positions = [place for place in example.positions if example.prepared[place]]
        return examples

    def change(self, draft: Draft, position: int) -> str:
        found: Sourced = draft.example.prepared[position]
        source, words = draft.random.choice(found)
        draft.sources.add(source)
        return draft.random.choice(words)

    def _by_source(self, core: str, tag: str, before: str) -> Sourced:
        word = core.lower()
        if not tag or word in stop_words() or is_negation(word):
            return []
        # "Entertaining" is seldom the verb, whose synonyms are "harbouring" and "nursing".
        if tag in ("VBG", "VBN") and is_adjective(word) and before.lower() not in _PERFECT:
            tag = "JJ"
        found = []
        for thesaurus in self._thesauri:
            words = [
                other
                for other in _synonyms(thesaurus, word, tag)
                if other.lower() != word
                and other not in antonyms_of(word)
                and not is_negation(other)
                and _suits_article(before.lower(), other.lower())
            ]
            if words := usable(core, words):
                found.append((thesaurus.name, words))
        return found


def _keep_fitting(example: Example, model: MaskedLM) -> None:
    """The user's own tables stay whole."""
    offered = {
        place: [word for source, words in found if source != SynonymTable.name for word in words]
        for place, found in enumerate(example.prepared)
        if found
    }
    rated = model.rate([(around(example, place), words) for place, words in offered.items()])
    for place, chances in zip(offered, rated, strict=True):
        least = max(_LEAST_PROBABILITY, _LEAST_SHARE * max(chances.values(), default=0))
        kept = (
            (
                source,
                [
                    one
                    for one in words
                    if source == SynonymTable.name or chances.get(one, 0) >= least
                ],
            )
            for source, words in example.prepared[place]
        )
        example.prepared[place] = [(source, words) for source, words in kept if words]


def _synonyms(thesaurus: Thesaurus, word: str, tag: str) -> Sequence[str]:
    # What the user lists for this very form is used as it is, whatever the tagger thinks.
    if isinstance(thesaurus, SynonymTable) and word in thesaurus.words:
        return thesaurus.words[word]
    if (word_class := class_of(tag)) is None:
        return ()
    # The lemma of a base form is itself: the adjective "boring" is not a form of "bore".
    lemma = word if len(tag) == 2 else lemma_of(word, word_class)
    if lemma in _AUXILIARIES or (lemma == word and inflected(lemma, tag) != word):
        return ()
    others = thesaurus.synonyms(lemma, word_class)
    forms = [inflected(one, tag) for one in others if one != lemma and one not in stop_words()]
    return [form for form in forms if form]


def _suits_article(before: str, word: str) -> bool:
    """Mending the article would change a second word."""
    return before not in ("a", "an") or (before == "an") == (word[0] in "aeiou")
