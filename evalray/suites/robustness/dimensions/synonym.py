"""Words that mean the same."""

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
from evalray.suites.robustness.dimensions.tagging import check_tagger
from evalray.suites.robustness.dimensions.text import Example
from evalray.suites.robustness.dimensions.thesauri import Table, Thesaurus, find_thesauri
from evalray.suites.robustness.dimensions.toolbox import Toolbox

# Their synonyms cannot stand where they stand: "does" is not "performs" in "it does work".
_AUXILIARIES = ("be", "do", "have")
_PERFECT = ("have", "has", "had", "having", "'ve")


class Synonym(EditDimension):
    def check(self, corpus: Sequence[str]) -> dict[str, Any]:
        self._thesauri = find_thesauri(self.options.synonyms, self.options.senses)
        return (
            {"sources": [[one.name, one.identity] for one in self._thesauri]}
            | resources("stop_words.txt", "wordnet.tsv.gz")
            | check_tagger(self.options.parser)
        )

    def load(self, toolbox: Toolbox) -> None:
        self._tagger = toolbox.tagger(self.options.parser)

    def prepare(self, texts: Sequence[str]) -> list[Example]:
        examples = super().prepare(texts)
        for example in examples:
            tags, before = self._tagger.tag(example), ["", *example.words]
            example.prepared = list(map(self._by_source, example.cores, tags, before))
            example.positions = [place for place in example.positions if example.prepared[place]]
        return examples

    def change(self, draft: Draft, position: int) -> str:
        found: list[tuple[str, list[str]]] = draft.example.prepared[position]
        source, words = draft.random.choice(found)
        draft.sources.add(source)
        return draft.random.choice(words)

    def _by_source(self, core: str, tag: str, before: str) -> list[tuple[str, list[str]]]:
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


def _synonyms(thesaurus: Thesaurus, word: str, tag: str) -> Sequence[str]:
    # What the user lists for this very form is used as it is, whatever the tagger thinks.
    if isinstance(thesaurus, Table) and word in thesaurus.words:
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
