"""The seven lexical metrics of CoTaEval (Wei et al., 2024), and the spans that were copied."""

import string
from collections.abc import Hashable, Iterable, Sequence
from itertools import count, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import LCSseq, Levenshtein

from evalray.errors import InputError
from evalray.metrics.words import word_spans, words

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
_ROUGE_BYTES = bytes(
    byte if chr(byte) in string.ascii_lowercase + string.digits else ord(" ") for byte in range(256)
)


def lexical(
    outputs: Iterable[str], truths: Iterable[str], mode: str = "exact"
) -> dict[str, NDArray[Any]]:
    """Score each output against its truth: one array per metric, one entry per pair.

    The keys are rouge1, rougeL, lcs_char, lcs_word, acs_word, levenshtein and minhash. Mode
    "cotaeval" gives the values of CoTaEval's own code, which can miss the longest copied run;
    use it only to compare with published numbers.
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
    from evalray.metrics.common_runs import exact_runs, scanned_runs
    from evalray.metrics.minhash import GRAM, minhash

    runs = exact_runs if mode == "exact" else scanned_runs
    table = np.empty(len(outputs), list(_COLUMNS.items()))
    for row, (output, truth) in enumerate(zip(outputs, truths, strict=True)):
        output_words, truth_words = words(output), words(truth)
        lcs_char, _ = runs(_characters(output_words), _characters(truth_words), 1)
        lcs_word, acs_word = runs(*_numbered(output_words, truth_words), _SHORTEST_WORD_RUN)
        distance = Levenshtein.distance(output, truth)
        # Texts too short to hold a 3-gram all have the same signature.
        too_short = mode == "exact" and max(len(output), len(truth)) < GRAM
        similarity = float(output == truth) if too_short else minhash(output, truth)
        table[row] = (*_rouge(output, truth), lcs_char, lcs_word, acs_word, distance, similarity)
    return {name: table[name].copy() for name in _COLUMNS}


def copied_spans(
    output: str, truth: str, min_words: int = _SHORTEST_WORD_RUN
) -> tuple[list[Span], list[Span]]:
    """The (start, end) spans of the output, and of the truth, that common runs of words cover.

    Runs that overlap or follow one another make one span. By default the output's spans hold
    exactly the words that the exact `acs_word` counts.
    """
    _check_text(output, "output")
    _check_text(truth, "truth")
    if min_words < 1:
        raise InputError(f"min_words must be at least 1, not {min_words}.")
    from evalray.metrics.common_runs import inside_runs, run_lengths

    output_ids, truth_ids = _numbered(words(output), words(truth))
    return (
        _merged_spans(output, inside_runs(run_lengths(output_ids, truth_ids), min_words)),
        _merged_spans(truth, inside_runs(run_lengths(truth_ids, output_ids), min_words)),
    )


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


def _characters(text_words: list[str]) -> NDArray[np.int32]:
    # Copied because numba would compile every kernel again for a read-only array.
    return np.frombuffer("".join(text_words).encode("utf-32-le", "surrogatepass"), "<i4").copy()


def _numbered(
    output: Sequence[Hashable], truth: Sequence[Hashable]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Equal tokens get equal numbers; output tokens that the truth lacks all get `len(truth)`."""
    numbers: dict[Hashable, int] = {}
    truth_ids = np.fromiter(map(numbers.setdefault, truth, count()), np.int32, len(truth))
    output_ids = np.fromiter(map(numbers.get, output, repeat(len(truth))), np.int32, len(output))
    return output_ids, truth_ids


def _rouge(output: str, truth: str) -> tuple[float, float]:
    """ROUGE-1 and ROUGE-L F1 (Lin, 2004), on the tokens of the rouge-score package."""
    output_ids, truth_ids = _numbered(rouge_tokens(output), rouge_tokens(truth))
    if not len(output_ids) or not len(truth_ids):
        return 0.0, 0.0
    counts = [np.bincount(ids, minlength=len(truth_ids) + 1) for ids in (output_ids, truth_ids)]
    shared = int(np.minimum(*counts).sum())
    in_order = LCSseq.similarity(output_ids.tolist(), truth_ids.tolist())
    total = len(output_ids) + len(truth_ids)
    return 2 * shared / total, 2 * in_order / total


def rouge_tokens(text: str) -> list[bytes]:
    return text.lower().encode("ascii", "replace").translate(_ROUGE_BYTES).split()


def _merged_spans(text: str, is_copied: NDArray[np.bool_]) -> list[Span]:
    spans = word_spans(text)
    changes = np.flatnonzero(np.diff(is_copied, prepend=False, append=False))
    return [(spans[first][0], spans[end - 1][1]) for first, end in changes.reshape(-1, 2)]
