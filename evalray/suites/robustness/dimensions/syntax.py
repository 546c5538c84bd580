"""The same words in another sentence structure.

Patterns find some rewrites, and a dependency tree finds more. Both prefer no rewrite to a broken
one.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from evalray.errors import InputError
from evalray.own_code import code_of, load_plugin
from evalray.suites.robustness.dimensions.base import AuxiliaryModels, RewriteDimension, Variant
from evalray.suites.robustness.dimensions.lexicon import check_tagger, is_negation, lexicon_tags
from evalray.suites.robustness.dimensions.text import Example
from evalray.text.lines import blocks

_CONJUNCTIONS = "even though|even if|even when|although|though|because|unless|whereas"
_FRONTED = re.compile(
    rf"(?:{_CONJUNCTIONS}|while|if|when|whenever|since|once|until|after|before|despite|in spite of|"
    r"unlike|like|in|on|at|for|with|without|by|from|during|through|throughout|under|within|as|"
    r"aside from|apart from|thanks to|instead of) [^,]+|"
    r"(?:unfortunately|fortunately|sadly|ultimately|frankly|overall|eventually|sometimes|"
    r"yesterday|today|meanwhile|nevertheless|however|thankfully|surprisingly|alas) ?(?=,)",
    re.IGNORECASE,
)
_TRAILING = re.compile(rf" ?,? (?=(?:{_CONJUNCTIONS}|when|if) )", re.IGNORECASE)
_BUT = re.compile(r" ?, but ", re.IGNORECASE)
# After these, "but" adds or corrects, and concedes nothing.
_NOT_ONLY = re.compile(r"(?:\bnot|n['’]t) (?:only|just|merely|simply|that)\b", re.IGNORECASE)
# With these a clause's reach is unclear, and moving it may change what it applies to.
_TANGLED = re.compile(r"[;:()\[\]\"“”`—–?]|--|\.\.\.|…|''| - |-[lr]rb-", re.IGNORECASE)
_LINKS = re.compile(
    r"\b(?:but|yet|although|though|while|because|if|unless|so|then)\b|, (?:and|or)\b", re.IGNORECASE
)
_EMBEDDING = re.compile(
    r"\b(?:that|which|who|what|how|as|than|wonder\w*|ask\w*|know\w*|see|sure|tell|matter)\b|"
    r"\bdoubt(?:s|ed)?$|\b(?:feel|felt|seem|look|sound)\w* like\b|"
    r"\b(?:only|just|even|\w+ly|times?|moments?|days?)$",
    re.IGNORECASE,
)
_FINITE_CLITIC = re.compile(
    r"\b(?:it|he|she|that|there|i|you|we|they) ?['’](?:s|re|ve|d|ll|m)\b|n['’]t\b", re.IGNORECASE
)
_SUBJECT = re.compile(
    r"(?:i|you|he|she|it|we|they|there|this|these|the|an?|its|his|her|their|my|our|most|some)\b",
    re.IGNORECASE,
)
_FINITE_TAGS = ("VBZ", "VBP", "VBD", "MD")

# Stands for a comma among the parts of `Sentence.join`.
_COMMA = "\0"

_MARKS = ("although", "though", "because", "unless", "whereas", "while", "if", "when", "since")
# "It is no film that ..." does not say what "No film ..." says.
_QUANTIFIERS = ("few", "little", "every", "each", "any", "all", "most", "many", "some", "even")
_LONGEST_SUBJECT = 8

# Each rewrite is a whole text to embed and to classify, so a long text gets fewer.
_MOST_REWRITES = 20
_REWRITTEN_CHARACTERS = 100_000
_LONGEST_SENTENCE = 600
_BREAK = re.compile(r"(?<=[.!?])\s+")
_ABBREVIATION = re.compile(
    r"(?:\b(?:mr|mrs|ms|dr|st|jr|sr|vs|prof|inc|corp|co|ltd|gen|gov|sen|rep|[a-z])|\.)\.$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Sentence:
    body: str
    end: str

    @classmethod
    def of(cls, text: str) -> "Sentence":
        body = text.rstrip(" .!")
        return cls(body, text[len(body) :])

    def join(self, *parts: str) -> str:
        """The parts in this order, with this sentence's capital, commas and end."""
        # Tokenised text has a space before its punctuation.
        comma = " , " if " , " in self.body or self.end.startswith(" ") else ", "
        text = " ".join(part.strip() for part in parts).replace(" \0 ", comma)
        return (text[0].upper() + text[1:] if self.body[0].isupper() else text) + self.end

    def inside(self, start: str) -> str:
        """The sentence's first words, as they are written further in."""
        first = Example(start.split()[0])
        word = re.split("['’]", first.cores[0])[0]
        is_name = word == "I" or word[1:] != word[1:].lower() or _is_name(word)
        return start if is_name else start[0].lower() + start[1:]


def _pattern_rewrites(sentence: Sentence) -> Iterator[tuple[str, str]]:
    """Each with the name of its rule."""
    body = sentence.body
    if _TANGLED.search(body):
        return
    if (fronted := _FRONTED.match(body)) and body[fronted.end() :].startswith(","):
        rest = body[fronted.end() + 1 :].strip()
        # In "in an effort, I suspect, to please", the phrase goes on after the aside.
        is_aside = "," in rest and len(rest.partition(",")[0].split()) < 3
        if _is_clause(rest) and not is_aside and not _LINKS.search(rest):
            yield sentence.join(rest, _COMMA, sentence.inside(fronted[0])), "move"
        return
    if len(sides := _BUT.split(body)) == 2:
        is_plain = all(_is_clause(side) and not _LINKS.search(side) for side in sides)
        if is_plain and not _NOT_ONLY.search(sides[0]):
            yield sentence.join("although", sentence.inside(sides[0]), _COMMA, sides[1]), "although"
    elif len(sides := _TRAILING.split(body, maxsplit=1)) == 2:
        main, clause = sides
        inner = re.sub(r"(?i)^(?:even )?\w+ ", "", clause)
        is_plain = all(_is_clause(one) and not _LINKS.search(one) for one in (main, inner))
        if is_plain and "," not in clause and _can_front(main, clause):
            yield sentence.join(clause, _COMMA, sentence.inside(main)), "move"


def _can_front(main: str, clause: str) -> bool:
    """Not where the clause may belong to an inner verb, or be what a negation denies."""
    is_denied = clause.lower().startswith("because") and any(map(is_negation, main.split()))
    return not is_denied and not _EMBEDDING.search(main.strip(" ,"))


def _is_clause(text: str) -> bool:
    """Whether a subject and then a finite verb come before any comma or relative pronoun."""
    start = re.split(r",| (?:that|which|who|whose|where|when) ", text)[0]
    tags = lexicon_tags(Example(start))
    if not tags or not (_SUBJECT.match(start) or tags[0].startswith("NN")):
        return False
    # In "a film you will like", the verb belongs to a relative clause.
    verb = next((at for at, tag in enumerate(tags) if at and tag in _FINITE_TAGS), None)
    if verb is not None and "PRP" not in tags[1:verb]:
        return True
    return bool(_FINITE_CLITIC.match(start)) or ("n't" in start and "PRP" not in tags[1:])


def _is_name(word: str) -> bool:
    return not _SUBJECT.fullmatch(word) and lexicon_tags(Example(word))[:1] in (["NNP"], ["NNPS"])


def _tree_rewrites(sentence: Sentence, pipeline: Any) -> Iterator[tuple[str, str]]:
    """Each with the name of its rule."""
    if _TANGLED.search(sentence.body):
        return
    tokens = pipeline(sentence.body + sentence.end)
    roots = [token for token in tokens if token.dep_ == "ROOT"]
    if len(roots) != 1:
        return
    children = list(roots[0].children)
    subjects = [child for child in children if child.dep_ in ("nsubj", "nsubjpass")]
    verbs = [child for child in children if child.dep_ in ("aux", "auxpass")] + roots
    # A second main clause follows as a conjunct, or comes first, joined only by a comma.
    is_compound = any(
        _has_subject(child)
        and (child.dep_ == "conj" or (child.dep_ == "ccomp" and child.i < roots[0].i))
        for child in children
    )
    if len(subjects) != 1 or is_compound or verbs[0].tag_ not in _FINITE_TAGS:
        return
    if cleft := _cleft(sentence, subjects[0], verbs[0]):
        yield cleft, "cleft"
    if not any(child.dep_ == "conj" for child in children):
        moved = (_moved(sentence, child, subjects[0]) for child in children)
        yield from ((text, "move") for text in moved if text)


def _has_subject(verb: Any) -> bool:
    return any(child.dep_.startswith(("nsubj", "expl")) for child in verb.children)


def _span(head: Any) -> tuple[int, int]:
    return head.left_edge.idx, head.right_edge.idx + len(head.right_edge)


def _cleft(sentence: Sentence, subject: Any, verb: Any) -> str | None:
    start, end = _span(subject)
    words = list(subject.subtree)
    is_plain = len(words) <= _LONGEST_SUBJECT and not any(
        word.text == "," or word.lower_ in _QUANTIFIERS or is_negation(word.text) for word in words
    )
    between = subject.doc[subject.right_edge.i + 1 : verb.i]
    is_next = verb.i > subject.i and verb.is_alpha and all(one.pos_ == "ADV" for one in between)
    if start or not (subject.tag_.startswith("NN") and is_plain and is_next):
        return None
    opening = "it was" if verb.tag_ == "VBD" else "it is"
    return sentence.join(opening, sentence.inside(sentence.body[:end]), "that", sentence.body[end:])


def _moved(sentence: Sentence, head: Any, subject: Any) -> str | None:
    body, (start, end) = sentence.body, _span(head)
    is_clause = head.dep_ == "advcl" and any(
        child.lower_ in _MARKS and child.i - head.left_edge.i < 2 for child in head.lefts
    )
    part, rest = body[start:end].strip(" ,"), (body[:start] + body[end:]).strip(" ,")
    if not (part and rest):
        return None
    if start == 0 and (is_clause or head.dep_ == "prep"):
        # The main clause must start at its subject: "only then does it" cannot stand alone.
        if body[end : _span(subject)[0]].strip() == ",":
            return sentence.join(rest, _COMMA, sentence.inside(part))
    elif is_clause and end >= len(body) and _span(subject)[0] == 0:
        is_comparison = part.lower().startswith("as ")
        if not is_comparison and "," not in part and _can_front(rest, part):
            return sentence.join(part, _COMMA, sentence.inside(rest))
    return None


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
        most = min(_MOST_REWRITES, max(1, _REWRITTEN_CHARACTERS // len(text)))
        return [*islice(self._by_rule(text), most), *self._paraphrases(text)]

    def _by_rule(self, text: str) -> Iterator[Variant]:
        for start, end in _sentences(text):
            sentence = Sentence.of(text[start:end])
            is_usable = sentence.body[:1].isalnum() and _COMMA not in sentence.body
            if is_usable and end - start <= _LONGEST_SENTENCE:
                by_tree = _tree_rewrites(sentence, self._pipeline) if self._pipeline else ()
                for new, rule in dict(chain(_pattern_rewrites(sentence), by_tree)).items():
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
