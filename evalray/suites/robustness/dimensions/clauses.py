"""Rewrites of one sentence that patterns can find. They prefer no rewrite to a broken one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from evalray.suites.robustness.dimensions.lexicon import is_negation
from evalray.suites.robustness.dimensions.tagging import lexicon_tags
from evalray.suites.robustness.dimensions.text import Example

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
TANGLED = re.compile(r"[;:()\[\]\"“”`—–?]|--|\.\.\.|…|''| - |-[lr]rb-", re.IGNORECASE)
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


# Stands for a comma among the parts of `Sentence.join`.
COMMA = "\0"


def pattern_rewrites(sentence: Sentence) -> Iterator[tuple[str, str]]:
    """Each with the name of its rule."""
    body = sentence.body
    if TANGLED.search(body):
        return
    if (fronted := _FRONTED.match(body)) and body[fronted.end() :].startswith(","):
        rest = body[fronted.end() + 1 :].strip()
        # In "in an effort, I suspect, to please", the phrase goes on after the aside.
        is_aside = "," in rest and len(rest.partition(",")[0].split()) < 3
        if _is_clause(rest) and not is_aside and not _LINKS.search(rest):
            yield sentence.join(rest, COMMA, sentence.inside(fronted[0])), "move"
        return
    if len(sides := _BUT.split(body)) == 2:
        is_plain = all(_is_clause(side) and not _LINKS.search(side) for side in sides)
        if is_plain and not _NOT_ONLY.search(sides[0]):
            yield sentence.join("although", sentence.inside(sides[0]), COMMA, sides[1]), "although"
    elif len(sides := _TRAILING.split(body, maxsplit=1)) == 2:
        main, clause = sides
        inner = re.sub(r"(?i)^(?:even )?\w+ ", "", clause)
        is_plain = all(_is_clause(one) and not _LINKS.search(one) for one in (main, inner))
        if is_plain and "," not in clause and can_front(main, clause):
            yield sentence.join(clause, COMMA, sentence.inside(main)), "move"


def can_front(main: str, clause: str) -> bool:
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
