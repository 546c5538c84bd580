"""Words that mean the same in their sentence, from WordNet, HowNet or the user's table."""

import contextlib
import csv
import hashlib
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from evalray.data import read_text
from evalray.errors import InputError
from evalray.hashing import digest
from evalray.models.pretrained import find_auxiliary
from evalray.suites.robustness.dimensions.auxiliary import MaskedLM, around
from evalray.suites.robustness.dimensions.base import AuxiliaryModels
from evalray.suites.robustness.dimensions.editing import Draft, EditDimension, usable
from evalray.suites.robustness.dimensions.lexicon import (
    antonyms_of,
    check_tagger,
    class_of,
    inflected,
    is_adjective,
    is_negation,
    lemma_of,
    resources,
    stop_words,
    wordnet,
)
from evalray.suites.robustness.dimensions.text import Example

_HOWNET_CLASSES = {"noun": "NOUN", "verb": "VERB", "adj": "ADJ", "adv": "ADV"}
_HEADINGS = ("word", "term", "lemma", "headword")
_LINES_BEFORE_HEADER = 10
_DELIMITER = re.compile("[\t,;]")
# Tables made from embeddings or paraphrases often give each pair a score.
_SCORE = re.compile(r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?")

# Their synonyms cannot stand where they stand: "does" is not "performs" in "it does work".
_AUXILIARIES = ("be", "do", "have")
_PERFECT = ("have", "has", "had", "having", "'ve")
# A synonym fits with at least this probability in the word's place, and this share of the best's.
_LEAST_PROBABILITY, _LEAST_SHARE = 0.001, 0.1

# The synonyms of a word from each thesaurus that has any, with its name.
Sourced = list[tuple[str, list[str]]]


class Thesaurus(Protocol):
    """Pickles small, unless it is a table, and loads at its first use."""

    name: str
    identity: Any

    def synonyms(self, lemma: str, word_class: str) -> Sequence[str]: ...


class WordNet:
    name = "wordnet"

    def __init__(self, senses: int) -> None:
        self._senses = senses
        self.identity = {"senses": senses} | resources("wordnet.tsv.gz")

    def synonyms(self, lemma: str, word_class: str) -> Sequence[str]:
        # The shared sense must be common for both: "bum" is rarely read as "cheap".
        return [
            other
            for other in self._common(lemma, word_class)
            if lemma in self._common(other, word_class)
        ]

    def _common(self, lemma: str, word_class: str) -> list[str]:
        senses = wordnet(lemma, word_class).senses[: self._senses]
        return [other for sense in senses for other in sense]


class HowNet:
    """Words with the same sememes, from the data that OpenHowNet has downloaded."""

    name = "hownet"

    def __init__(self) -> None:
        if not self.is_installed():
            raise InputError(
                "--synonyms hownet needs OpenHowNet and its data. Run `pip install OpenHowNet` and "
                "`python -c 'import OpenHowNet; OpenHowNet.download()'`, or drop the flag."
            )
        with self._data().open("rb") as file:
            self.identity = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        self._groups: dict[tuple[str, str], list[set[str]]] | None = None

    @staticmethod
    def _data() -> Path:
        return Path.home() / ".openhownet/resources/HowNet_dict_complete"

    @classmethod
    def is_installed(cls) -> bool:
        return find_spec("OpenHowNet") is not None and cls._data().is_file()

    def synonyms(self, lemma: str, word_class: str) -> Sequence[str]:
        if self._groups is None:
            self._groups = self._read()
        return sorted(set().union(*self._groups.get((lemma, word_class), ())))

    def _read(self) -> dict[tuple[str, str], list[set[str]]]:
        # It prints its progress, and its errors in place of raising them.
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                from OpenHowNet import HowNetDict

                senses = HowNetDict().get_all_senses()
            except (ImportError, AttributeError) as error:
                raise InputError(
                    f"HowNet does not load in this worker: {printed.getvalue().strip() or error} "
                    "Install it on every node, or pass --synonyms wordnet."
                ) from error
        meanings: dict[tuple[str, frozenset[Any]], set[str]] = defaultdict(set)
        groups = defaultdict(list)
        for sense in senses:
            word, word_class = sense.en_word.strip(), _HOWNET_CLASSES.get(sense.en_grammar)
            if word_class and sense.sememes and word.isalpha() and word.islower():
                group = meanings[word_class, frozenset(one.en_zh for one in sense.sememes)]
                group.add(word)
                groups[word, word_class].append(group)
        return groups


class SynonymTable:
    """A word and its synonyms on each line, or a JSON object from words to lists."""

    name = "table"

    def __init__(self, location: str) -> None:
        self.words: dict[str, list[str]] = {}
        for row in _rows(read_text(location, "--synonyms"), location):
            word, *others = [cell.strip() for cell in row] or [""]
            others = [one for one in others if len(one.split()) == 1 and one != word]
            others = [one for one in others if not _SCORE.fullmatch(one)]
            if len(word.split()) == 1 and others:
                self.words.setdefault(word.lower(), []).extend(others)
        if not self.words:
            raise InputError(
                f"--synonyms {location} has no word with a one-word synonym. Write a word and its "
                "synonyms on each line, with tabs or commas between them."
            )
        self.identity = digest(self.words)

    def synonyms(self, lemma: str, word_class: str) -> Sequence[str]:
        return self.words.get(lemma, ())


def _thesaurus(name: str, senses: int) -> Thesaurus:
    if name == "wordnet":
        return WordNet(senses)
    return HowNet() if name == "hownet" else SynonymTable(name)


def _rows(text: str, location: str) -> Iterator[list[str]]:
    if text.lstrip().startswith(("{", "[")):
        yield from _json_rows(text, location)
        return
    lines = [
        line for line in text.split("\n") if line.strip() and not line.startswith(("#", "sep="))
    ]
    for number, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        names = [cell.lower() for cell in _cells(line)]
        if set(names) & set(_HEADINGS) and any(name.startswith("synonym") for name in names):
            try:
                yield from _named_columns(lines[number:], names)
            except csv.Error as error:
                raise InputError(f"--synonyms {location}: {error}. Check its quotes.") from None
            return
    yield from map(_cells, lines)


def _cells(text: str) -> list[str]:
    """One cell may list all the synonyms, so every delimiter splits, quoted or not."""
    return [cell.strip().strip('"').strip() for cell in _DELIMITER.split(text)]


def _named_columns(lines: list[str], names: list[str]) -> Iterator[list[str]]:
    word = next(at for at, name in enumerate(names) if name in _HEADINGS)
    others = {at for at, name in enumerate(names) if name and not name.startswith("synonym")}
    for row in csv.reader(lines[1:], delimiter=_DELIMITER.findall(lines[0])[0]):
        listed = ",".join(cell for at, cell in enumerate(row) if at not in others)
        yield row[word : word + 1] + _cells(listed) if len(row) > word else []


def _json_rows(text: str, location: str) -> Iterator[list[str]]:
    advice = 'Write one JSON object, as in {"film": ["movie", "picture"]}.'
    try:
        table = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"--synonyms {location}, line {error.lineno}: {error.msg}. {advice}"
        ) from None
    except (ValueError, RecursionError):
        raise InputError(f"--synonyms {location} is too deep, or not words. {advice}") from None
    if not isinstance(table, dict):
        raise InputError(f"--synonyms {location} holds a list. {advice}")
    for word, others in table.items():
        row = [word, *(others if isinstance(others, list) else [others])]
        if not all(isinstance(one, str) for one in row):
            raise InputError(f"--synonyms {location}: the entry '{word}' is not words. {advice}")
        yield row


class Synonym(EditDimension):
    def check(self, corpus: Sequence[str]) -> dict[str, Any]:
        names = self.options.synonyms or ["wordnet", *["hownet"] * HowNet.is_installed()]
        self._thesauri = [_thesaurus(name, self.options.senses) for name in dict.fromkeys(names)]
        identity = (
            {"sources": [[one.name, one.identity] for one in self._thesauri]}
            | resources("stop_words.txt", "wordnet.tsv.gz")
            | check_tagger(self.options.parser)
        )
        self._checkpoint = None
        is_users = all(isinstance(one, SynonymTable) for one in self._thesauri)
        if self.options.synonym_lm != "none" and not is_users:
            self._checkpoint = find_auxiliary(
                self.options.synonym_lm, "--synonym-lm", job="MaskedLM"
            )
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
        fitting = {word for word, chance in chances.items() if chance >= least}
        kept = (
            (source, [one for one in words if source == SynonymTable.name or one in fitting])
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
