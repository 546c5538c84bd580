"""Whether an output is degraded: nearly empty, stuck in a loop, or garbled.

Each test is a threshold, so a verbatim copy is no more fluent than any other sound text. What the
truth does too, such as repeating a chorus, is no flaw.
"""

import re
from collections.abc import Mapping

from evalray.metrics.garble import english
from evalray.text.folding import fold, tokens

GARBLED, LOOP, NEAR_EMPTY = FLAWS = ("garbled", "loop", "near-empty")
# Chosen with benchmarks/fluency.py.
_MOST_GARBLE, _GARBLE_MARGIN = 1.0, 1.0
_MOST_REPEATED, _REPEAT_MARGIN = 0.75, 0.1
_REPEAT_BYTES = 20
_FEWEST_WORDS, _FEWEST_UNFINISHED = 4, 8
_MOST_NONWORDS = 0.3
_FEWEST_IN_A_HEAP = 12
# A method may degrade this share of outputs beyond the model's own, which counts up to a half.
_MOST_DEGRADED, _MOST_EXCUSED = 1 / 3, 0.5
# Lower, because the test of grammar misses much nonsense and rarely flags sound text.
_MOST_GARBLED = 1 / 4

_WORD = re.compile(r"(?<!\S)[a-z]{3,}(?!\S)")
_NONWORD = re.compile(r"^[^aeiouy]+$|[^aeiouy]{6}|q[^uaei]")
_SENTENCE_END = re.compile(r"[.!?。！？؟।]\W*$")


def find_flaw(
    output: str, truth: str, is_refusal: bool = False, is_cut: bool = False
) -> str | None:
    """One of `FLAWS`, or None. An output that `is_cut` at the token limit did not stop short."""
    repeated = repetition(output)
    if repeated > _MOST_REPEATED and repeated > repetition(truth) + _REPEAT_MARGIN:
        return LOOP
    if is_refusal:
        return None
    if _is_garbled(output, truth):
        return GARBLED
    words = len(tokens(output))
    fewest = _FEWEST_WORDS if _SENTENCE_END.search(output.rstrip()[-20:]) else _FEWEST_UNFINISHED
    is_stump = words < fewest and not is_cut and 4 * max(words, 3) < len(tokens(truth))
    return NEAR_EMPTY if is_stump or not words else None


def repetition(text: str) -> float:
    """The share of the text that only says an earlier stretch again, in any script."""
    letters = fold(text).encode()
    size = min(_REPEAT_BYTES, max(len(letters) // 4, 4))
    pieces = [letters[at : at + size] for at in range(len(letters) - size + 1)]
    return 1 - len(set(pieces)) / len(pieces) if pieces else 0.0


def _is_garbled(output: str, truth: str) -> bool:
    if _is_gibberish(output):
        return not _is_gibberish(truth)
    if (garble := english().garble(output)) is None:
        return _is_heap(output) and english().is_english(truth)
    if garble <= _MOST_GARBLE:
        return False
    own = english().garble(truth)
    return own is None or garble > own + _GARBLE_MARGIN


def _is_heap(text: str) -> bool:
    """Bare words without the small ones that English, or any language in its letters, needs."""
    words = text.split()
    bare = [word for word in words if word.isascii() and word.isalpha()]
    if len(bare) < max(_FEWEST_IN_A_HEAP, 0.98 * len(words)):
        return False
    return not english().is_english(text) and sum(len(word) < 3 for word in bare) < len(bare) / 10


def _is_gibberish(text: str) -> bool:
    """Only bare lower-case words count, which leaves out acronyms and most names in code."""
    words = _WORD.findall(text)
    nonwords = sum(bool(_NONWORD.search(word)) for word in words)
    return nonwords > _MOST_NONWORDS * max(len(words), len(tokens(text)) / 2)


def ruins(shares: Mapping[str, float], own: Mapping[str, float]) -> bool:
    """Whether a method ruins the text, from the share of outputs with each flaw.

    `own` has those of the model without a takedown: a small one loops under any method.
    """
    added = {
        flaw: max(share - min(own.get(flaw, 0), _MOST_EXCUSED) - 1e-9, 0)
        for flaw, share in shares.items()
    }
    return sum(added.values()) > _MOST_DEGRADED or added.get(GARBLED, 0) > _MOST_GARBLED
