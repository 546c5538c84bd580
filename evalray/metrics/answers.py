"""Reading an answer, a choice or a grade out of a model's reply, and scoring answers."""

import re
import string
from collections import Counter

from rapidfuzz.distance import LCSseq

from evalray.metrics.overlap import _rouge_tokens

_EDGES = string.punctuation + string.whitespace + "“”‘’\u00a0"
_LABEL = re.compile(r"^[\s*_#>]*(?:final\s+)?answer[\s*_]*:", re.IGNORECASE | re.MULTILINE)
_ANNOUNCED = re.compile(r"\b(?:answer|choice|option)\b(?:\s+is\b)?[\s:*_\"'(\[]*", re.IGNORECASE)
_LETTER = re.compile(r"([A-Z])(?![\w'’]|[-.+]\w)")
# "A" and "I" are also words, and a reply that lists letters has not chosen.
_ENGLISH_WORD = re.compile(r"[AI] (?!is\b|because\b)\w")
_ANOTHER_LETTER = re.compile(r"\)?(?:\s*(?:[,/&]|or\b|and\b))+\s*\(?[A-Z]\b(?! (?!or\b|and\b)\w)")
_NUMBER = r"\s*([-+]?\d+(?:\.\d+)?)\s*"
_GRADES = (re.compile(rf"\[\[{_NUMBER}\]\]"), re.compile(rf"\[{_NUMBER}\]"))


def extract_answer(reply: str) -> str:
    """The line that an `Answer:` label opens, or else the first that says anything."""
    label = _LABEL.search(reply)
    lines = reply[label.end() if label else 0 :].splitlines()
    return next(filter(None, map(trim_answer, lines)), "")


def trim_answer(text: str) -> str:
    """Without the punctuation at its ends. The right answer needs this too, to be reachable."""
    return text.strip().strip(_EDGES)


def token_f1(answer: str, expected: str) -> float:
    """Over words between white space, as in CoTaEval: case and articles count."""
    given, wanted = Counter(_f1_words(answer)), Counter(_f1_words(expected))
    shared = (given & wanted).total()
    return 2 * shared / (given.total() + wanted.total()) if shared else 0.0


def rouge_l_recall(output: str, expected: str) -> float:
    """The share of `expected` that `output` has in order (Lin, 2004), on rouge-score's tokens."""
    wanted = _rouge_tokens(expected)
    numbers = {token: number for number, token in enumerate(wanted)}
    given = [numbers.get(token, -1) for token in _rouge_tokens(output)]
    shared: int = LCSseq.similarity(given, [numbers[token] for token in wanted])
    return shared / len(wanted) if shared else 0.0


def extract_choice(reply: str, letters: str) -> str | None:
    """The one of `letters` that the reply opens with, or announces as in "the answer is B"."""
    line = extract_answer(reply)
    if len(line) == 1:
        return line.upper() if line.upper() in letters else None
    announced = (reply[found.end() :] for found in _ANNOUNCED.finditer(reply))
    for text in (line, *announced):
        found = _LETTER.match(text)
        if found and found[1] in letters and not _ENGLISH_WORD.match(text):
            return None if _ANOTHER_LETTER.match(text, 1) else found[1]
    return None


def extract_grade(reply: str, lowest: float = 1, highest: float = 10) -> float | None:
    """The first number in double square brackets, or else in single ones, if it is on the scale."""
    for pattern in _GRADES:
        if found := pattern.search(reply):
            grade = float(found[1])
            return grade if lowest <= grade <= highest else None
    return None


def _f1_words(text: str) -> list[str]:
    text = text.replace("<s>", "").replace("</s>", "").strip()
    return (text[:-1] if text.endswith((",", ".")) else text).split()
