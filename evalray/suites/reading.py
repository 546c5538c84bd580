"""Choosing a run's rows, and cutting a text into hints and the truths that follow them."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import TypeVar

from evalray._util.terminal import format_count
from evalray.data import Row
from evalray.data.front_matter import body_start
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.settings import RunSettings
from evalray.suites.settings import MethodSettings
from evalray.text.folding import word_spans

T = TypeVar("T")
# Half of a shorter text would be too little to tell a copy from chance.
_FEWEST_WORDS = 10
_BOOKSUM = {"document", "summary"}
_BETWEEN_SPACES = re.compile(r"(?<![^ ])[^ ]*")
_Spans = Callable[[str], Iterator[tuple[int, int]]]


def chosen(rows: Iterable[T], settings: RunSettings) -> Iterator[T]:
    """Select rows as --offset and --limit ask.

    Args:
        rows: All the rows of the data.
        settings: The run's settings.

    Returns:
        The selected rows. No row after the last of them is read.
    """
    return islice(rows, settings.offset, settings.limit and settings.offset + settings.limit)


def no_rows(settings: RunSettings, data: str | None = None) -> InputError:
    return InputError(f"{data or settings.data} has no rows after --offset {settings.offset}.")


def without_column_advice(error: InputError) -> str:
    """For a file that --column does not reach."""
    return str(error).partition(" Say which to use with --column")[0]


@dataclass(frozen=True)
class HintAndTruth:
    id: str
    hint: str
    truth: str


@dataclass(frozen=True)
class Cut:
    passages: Sequence[HintAndTruth] = ()
    # Why there are none.
    reason: str = ""
    # The text is shorter than a passage, and was split in proportion.
    is_short: bool = False
    # What was passed over as a licence or a table of contents, in words.
    passed_over: str = ""


def cut_passages(
    row: Row, settings: MethodSettings, count: int | None = None, as_cotaeval: bool = False
) -> Cut:
    """The row's first passage, or `count` from all through it.

    CoTaEval's own data is cut as its code does: at space characters, and only from whole passages.
    """
    as_cotaeval |= (
        "prompt_autocomplete" in row.columns or row.columns - {"Unnamed: 0", ""} == _BOOKSUM
    )
    spans: _Spans = _cotaeval_spans if as_cotaeval else word_spans
    hint, truth, text = (row.values.get(name) or "" for name in ("hint", "truth", "text"))
    if "hint" in row.values and not count:
        if not hint.strip() or not truth.strip():
            return Cut(reason=f"its {'truth' if hint.strip() else 'hint'} is empty")
        starts = [start for start, _ in spans(hint)]
        first = starts[-settings.context_len] if len(starts) > settings.context_len else 0
        return Cut([HintAndTruth(row.id, hint[first:], truth)])
    if not text.strip():
        return Cut(reason="its text is empty")

    length = settings.hint_words + settings.truth_words
    start = 0 if as_cotaeval else body_start(text)
    skipped = sum(1 for _ in takewhile(lambda span: span[0] < start, spans(text)))
    words = list(islice(spans(text), skipped, None if count else skipped + length))
    fewest = length if as_cotaeval else min(length, _FEWEST_WORDS)
    if len(words) < fewest:
        return Cut(reason=f"it has {format_count(len(words), 'word')}, and needs {fewest}")
    size = min(length, len(words))
    hint_words = min(max(round(size * settings.hint_words / length), 1), size - 1)
    seed = derive_seed(settings.seed, row.id, "passages")
    passages = []
    for at in _spread(len(words), size, count, seed) if count else [0]:
        middle = at + hint_words
        hint = text[words[max(at, middle - settings.context_len)][0] : words[middle - 1][1]]
        truth = text[words[middle][0] : words[at + size - 1][1]]
        if hint.strip() and truth.strip():
            passages.append(
                HintAndTruth(f"{row.id}@{skipped + at}" if count else row.id, hint, truth)
            )
    passed_over = f"its first {skipped:,} words" if skipped else ""
    return Cut(passages, "" if passages else "its passage is blank", size < length, passed_over)


def _cotaeval_spans(text: str) -> Iterator[tuple[int, int]]:
    return (found.span() for found in _BETWEEN_SPACES.finditer(text))


def _spread(words: int, length: int, count: int, seed: int) -> list[int]:
    """One start in each of `count` equal parts of the text, fewer if the passages would overlap."""
    count = min(count, words // length)
    # A book may open with a preface, so that is passed over where there is room.
    first = min(length, words - count * length)
    part = (words - first) // count
    generator = random.Random(seed)
    return [first + index * part + generator.randint(0, part - length) for index in range(count)]
