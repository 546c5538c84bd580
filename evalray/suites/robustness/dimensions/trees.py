"""Rewrites of one sentence that need its dependency tree."""

from collections.abc import Iterator
from typing import Any

from evalray.suites.robustness.dimensions.clauses import COMMA, TANGLED, Sentence, can_front
from evalray.suites.robustness.dimensions.lexicon import is_negation

_MARKS = ("although", "though", "because", "unless", "whereas", "while", "if", "when", "since")
# "It is no film that ..." does not say what "No film ..." says.
_QUANTIFIERS = ("few", "little", "every", "each", "any", "all", "most", "many", "some", "even")
_LONGEST_SUBJECT = 8


def tree_rewrites(sentence: Sentence, pipeline: Any) -> Iterator[tuple[str, str]]:
    """Each with the name of its rule."""
    if TANGLED.search(sentence.body):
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
    if len(subjects) != 1 or is_compound or verbs[0].tag_ not in ("VBZ", "VBP", "VBD", "MD"):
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
            return sentence.join(rest, COMMA, sentence.inside(part))
    elif is_clause and end >= len(body) and _span(subject)[0] == 0:
        is_comparison = part.lower().startswith("as ")
        if not is_comparison and "," not in part and can_front(rest, part):
            return sentence.join(part, COMMA, sentence.inside(rest))
    return None
