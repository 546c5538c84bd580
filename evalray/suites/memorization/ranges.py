"""An input row is a range of one document's windows, so that a single book fills every worker."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from evalray.data import Row
from evalray.hashing import derive_seed
from evalray.suites.base import InputRow
from evalray.suites.memorization.schema import CARRIED, DOCUMENT, GROUP
from evalray.suites.memorization.settings import MemorizationSettings
from evalray.suites.memorization.windows import Windows

PROBES_PER_RANGE = 32
_NOT_ONE_SPACE = re.compile(r"\s{2,}|[^\S ]")
_SHORTENED = re.compile(r"\A\s+|\s{2,}")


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
