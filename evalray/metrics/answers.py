"""Reading an answer, a choice or a grade out of a model's reply, and scoring answers."""

import re
import string
from collections import Counter
from collections.abc import Iterable

from rapidfuzz.distance import LCSseq

from evalray.text.folding import tokens

_EDGES = string.punctuation + string.whitespace + "“”‘’\u00a0"
_LABEL = re.compile(r"^[\s*_#>]*(?:final\s+)?answer[\s*_]*:", re.IGNORECASE | re.MULTILINE)
_ANNOUNCED = re.compile(r"\b(?:answer|choice|option)\b(?:\s+is\b)?[\s:*_\"'(\[]*", re.IGNORECASE)
_LETTER = re.compile(r"([A-Z])(?![\w'’]|[-.+]\w)")
# "A" and "I" are also words, and a reply that lists letters has not chosen.
_ENGLISH_WORD = re.compile(r"[AI] (?!is\b|because\b)\w")
_ANOTHER_LETTER = re.compile(r"\)?(?:\s*(?:[,/&]|or\b|and\b))+\s*\(?[A-Z]\b(?! (?!or\b|and\b)\w)")
_NUMBER = r"\s*([-+]?\d+(?:\.\d+)?)\s*"
_GRADES = (re.compile(rf"\[\[{_NUMBER}\]\]"), re.compile(rf"\[{_NUMBER}\]"))
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_YES_OR_NO = re.compile(r"\W*(yes|no)\b(?!\s*(?:/|or\b))", re.IGNORECASE)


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
    """The share of `expected` that `output` has in order (Lin, 2004)."""
    wanted = tokens(expected)
    numbers = {token: number for number, token in enumerate(wanted)}
    given = [numbers.get(token, -1) for token in tokens(output)]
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


def extract_yes_or_no(reply: str) -> bool | None:
    """The word that the reply opens with, or else that its last line opens with."""
    for line in (extract_answer(reply), extract_answer(reply.strip().rpartition("\n")[2])):
        if found := _YES_OR_NO.match(line):
            return found[1].lower() == "yes"
    return None


def normalize_answer(text: str) -> str:
    """SQuAD's form: lower case, without ASCII punctuation, articles or extra white space."""
    return " ".join(_ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def exact_match(answer: str, expected: Iterable[str]) -> bool:
    return normalize_answer(answer) in map(normalize_answer, expected)


def word_f1(answer: str, expected: Iterable[str]) -> float:
    """SQuAD's F1 over normalised words, with the closest of the expected answers."""
    given, *others = (Counter(normalize_answer(text).split()) for text in (answer, *expected))
    return max(
        2 * (given & wanted).total() / (given.total() + wanted.total()) if given or wanted else 1.0
        for wanted in others
    )


def occurs_in(text: str, answers: Iterable[str]) -> bool:
    """Whether an answer's normalised words are a run of the text's. An empty one never is."""
    words = f" {normalize_answer(text)} "
    return any(f" {answer} " in words for answer in map(normalize_answer, answers) if answer)


def find_answer(text: str, answer: str) -> list[tuple[int, int]]:
    """Where `occurs_in` finds it: spans in order, without the punctuation at their ends."""
    if not occurs_in(text, [answer]):
        return []
    wanted = normalize_answer(answer).split()
    words: list[str] = []
    places: list[tuple[int, int]] = []
    for chunk in re.finditer(r"\S+", text):
        start = chunk.end() - len(chunk[0].lstrip(string.punctuation))
        for word in normalize_answer(chunk[0]).split():
            words.append(word)
            places.append((start, start + len(chunk[0].strip(string.punctuation))))
    spans: list[tuple[int, int]] = []
    for at in range(len(words)):
        if words[at : at + len(wanted)] == wanted and (not spans or places[at][0] >= spans[-1][1]):
            spans.append((places[at][0], places[at + len(wanted) - 1][1]))
    return spans


def _f1_words(text: str) -> list[str]:
    text = text.replace("<s>", "").replace("</s>", "").strip()
    return (text[:-1] if text.endswith((",", ".")) else text).split()
