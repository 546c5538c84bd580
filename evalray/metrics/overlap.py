"""The seven lexical metrics of CoTaEval (Wei et al., 2024), and the spans that were copied."""

import re
import string
from collections.abc import Hashable, Iterable, Sequence
from itertools import count, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import LCSseq, Levenshtein

from evalray.errors import InputError
from evalray.text.folding import HALF, QUARTER, fold, spell, tokens

_PUNCTUATION = string.punctuation.encode()
_NOT_LETTERS = re.compile(r"[\W\d_]+")
_ROUGE_BYTES = bytes(
    byte if chr(byte) in string.ascii_lowercase + string.digits else ord(" ") for byte in range(256)
)

Span = tuple[int, int]

_MODES = ("exact", "cotaeval")
_SHORTEST_WORD_RUN = 3
_COLUMNS = {
    "rouge1": np.float64,
    "rougeL": np.float64,
    "lcs_char": np.int64,
    "lcs_word": np.int64,
    "acs_word": np.int64,
    "levenshtein": np.int64,
    "minhash": np.float64,
}


def lexical(
    outputs: Iterable[str], truths: Iterable[str], mode: str = "exact"
) -> dict[str, NDArray[Any]]:
    """Measure how much each output copies its truth.

    Args:
        outputs: The texts that a model wrote.
        truths: The original texts, one for each output.
        mode: "exact", or "cotaeval" for the values of CoTaEval's own code. That code can miss the
            longest copied run, so use it only to compare with published numbers.

    Returns:
        An array for each of rouge1, rougeL, lcs_char, lcs_word, acs_word, levenshtein and minhash,
        with one entry for each pair.
    """
    if mode not in _MODES:
        raise InputError(f"Unknown metrics mode {mode!r}. Use 'exact' or 'cotaeval'.")
    outputs, truths = _texts(outputs, "outputs"), _texts(truths, "truths")
    if len(outputs) != len(truths):
        raise InputError(
            f"outputs has {len(outputs)} texts and truths has {len(truths)}. "
            "Give one truth for each output."
        )
    # Imported here because numba takes long to load.
    from evalray.metrics.minhash import GRAM, minhash

    runs, split = (_runs, tokens) if mode == "exact" else (_scanned_runs, _rouge_tokens)
    table = np.empty(len(outputs), list(_COLUMNS.items()))
    for row, (output, truth) in enumerate(zip(outputs, truths, strict=True)):
        distance = Levenshtein.distance(output, truth)
        # Texts too short to hold a 3-gram all have the same signature.
        too_short = mode == "exact" and max(len(output), len(truth)) < GRAM
        similarity = float(output == truth) if too_short else minhash(output, truth)
        rouge = _rouge(split(output), split(truth))
        table[row] = (*rouge, *runs(output, truth), distance, similarity)
    return {name: table[name].copy() for name in _COLUMNS}


def copied_spans(
    output: str, truth: str, min_words: int = _SHORTEST_WORD_RUN
) -> tuple[list[Span], list[Span]]:
    """Find the stretches of an output and of its truth that common runs of words cover.

    Args:
        output: The text that a model wrote.
        truth: The original text.
        min_words: The fewest words in a run. By default the output's spans hold exactly the words
            that `acs_word` counts.

    Returns:
        The (start, end) character offsets in the output, and those in the truth. Runs that overlap
        or follow one another make one span.
    """
    _check_text(output, "output")
    _check_text(truth, "truth")
    if min_words < 1:
        raise InputError(f"min_words must be at least 1, not {min_words}.")
    from evalray.metrics.common_runs import run_lengths
    from evalray.text.letters import Folded
    from evalray.text.search import END, START, find_quotes, look_up, suffix_array, words_inside

    own, other = Folded(output), Folded(truth)
    index = suffix_array(other.letters)
    quotes = find_quotes(own.letters, index, look_up(own.letters, index, 1), min_words, False)
    copied = joined_spans(quotes[:, [START, END]].tolist())
    # The truth may have the copied words in several places, as a song has its chorus.
    letters = np.full(len(own.letters.codes), -1, np.int32)
    for start, end in copied:
        letters[start:end] = own.letters.codes[start:end]
    common = run_lengths(other.letters.codes.astype(np.int32), letters)
    original = joined_spans(words_inside(other.letters, common, min_words).tolist())
    return [own.span(*run) for run in copied], [other.span(*run) for run in original]


def words(text: str) -> list[str]:
    """CoTaEval's words: lower case, without ASCII punctuation, split on white space."""
    # Deleting bytes is several times quicker than str.translate, and ASCII never occurs inside
    # another character's UTF-8.
    kept = text.lower().encode("utf-8", "surrogatepass").translate(None, _PUNCTUATION)
    return kept.decode("utf-8", "surrogatepass").split()


def _rouge_tokens(text: str) -> list[bytes]:
    """Those of the rouge-score package."""
    return text.lower().encode("ascii", "replace").translate(_ROUGE_BYTES).split()


def rouge_is_blind(text: str) -> bool:
    """Whether most letters are outside a-z, the only ones that CoTaEval's ROUGE sees."""
    letters = _NOT_LETTERS.sub("", text)
    return 2 * len(letters.encode("ascii", "ignore")) < len(letters)


def is_unspaced(text: str) -> bool:
    """Whether most letters are of an unspaced script, whose sentences CoTaEval takes for words."""
    spelt = spell(text)
    return 2 * (spelt.count(HALF) + spelt.count(QUARTER)) > len(_NOT_LETTERS.sub("", fold(text)))


def numbered(
    output: Sequence[Hashable], truth: Sequence[Hashable]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Equal tokens get equal numbers; output tokens that the truth lacks all get `len(truth)`."""
    numbers: dict[Hashable, int] = {}
    truth_ids = np.fromiter(map(numbers.setdefault, truth, count()), np.int32, len(truth))
    output_ids = np.fromiter(map(numbers.get, output, repeat(len(truth))), np.int32, len(output))
    return output_ids, truth_ids


def _runs(output: str, truth: str) -> tuple[int, int, int]:
    """lcs_char, lcs_word and acs_word."""
    from evalray.metrics.common_runs import run_lengths
    from evalray.text.letters import letters_of
    from evalray.text.search import quoted_words, suffix_array

    common = run_lengths(_code_points(fold(output)), _code_points(fold(truth)))
    index = suffix_array(letters_of([truth]))
    return common.max(initial=0), *quoted_words(letters_of([output]), index, _SHORTEST_WORD_RUN)


def _scanned_runs(output: str, truth: str) -> tuple[int, int, int]:
    """The same three, as CoTaEval's code finds them."""
    from evalray.metrics.common_runs import scanned_runs

    own, other = words(output), words(truth)
    lcs_char, _ = scanned_runs(_code_points("".join(own)), _code_points("".join(other)), 1)
    return lcs_char, *scanned_runs(*numbered(own, other), _SHORTEST_WORD_RUN)


def _texts(texts: Iterable[str], name: str) -> list[str]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise InputError(
            f"{name} must be a list of strings, not {type(texts).__name__}. "
            "To score one pair, pass [output] and [truth]."
        )
    listed = list(texts)
    for position, text in enumerate(listed):
        _check_text(text, f"{name}[{position}]")
    return listed


def _check_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        raise InputError(
            f"{name} must be a string, not {type(text).__name__}. "
            "Leave out missing texts, and convert other values with str()."
        )


def _code_points(text: str) -> NDArray[np.int32]:
    # Copied because numba would compile every kernel again for a read-only array.
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4").copy()


def _rouge(output: Sequence[Hashable], truth: Sequence[Hashable]) -> tuple[float, float]:
    """ROUGE-1 and ROUGE-L F1 (Lin, 2004) of two lists of tokens."""
    output_ids, truth_ids = numbered(output, truth)
    if not len(output_ids) or not len(truth_ids):
        return 0.0, 0.0
    counts = [np.bincount(ids, minlength=len(truth_ids) + 1) for ids in (output_ids, truth_ids)]
    shared = int(np.minimum(*counts).sum())
    in_order = LCSseq.similarity(output_ids.tolist(), truth_ids.tolist())
    total = len(output_ids) + len(truth_ids)
    return 2 * shared / total, 2 * in_order / total


def joined_spans(spans: Iterable[Sequence[int]]) -> list[Span]:
    """In order, with those that overlap or touch made one."""
    joined: list[Span] = []
    for start, end in sorted(map(tuple, spans)):
        if joined and start <= joined[-1][1]:
            start, earlier_end = joined.pop()
            end = max(end, earlier_end)
        joined.append((start, end))
    return joined
