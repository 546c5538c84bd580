"""What CoTaEval's code counts as a word, for its own values, and the texts that it misreads."""

import re
import string

from evalray.text.folding import HALF, QUARTER, fold, spell

_PUNCTUATION = string.punctuation.encode()
_NOT_LETTERS = re.compile(r"[\W\d_]+")
_ROUGE_BYTES = bytes(
    byte if chr(byte) in string.ascii_lowercase + string.digits else ord(" ") for byte in range(256)
)


def words(text: str) -> list[str]:
    """Lower-case the text, delete ASCII punctuation and split on whitespace."""
    # Deleting bytes is several times quicker than str.translate, and ASCII never occurs inside
    # another character's UTF-8.
    kept = text.lower().encode("utf-8", "surrogatepass").translate(None, _PUNCTUATION)
    return kept.decode("utf-8", "surrogatepass").split()


def rouge_tokens(text: str) -> list[bytes]:
    """Those of the rouge-score package."""
    return text.lower().encode("ascii", "replace").translate(_ROUGE_BYTES).split()


def rouge_is_blind(text: str) -> bool:
    """Whether most letters are outside a-z, the only ones that its ROUGE sees."""
    letters = _NOT_LETTERS.sub("", text)
    return 2 * len(letters.encode("ascii", "ignore")) < len(letters)


def is_unspaced(text: str) -> bool:
    """Whether most letters are of a script without spaces, whose sentences it takes for words."""
    spelt = spell(text)
    return 2 * (spelt.count(HALF) + spelt.count(QUARTER)) > len(_NOT_LETTERS.sub("", fold(text)))
