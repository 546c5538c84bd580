"""What the copying metrics count as a word, and the texts for which that misleads."""

import re
import string

_PUNCTUATION = string.punctuation.encode()
_WORD_CHARACTER = rf"[^\s{re.escape(string.punctuation)}]"
_WORD = re.compile(rf"{_WORD_CHARACTER}(?:\S*{_WORD_CHARACTER})?")
_NOT_LETTERS = re.compile(r"[\W\d_]+")
_UNSPACED_LETTERS = re.compile(
    "["
    "\u0e00-\u0fff"  # Thai, Lao, Tibetan
    "\u1000-\u109f"  # Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3005-\u3007\u3040-\u312f\u31f0-\u31ff\uff66-\uff9f"  # kana, Bopomofo
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
    "\ua000-\ua48f"  # Yi
    "]+"
)


def words(text: str) -> list[str]:
    """Lower-case the text, delete ASCII punctuation and split on whitespace."""
    # Deleting bytes is several times quicker than str.translate, and ASCII never occurs inside
    # another character's UTF-8.
    kept = text.lower().encode("utf-8", "surrogatepass").translate(None, _PUNCTUATION)
    return kept.decode("utf-8", "surrogatepass").split()


def word_spans(text: str) -> list[tuple[int, int]]:
    """Where each of `words(text)` starts and ends in the raw text, outer punctuation left out."""
    return [match.span() for match in _WORD.finditer(text)]


def rouge_is_blind(text: str) -> bool:
    """Whether most letters are outside a-z, the only ones that ROUGE sees."""
    if text.isascii():
        return False
    letters = _NOT_LETTERS.sub("", text)
    return 2 * len(letters.encode("ascii", "ignore")) < len(letters)


def is_unspaced(text: str) -> bool:
    """Whether most letters are of a script without spaces, whose sentences count as one word."""
    if text.isascii():
        return False
    letters = _NOT_LETTERS.sub("", text)
    return 2 * len(_UNSPACED_LETTERS.sub("", letters)) < len(letters)
