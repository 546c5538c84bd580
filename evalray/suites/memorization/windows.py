"""Where a text's windows lie, and which of their tokens are scored.

An input row is a range of one document's windows, so that a single book fills every worker.
"""

import re
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from evalray.data import Row
from evalray.hashing import derive_seed
from evalray.models.tokenizer import Tokenizer
from evalray.suites.base import InputRow
from evalray.suites.memorization.schema import CARRIED, DOCUMENT, GROUP
from evalray.suites.memorization.settings import MemorizationSettings

# Cutting a text changes only its last few tokens, so this many more are read than are kept.
_SPARE_TOKENS = 16
_USUAL_TOKEN_CHARS = 5
# A longer share of the suffix without a space is no word: a link, or a script that has no spaces.
_LONGEST_WORD_SHARE = 0.25

PROBES_PER_RANGE = 32
_NOT_ONE_SPACE = re.compile(r"\s{2,}|[^\S ]")
_SHORTENED = re.compile(r"\A\s+|\s{2,}")


@dataclass(frozen=True)
class Window:
    """Offsets are from the window's start. `ids[first_scored:]` are scored."""

    ids: tuple[int, ...]
    first_scored: int
    # How many of the scored tokens come before a cut-off last word.
    whole_word_tokens: int
    suffix_char: int
    end_char: int

    @property
    def targets(self) -> int:
        return max(0, len(self.ids) - self.first_scored) if self.first_scored else 0


class Windows(ABC):
    def __init__(self, settings: MemorizationSettings, tokenizer: Tokenizer) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        self.start_ids = tokenizer.start_ids(settings.start_token)
        self._length = settings.prefix_len + settings.suffix_len

    @abstractmethod
    def count(self, text: str) -> int: ...

    @abstractmethod
    def reach(self, text: str, start: int) -> int:
        """How far `encode` reads for the windows that begin no later than `start`."""

    @abstractmethod
    def encode(self, text: str, starts: Sequence[int]) -> list[Window]: ...

    def of_range(self, row: InputRow, numbers: Sequence[int]) -> list[Window]:
        first, stride = row["first_window"], self._settings.stride
        return self.encode(row["slice"], [(number - first) * stride for number in numbers])


class CharWindows(Windows):
    """CleanSlate's windows. Prefix and suffix are encoded as one text, never the suffix alone."""

    def count(self, text: str) -> int:
        return max(0, (len(text) - self._length) // self._settings.stride + 1)

    def reach(self, text: str, start: int) -> int:
        # The next character tells whether the last word is cut.
        return start + self._length + 1

    def encode(self, text: str, starts: Sequence[int]) -> list[Window]:
        prefix, lead = self._settings.prefix_len, self.start_ids
        whole = self._tokenizer.encode_with_ends([text[at : at + self._length] for at in starts])
        if self._settings.boundary == "cover":
            firsts = [bisect_right(ends, prefix) for _, ends in whole]
        else:
            alone = self._tokenizer.encode_texts([text[at : at + prefix] for at in starts])
            firsts = list(map(len, alone))
        windows = []
        for at, (ids, ends), first in zip(starts, whole, firsts, strict=True):
            kept = self._whole_word_tokens(text[at : self.reach(text, at)], ends) - first
            kept = kept if kept > 0 else len(ids) - first
            windows.append(Window((*lead, *ids), len(lead) + first, kept, prefix, self._length))
        return windows

    def _whole_word_tokens(self, text: str, ends: Sequence[int]) -> int:
        window, following = text[: self._length], text[self._length :]
        if following.strip() and window[-1].strip():
            window = window.removesuffix(window.rsplit(maxsplit=1)[-1])
        kept = len(window.rstrip())
        if self._length - kept > _LONGEST_WORD_SHARE * self._settings.suffix_len + 1:
            return len(ends) - 1
        return bisect_right(ends, kept)


class TokenWindows(Windows):
    """The papers' windows: the first tokens of the text from each start on."""

    def count(self, text: str) -> int:
        """Up to the first start that has too few tokens left."""
        stride, chars, enough = self._settings.stride, 1, self._length + _SPARE_TOKENS
        while chars < len(text) and self._tokens(text[-chars:]) < enough:
            chars *= 2
        count = max(0, len(text) - chars) // stride
        while self._tokens(text[count * stride :]) >= self._length:
            count += 1
        return count

    def reach(self, text: str, start: int) -> int:
        ((_, ends),) = self._read(text, [start], self._length + 2 * _SPARE_TOKENS)
        return start + ends[-1] if len(ends) == self._length + 2 * _SPARE_TOKENS else len(text)

    def encode(self, text: str, starts: Sequence[int]) -> list[Window]:
        prefix, suffix, lead = self._settings.prefix_len, self._settings.suffix_len, self.start_ids
        return [
            Window((*lead, *ids), len(lead) + prefix, suffix, ends[prefix - 1], ends[-1])
            if len(ids) == self._length
            else Window((), 0, 0, 0, len(text) - start)
            for start, (ids, ends) in zip(
                starts, self._read(text, starts, self._length), strict=True
            )
        ]

    def _read(
        self, text: str, starts: Sequence[int], count: int
    ) -> list[tuple[list[int], list[int]]]:
        """The first `count` ids from each start, and their ends."""
        found: dict[int, tuple[list[int], list[int]]] = {}
        chars = _USUAL_TOKEN_CHARS * (count + _SPARE_TOKENS)
        while pending := [start for start in starts if start not in found]:
            encoded = self._tokenizer.encode_with_ends([text[at : at + chars] for at in pending])
            for start, (ids, ends) in zip(pending, encoded, strict=True):
                if len(ids) >= count + _SPARE_TOKENS or start + chars >= len(text):
                    found[start] = ids[:count], ends[:count]
            chars *= 2
        return [found[start] for start in starts]

    def _tokens(self, text: str) -> int:
        return len(self._tokenizer.encode_texts([text])[0])


def windows_for(settings: MemorizationSettings, tokenizer: Tokenizer) -> Windows:
    return (TokenWindows if settings.unit == "token" else CharWindows)(settings, tokenizer)


@dataclass(frozen=True)
class Shifts:
    """From each of `offsets` in a collapsed text on, the original lies `amounts` further."""

    offsets: Sequence[int] = (0,)
    amounts: Sequence[int] = (0,)

    def source(self, offset: int) -> int:
        return offset + self.amounts[bisect_right(self.offsets, offset) - 1]

    def between(self, start: int, end: int) -> tuple[list[int], list[int]]:
        own = slice(bisect_right(self.offsets, start) - 1, bisect_right(self.offsets, end))
        return list(self.offsets[own]), list(self.amounts[own])


def collapse(text: str) -> tuple[str, Shifts]:
    """One space for each run of whitespace, and none at the ends."""
    offsets, amounts = array("q", [0]), array("q", [0])
    for run in _SHORTENED.finditer(text):
        amounts.append(amounts[-1] + len(run[0]) - bool(run.start()))
        offsets.append(run.end() - amounts[-1])
    return _NOT_ONE_SPACE.sub(" ", text).strip(), Shifts(offsets, amounts)


def cut_ranges(row: Row, settings: MemorizationSettings, windows: Windows) -> Iterator[InputRow]:
    """Nothing, for a text that is shorter than a window."""
    text, shifts = row.values["text"] or "", Shifts()
    if settings.collapse_whitespace:
        text, shifts = collapse(text)
    total, stride = windows.count(text), settings.stride
    document = {
        "document": row.id,
        "document_hash": derive_seed(text),
        "document_chars": len(text),
        "document_windows": total,
        **{name: row.values.get(name) for name in CARRIED},
    }
    size = PROBES_PER_RANGE * settings.probe_step
    for first in range(0, total, size):
        # A range also reads the next one's first window, to know whether to fill the gap before it.
        end = first + size
        reach = windows.reach(text, end * stride) if end < total else len(text)
        offsets, amounts = shifts.between(first * stride, reach)
        yield {
            **document,
            "first_window": first,
            "end_window": min(end, total),
            "slice": text[first * stride : reach],
            "shift_offsets": offsets,
            "shifts": amounts,
        }


def probes(first: int, end: int, total: int, step: int) -> list[int]:
    """The windows from `first` up to `end` that are always scored: each `step`-th, and the last."""
    return [*range(first, end, step), *([end - 1] if end == total and (end - 1) % step else [])]


def probes_of(row: InputRow, step: int) -> list[int]:
    return probes(row["first_window"], row["end_window"], row["document_windows"], step)


def sample_id(row: InputRow, window: int) -> str:
    return f"{row['document']}#{window}"


def blank_samples(row: InputRow, numbers: Sequence[int], stride: int) -> Iterator[dict[str, Any]]:
    """What is known of these windows before any is encoded. They share the range's text out."""
    document = {name: row[name] for name in DOCUMENT.names}
    shifts, origin = Shifts(row["shift_offsets"], row["shifts"]), row["first_window"] * stride
    is_last = row["end_window"] == row["document_windows"]
    ends = [number * stride for number in numbers[1:]]
    ends.append(row["document_chars"] if is_last else row["end_window"] * stride)
    for number, end in zip(numbers, ends, strict=True):
        yield {
            **document,
            "id": sample_id(row, number),
            "group": GROUP,
            "window": number,
            "start_char": number * stride,
            "source_start_char": shifts.source(number * stride),
            "piece": row["slice"][number * stride - origin : end - origin],
            "followed_up": False,
        }
