"""The tables that ship in `tables/`, the forms of English words, and their Penn Treebank tags."""

import gzip
import hashlib
import json
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from evalray._util.extras import require
from evalray.errors import InputError, describe
from evalray.suites.robustness.dimensions.text import Example

_TABLES = Path(__file__).with_name("tables")
_CLASSES = {"NN": "NOUN", "VB": "VERB", "JJ": "ADJ", "RB": "ADV"}
_BASE_TAGS = ("NN", "VB", "VBP", "JJ", "RB")
_NEGATIONS = frozenset(
    {"no", "not", "never", "none", "nothing", "nobody", "nowhere", "neither", "nor", "cannot"}
    | {"without", "hardly", "barely", "scarcely", "rarely", "seldom", "nt", "dont", "cant", "isnt"}
)
_CACHED_WORDS = 2**16

# A parser's memory grows with its text. Words beyond this get the lexicon's tags.
_PARSED_CHARACTERS = 50_000
_CLITIC = re.compile(r"['’](s|re|ve|d|ll|m)|ca|wo", re.IGNORECASE)
_BEFORE_NOUNS = ("a", "an", "the", "its", "his", "their", "my", "your", "our", "every")
_SUBJECTS = ("i", "he", "she", "we", "they")
_BEFORE_VERBS = ("i", "we", "they", "who", "n't", "will", "would", "can", "could", "should", "may")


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


@lru_cache(_CACHED_WORDS)
def lemma_of(word: str, word_class: str) -> str:
    import lemminflect

    return str(next(iter(lemminflect.getAllLemmas(word, word_class).get(word_class, ())), word))


@lru_cache(_CACHED_WORDS)
def forms_of(lemma: str, word_class: str) -> tuple[str, ...]:
    import lemminflect

    # The further spellings of a tag are mostly rare ones, but those of "be" are its persons.
    spellings = lemminflect.getAllInflections(lemma, word_class).values()
    return tuple(sorted({form for one in spellings for form in one[: 2 if lemma == "be" else 1]}))


@lru_cache(_CACHED_WORDS)
def inflected(lemma: str, tag: str) -> str | None:
    if tag in _BASE_TAGS:
        return lemma
    import lemminflect

    # A guessed comparative is seldom a word, as in "beautifuler".
    guess = class_of(tag) in ("NOUN", "VERB")
    return next(iter(lemminflect.getInflection(lemma, tag, inflect_oov=guess)), None)


@lru_cache(_CACHED_WORDS)
def antonyms_of(word: str) -> frozenset[str]:
    """In any word class, and in all their forms."""
    return frozenset(
        form
        for word_class in _CLASSES.values()
        for lemma in (word, lemma_of(word, word_class))
        for antonym in wordnet(lemma, word_class).antonyms
        for form in (antonym, *forms_of(antonym, word_class))
    )


def check_tagger(parser: str | None) -> dict[str, Any]:
    identity: dict[str, Any] = dict(resources("textblob", "lemminflect"))
    if parser is None:
        return identity
    if find_spec("spacy") is None:
        raise InputError("--parser needs spaCy. Run `pip install spacy`, or drop the flag.")
    try:
        folder = Path(parser)
        if folder.is_dir():
            meta = json.loads((folder / "meta.json").read_text(encoding="utf-8"))
            return identity | {"parser": f"{meta['lang']}_{meta['name']} {meta['version']}"}
        return identity | {"parser": f"{parser} {version(parser)}"}
    except (PackageNotFoundError, OSError, ValueError, KeyError):
        raise InputError(
            f"--parser {parser} is neither an installed spaCy pipeline nor the folder of one. "
            "Install one, as with `python -m spacy download en_core_web_sm`, or drop the flag."
        ) from None


class Tagger:
    """Tags words from a bundled lexicon, or with the spaCy pipeline that the user names."""

    def __init__(self, parser: str | None) -> None:
        self.pipeline: Any = None if parser is None else _load_pipeline(parser)

    def tag(self, example: Example) -> list[str]:
        """For each word; empty for punctuation and for pieces such as 's."""
        tags = lexicon_tags(example)
        if self.pipeline:
            tokens = self.pipeline(example.text[:_PARSED_CHARACTERS])
            parsed = {(token.idx, token.text): token.tag_ for token in tokens}
            starts = list(accumulate(map(len, example.pieces)))[::2]
            tags = [
                tag and parsed.get((start + len(lead), core), tag)
                for start, (lead, core, _), tag in zip(starts, example.parts, tags, strict=False)
            ]
        return tags


def lexicon_tags(example: Example) -> list[str]:
    """Each word's commonest tag, mended where the word before it settles a doubt."""
    from textblob.en import parser

    cores = example.cores
    # Capitals say nothing of names in a text that is shouted.
    shown: Sequence[str] = [core.lower() for core in cores] if example.text.isupper() else cores
    tags: list[str] = []
    previous = ""
    for word, core in zip(example.words, shown, strict=True):
        starts_sentence = previous[-1:] in ".!?:"
        tag = parser.find_tags([core] if starts_sentence else ["", core])[-1][1] if core else ""
        if _CLITIC.fullmatch(word):
            tag = ""
        elif starts_sentence and tag.startswith("NNP") and _is_plural(core.lower()):
            tag = "NNS"
        elif previous in _SUBJECTS and tag == "VBN":
            tag = "VBD"
        elif tag in ("VB", "VBP", "VBZ") and (
            previous in _BEFORE_NOUNS or (tag == "VB" and tags[-1:] == ["JJ"])
        ):
            tag = "NNS" if tag == "VBZ" else "NN"
        elif previous in _BEFORE_VERBS and tag == "NN" and forms_of(core.lower(), "VERB"):
            tag = "VBP" if previous in ("i", "we", "they", "who") else "VB"
        # The lexicon has a few double tags, as in NN|JJ.
        tags.append(tag.partition("|")[0])
        previous = word.lower()
    return tags


def _is_plural(word: str) -> bool:
    return lemma_of(word, "NOUN") != word


def _load_pipeline(parser: str) -> Any:
    import spacy

    try:
        pipeline = spacy.load(parser, exclude=["ner", "lemmatizer"])
    except Exception as error:
        raise InputError(f"Cannot load --parser {parser}: {describe(error)}") from error
    if pipeline.lang != "en" or not {"tagger", "parser"} <= set(pipeline.pipe_names):
        raise InputError(
            f"--parser {parser} is not an English pipeline with a tagger and a parser. "
            "Use one such as en_core_web_sm."
        )
    return pipeline
