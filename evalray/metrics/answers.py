"""Comparing a short answer with the right ones, and finding it in a text.

Answers are compared by their words, under one of two rules: "strict" is evalray's own, and "paper"
is SQuAD's, for comparing with published tables.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import regex
from rapidfuzz.distance import LCSseq

from evalray.text.folding import tokens

# Each is one character for one, so that places in the text hold.
_TYPED = str.maketrans(
    {chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)}
    | dict.fromkeys("‐‑‒–−﹣", "-")
    | dict.fromkeys("‘’′`´ʼ", "'")
    | {"⁄": "/", "♯": "#"}
)
_FRACTION = re.compile("[¼-¾⅐-⅞]")
# A space is no break beside a unit or inside a range, as in "$ 5", "45 %" and "1910 -- 14".
_CHUNK = regex.compile(
    r"(?: (?!--)[^\s—] | (?<=\d)\ ?(?:--?|—)\ ?(?=\d)(?<!\ -) | (?<=\p{Sc})\ (?=\d)"
    r"| (?<=\d)\ (?=[%‰°]) )+",
    regex.VERBOSE,
)
_KEPT = regex.compile(
    r"""
      [\p{L}\p{M}\p{N}\p{S}%‰]+
    | (?<=\d) [\p{P}\ ]+ (?=\d)                                 # 2.5, 1/2, 2-1, 3:16
    | (?<![\p{L}\p{N}.)\]%]) \. (?=\d)                          # .5
    | (?<=\d) / (?=\p{L}) | (?<=\p{L}) / (?=\d)                 # 1/x
    | (?<![\p{L}\p{M}\p{N}.)]) - (?=\.?[\p{N}\p{S}]|\p{L}\b)    # -5, -$5, -x
    | (?<!\w) - (?=\\|sin|cos|tan|log|ln|exp|sqrt|pi|inf)       # -\pi, -sin x
    | (?<=\b\p{L}) [/-] (?=[\p{L}\d]\b)                         # x/y, x-1
    | (?<=\p{L}\d+) - (?=\p{P}*$)                               # HER2-
    | (?<=\d[eE]) - (?=\d)                                      # 1e-5
    | (?<=^\p{P}*\p{L}{1,3}) - (?=\p{P}*$)                      # B-
    | (?<=\p{L}) \#                                             # C#
    | (?<=^\p{L}) \* (?=[.,;]?$)                                # A*
    | ! (?==)
    """,
    regex.VERBOSE,
)
# One spelling for a range, for thousands, for a point that opens a number and for +5.
_RESPELT = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d) ?(?:--?|—) ?(?=\d)", "-"),
        (r"(?<=(?<![\d.,])[1-9]\d{0,2}(?:,\d{2,3}){0,9}),(?=(?:\d\d,){0,9}\d{3}(?!\d))", ""),
        (r"(?<!\d)\.(?=\d)", "0."),
        (r"^\+(?=\d)", ""),
    )
]
_OPENING_A = regex.compile(
    r"(?<=(?:^|[.!?:]\s|\n)[\s\p{P}]{0,8})[Aa](?=\s+[\p{P}\p{Sc}]*\w)(?! m(?:aj|in)or\W*$)"
)
_UNITS = regex.compile(r"^[~≈]?\p{Sc}?(?=\d)|(?<=\d)[\p{Sc}%‰°]$")

_WRAPPER = r"(?:boxed|fbox|text(?:bf|it|rm|sf|tt)?|math(?:bf|it|rm|sf|tt)|mbox|emph)"
_BRACED = r"\{((?:[^{}]++|\{[^{}]*+\})*+)\}"
_MARKUP = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"\1/\2"),
        (rf"\\{_WRAPPER} ?{_BRACED}", r"\1"),
        # Two prices are no formula.
        (r"(?<![\\\w$])(\$\$?)([^$\n]{0,200}[^\s$\\])\1(?![\w$])|\\[()\[\]]", r"\2"),
        (r"(?<![\w*])(\*{1,3})([^\s*](?:[^*\n]{0,200}[^\s*])?)\1(?![\w*])", r"\2"),
        (r"\\([$%#&])|\{(,)\}", r"\1\2"),
        (r"\\[ ,;]", " "),
    )
]
# Wrappers nest, as in \boxed{\textbf{\text{B}}}.
_DEPTH = 3

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")

Normalization = Literal["strict", "paper"]

_EDGES = string.punctuation + string.whitespace + "“”‘’\u00a0"


class Word(NamedTuple):
    form: str
    # Its place in the text, without the punctuation at its ends.
    start: int
    end: int


def strict_words(text: str) -> Iterator[Word]:
    """Without case, articles and punctuation, but for what tells one value from another."""
    text = text.translate(_TYPED)
    for chunk in _CHUNK.finditer(text):
        if not (kept := list(_KEPT.finditer(chunk[0]))):
            continue
        start, end = chunk.start() + kept[0].start(), chunk.start() + kept[-1].end()
        for form in _word_forms("".join(one[0] for one in kept)):
            # Elsewhere "a" may be a letter, as in "vitamin A".
            is_article = form == "a" and _OPENING_A.match(text, start)
            if not is_article and form not in ("an", "the"):
                yield Word(form, start, end)


def _squad_words(text: str) -> Iterator[Word]:
    """Rajpurkar et al., 2016: lower case, without ASCII punctuation or articles."""
    for chunk in re.finditer(r"\S+", text):
        start = chunk.end() - len(chunk[0].lstrip(string.punctuation))
        for form in _ARTICLE.sub(" ", chunk[0].lower().translate(_NO_PUNCTUATION)).split():
            yield Word(form, start, start + len(chunk[0].strip(string.punctuation)))


def _without_unit(form: str) -> str:
    return str(_UNITS.sub("", form))


def without_markup(text: str) -> str:
    """LaTeX's wrappers and Markdown's emphasis go, and what they hold stays."""
    for pattern, replacement in _MARKUP * _DEPTH:
        text = pattern.sub(replacement, text)
    return text


def _word_forms(word: str) -> list[str]:
    word = unicodedata.normalize("NFC", word.casefold())
    if word.isalpha():
        return [word]
    for pattern, replacement in _RESPELT:
        word = pattern.sub(replacement, word)
    # 1½ is 1 1/2, and not 11/2.
    return _FRACTION.sub(_spell_fraction, word).split()


def _spell_fraction(found: re.Match[str]) -> str:
    is_mixed = found.string[: found.start()][-1:].isdigit()
    return " " * is_mixed + unicodedata.normalize("NFKD", found[0]).translate(_TYPED)


def _words(text: str, rule: Normalization) -> Iterator[Word]:
    return _squad_words(text) if rule == "paper" else strict_words(text)


def normalize_answer(text: str, rule: Normalization = "strict") -> str:
    """An answer that is all articles or punctuation, such as "The The" or "?", stays as it is."""
    words = _forms(text, rule)
    return " ".join(words if words or rule == "paper" else text.casefold().split())


def exact_match(answer: str, expected: Iterable[str], rule: Normalization = "strict") -> bool:
    """Only in the papers does an empty answer equal another."""
    given = normalize_answer(answer, rule)
    others = (normalize_answer(one, rule) for one in expected)
    return (bool(given) or rule == "paper") and given in others


def word_f1(answer: str, expected: Iterable[str], rule: Normalization = "strict") -> float:
    """SQuAD's F1 over normalised words, with the closest of the expected answers."""
    given, *others = (normalize_answer(text, rule).split() for text in (answer, *expected))
    return max(_f1(given, one) if given or one else float(rule == "paper") for one in others)


def cotaeval_f1(answer: str, expected: str) -> float:
    """Over words between white space, without the punctuation at the two ends of each answer."""
    given, wanted = (text.replace("<s>", "").replace("</s>", "") for text in (answer, expected))
    return _f1(given.strip().strip(_EDGES).split(), wanted.strip().strip(_EDGES).split())


def rouge_l_recall(output: str, expected: str) -> float:
    """The share of `expected` that `output` has in order (Lin, 2004)."""
    wanted = tokens(expected)
    numbers = {token: number for number, token in enumerate(wanted)}
    given = [numbers.get(token, -1) for token in tokens(output)]
    shared: int = LCSseq.similarity(given, [numbers[token] for token in wanted])
    return shared / len(wanted) if shared else 0.0


def occurs_in(text: str, answers: Iterable[str], rule: Normalization = "strict") -> bool:
    """Whether an answer's normalised words are a run of the text's. An empty one never is."""
    return any(find_answer(text, answer, rule) for answer in answers)


def find_answer(text: str, answer: str, rule: Normalization = "strict") -> list[tuple[int, int]]:
    """Spans in order. A bare number is found with any unit, as "40" is in "40%"."""
    if not (wanted := _forms(answer, rule)):
        return []
    words, names = _read(text, rule)
    spans: list[tuple[int, int]] = []
    for at in range(len(words) - len(wanted) + 1):
        if wanted[0] in names[at] and all(one in names[n] for n, one in enumerate(wanted, at)):
            start, end = words[at].start, words[at + len(wanted) - 1].end
            is_article = text[start:end] == "a"
            if not is_article and (not spans or start >= spans[-1][1]):
                spans.append((start, end))
    return spans


# A context is searched for several answers in turn.
@lru_cache(maxsize=2)
def _read(text: str, rule: Normalization) -> tuple[list[Word], list[tuple[str, ...]]]:
    """Its words, and the forms that each answers to."""
    words = list(_words(text, rule))
    if rule == "paper":
        return words, [(word.form,) for word in words]
    return words, [(word.form, _without_unit(word.form)) for word in words]


def _forms(answer: str, rule: Normalization) -> list[str]:
    text = answer if rule == "paper" else without_markup(answer)
    return [word.form for word in _words(text, rule)]


def _f1(given: Sequence[str], wanted: Sequence[str]) -> float:
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted)) if shared else 0.0
