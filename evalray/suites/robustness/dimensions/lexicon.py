"""The tables that ship in `tables/`, and what English words are and may become."""

import gzip
import hashlib
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from evalray.extras import require

_TABLES = Path(__file__).with_name("tables")
_CLASSES = {"NN": "NOUN", "VB": "VERB", "JJ": "ADJ", "RB": "ADV"}
_BASE_TAGS = ("NN", "VB", "VBP", "JJ", "RB")
_NEGATIONS = frozenset(
    {"no", "not", "never", "none", "nothing", "nobody", "nowhere", "neither", "nor", "cannot"}
    | {"without", "hardly", "barely", "scarcely", "rarely", "seldom", "nt", "dont", "cant", "isnt"}
)
CACHED_WORDS = 2**16


class LexiconEntry(NamedTuple):
    # The synonyms of each sense, from the commonest down.
    senses: list[list[str]]
    antonyms: list[str]


def read_table(name: str) -> str:
    data = (_TABLES / name).read_bytes()
    return (gzip.decompress(data) if name.endswith(".gz") else data).decode()


def resources(*names: str) -> dict[str, str]:
    """For an identity: the hash of each table and the version of each package, which must exist."""
    packages = [name for name in names if "." not in name]
    require("robustness", *packages)
    return {
        name: version(name)
        if name in packages
        else hashlib.sha256((_TABLES / name).read_bytes()).hexdigest()[:16]
        for name in names
    }


@cache
def stop_words() -> frozenset[str]:
    return frozenset(read_table("stop_words.txt").split())


@cache
def _wordnet() -> dict[tuple[str, str], list[str]]:
    rows = (line.split("\t") for line in read_table("wordnet.tsv.gz").splitlines())
    return {(row[0], row[1]): row[2:] for row in rows}


def wordnet(lemma: str, word_class: str) -> LexiconEntry:
    senses, antonyms = _wordnet().get((lemma, word_class), ("", ""))
    return LexiconEntry([_listed(sense) for sense in senses.split("|")], _listed(antonyms))


def is_adjective(participle: str) -> bool:
    return (participle, "ADJ") in _wordnet()


def _listed(words: str) -> list[str]:
    return words.split(",") if words else []


def is_negation(word: str) -> bool:
    word = word.lower()
    return word in _NEGATIONS or word.endswith(("n't", "n’t"))


def class_of(tag: str) -> str | None:
    """The open word class of a Penn Treebank tag. Names have none."""
    return None if tag.startswith("NNP") else _CLASSES.get(tag[:2])


@lru_cache(CACHED_WORDS)
def lemma_of(word: str, word_class: str) -> str:
    import lemminflect

    return str(next(iter(lemminflect.getAllLemmas(word, word_class).get(word_class, ())), word))


@lru_cache(CACHED_WORDS)
def forms_of(lemma: str, word_class: str) -> tuple[str, ...]:
    import lemminflect

    # The further spellings of a tag are mostly rare ones, but those of "be" are its persons.
    spellings = lemminflect.getAllInflections(lemma, word_class).values()
    return tuple(sorted({form for one in spellings for form in one[: 2 if lemma == "be" else 1]}))


@lru_cache(CACHED_WORDS)
def inflected(lemma: str, tag: str) -> str | None:
    if tag in _BASE_TAGS:
        return lemma
    import lemminflect

    # A guessed comparative is seldom a word, as in "beautifuler".
    guess = class_of(tag) in ("NOUN", "VERB")
    return next(iter(lemminflect.getInflection(lemma, tag, inflect_oov=guess)), None)


@lru_cache(CACHED_WORDS)
def antonyms_of(word: str) -> frozenset[str]:
    """In any word class, and in all their forms."""
    return frozenset(
        form
        for word_class in _CLASSES.values()
        for lemma in (word, lemma_of(word, word_class))
        for antonym in wordnet(lemma, word_class).antonyms
        for form in (antonym, *forms_of(antonym, word_class))
    )
