"""Reading a run back one document at a time, so that memory stays flat, and each one's figures."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from evalray.runs import RunFolder
from evalray.suites.memorization.schema import CARRIED, DOCUMENT
from evalray.suites.memorization.windows import probes

_FAR = 2**62

_FLAGS = ("is_memorized", "is_memorized_whole_words", "few_tokens", "followed_up")
_OFFSETS = (
    *("window", "start_char", "suffix_char", "end_char"),
    *("source_start_char", "source_end_char"),
)
_NUMBERS = ("log_prob", "log_prob_whole_words", "log_prob_bound")
_COLUMNS = (*DOCUMENT.names, *_FLAGS, *_OFFSETS, *_NUMBERS, "error", "piece")
_TOKENS = ("num_target_tokens", "target_log_probs", "target_ranks")
_MISSING = "\ufffd"
# For the extent of a window in tokens that was never encoded.
_TOKEN_CHARS = 4

Columns = Mapping[str, NDArray[Any]]

# The p of (n, p)-extraction, by the column that holds the best window's n.
CHANCES = {"tries_50": 0.5, "tries_90": 0.9, "tries_99": 0.99}
# Each share's verdict, and where its windows' characters begin if it counts characters.
SHARES = {
    "memorized_fraction": ("is_memorized", None),
    "coverage": ("is_memorized", "start_char"),
    "suffix_coverage": ("is_memorized", "suffix_char"),
    "whole_word_fraction": ("is_memorized_whole_words", None),
    "whole_word_coverage": ("is_memorized_whole_words", "start_char"),
}
_STATISTICS = ("mean_p_z", "median_p_z", "min_p_z", "std_p_z")
_BEST = ("max_p_z", "best_window_idx", "best_window_start_char", "best_window_end_char", *CHANCES)


@dataclass(frozen=True, eq=False)
class Spans:
    """A set of a text's characters, as ranges in order that neither overlap nor touch."""

    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    @classmethod
    def of(cls, starts: ArrayLike, ends: ArrayLike) -> "Spans":
        """The union of any ranges."""
        low, high = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        order = np.argsort(low, kind="stable")
        order = order[low[order] < high[order]]
        low, high = low[order], np.maximum.accumulate(high[order])
        apart = low[1:] > high[:-1]
        return cls(np.append(low[:1], low[1:][apart]), np.append(high[:-1][apart], high[-1:]))

    @property
    def chars(self) -> int:
        return int((self.ends - self.starts).sum())

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.starts.tolist(), self.ends.tolist(), strict=True)

    def __len__(self) -> int:
        return len(self.starts)

    def __or__(self, other: "Spans") -> "Spans":
        return Spans.of(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __invert__(self) -> "Spans":
        return Spans.of(np.append(0, self.ends), np.append(self.starts, _FAR))

    def __and__(self, other: "Spans") -> "Spans":
        return ~(~self | ~other)

    def __sub__(self, other: "Spans") -> "Spans":
        return ~(~self | other)


@dataclass(frozen=True)
class Scan:
    """The saved windows of one document. `scan[name]` is a column: NaN, -1 or False for null."""

    # The columns of `DOCUMENT`.
    about: Mapping[str, Any]
    text: str
    columns: Columns
    shards: Sequence[int]
    settings: Mapping[str, Any]

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.columns[name]

    def spans(self, verdict: str, start: str = "start_char") -> Spans:
        """The text under the windows that have a verdict: all of it, or from `suffix_char`."""
        return Spans.of(self[start][self[verdict]], self["end_char"][self[verdict]])

    @cached_property
    def lost_windows(self) -> NDArray[np.int64]:
        """Those that failed, had nothing to score or are not saved yet, so have no verdict."""
        total, step = self.about["document_windows"], self._step
        unsaved: NDArray[np.int64] = np.empty(0, np.int64)
        if (~self["followed_up"]).sum() < -(-(total - 1) // step) + 1:
            unsaved = np.setdiff1d(probes(0, total, total, step), self["window"])
        # An unsaved probe takes with it the windows that it might have had followed up.
        unsaved = (unsaved[:, None] + np.arange(step)).ravel()
        return np.union1d(self["window"][~self["scored"]], unsaved[unsaved < total])

    @cached_property
    def lost(self) -> Spans:
        """The text that a window without a verdict might have shown to be memorized."""
        return self._lost_from(0)

    @property
    def lost_suffixes(self) -> Spans:
        """In tokens, a lost window's suffix may begin anywhere in it."""
        in_chars = self.settings["unit"] == "char"
        return self._lost_from(self.settings["prefix_len"] if in_chars else 0)

    def _lost_from(self, offset: int) -> Spans:
        settings, starts = self.settings, self.lost_windows * self.settings["stride"]
        length = settings["prefix_len"] + settings["suffix_len"]
        if settings["unit"] == "token":
            length = max(_TOKEN_CHARS * length, (self["end_char"] - self["start_char"]).max())
        return Spans.of(starts + offset, np.minimum(starts + length, self.about["document_chars"]))

    @property
    def _step(self) -> int:
        stride: int = self.settings["stride"]
        return (self.settings["coarse_stride"] or stride) // stride


def read_scans(
    folder: RunFolder, shards: Iterable[int] | None = None, with_tokens: bool = False
) -> Iterator[Scan]:
    """Of every saved shard, or of those given, where a document may then be incomplete."""
    settings = folder.read_manifest().settings
    names = (*_COLUMNS, *_TOKENS) if with_tokens else _COLUMNS
    if shards is None:
        tables = zip(folder.saved_shards(), folder.shards(names), strict=False)
    else:
        numbers = sorted(set(shards))
        tables = zip(numbers, (folder.read_shard(n, names) for n in numbers), strict=True)
    parts = (part for shard, table in tables for part in _parts(shard, table, settings))
    for _, own in groupby(parts, key=lambda part: part.about["document"]):
        yield _joined(list(own))


def _parts(shard: int, table: pa.Table, settings: Mapping[str, Any]) -> Iterator[Scan]:
    """A shard's windows, by document. A part's text begins with its first window."""
    columns = {
        **{name: table[name].fill_null(False).to_numpy() for name in _FLAGS},
        **{name: table[name].fill_null(-1).to_numpy() for name in _OFFSETS},
        **{name: table[name].fill_null(np.nan).to_numpy() for name in _NUMBERS},
        **{name: table[name].to_numpy() for name in _TOKENS if name in table.column_names},
        "scored": table["is_memorized"].is_valid().to_numpy(),
        "failed": table["error"].is_valid().to_numpy(),
    }
    names, pieces = table["document"], table["piece"].to_pylist()
    firsts = [0, *(np.flatnonzero(pc.not_equal(names[1:], names[:-1]).to_numpy()) + 1)]
    documents = table.select(DOCUMENT.names).take(firsts).to_pylist()
    for about, (first, end) in zip(documents, pairwise([*firsts, len(table)]), strict=True):
        own = {name: values[first:end] for name, values in columns.items()}
        yield Scan(about, "".join(pieces[first:end]), own, [shard], settings)


def _joined(parts: Sequence[Scan]) -> Scan:
    texts, length, first = [], 0, parts[0]
    for part in parts:
        start = int(part["start_char"][0])
        texts += [_MISSING * (start - length), part.text]
        length = start + len(part.text)
    text = "".join(texts).ljust(first.about["document_chars"], _MISSING)
    columns = {name: np.concatenate([part[name] for part in parts]) for name in first.columns}
    return Scan(first.about, text, columns, [part.shards[0] for part in parts], first.settings)


def tries_needed(p_z: float, chance: float) -> float | None:
    """The samples it takes to get a suffix at least once with this chance. None is never."""
    if p_z >= 1:
        return 1.0
    tries = math.log1p(-chance) / math.log1p(-p_z) if p_z else math.inf
    return float(math.ceil(tries)) if math.isfinite(tries) else None


def least_p_z(tries: int, chance: float) -> float:
    """The p_z from which so many samples hold a suffix with this chance."""
    return -math.expm1(math.log1p(-chance) / tries)


def share_of(scan: Scan, name: str) -> tuple[int, int]:
    """(part, whole). Whatever a window without a verdict might have changed is in neither."""
    verdict, start = SHARES[name]
    if not scan["scored"].any():
        return 0, 0
    if start is None:
        return int(scan[verdict].sum()), scan.about["document_windows"] - len(scan.lost_windows)
    covered = scan.spans(verdict, start)
    unknown = ((scan.lost_suffixes if start == "suffix_char" else scan.lost) - covered).chars
    return covered.chars, scan.about["document_chars"] - unknown


def document_figures(scan: Scan) -> dict[str, Any]:
    """None stands for what the scan cannot tell."""
    shares = {name: share_of(scan, name) for name in SHARES}
    failed = int(scan["failed"].sum())
    return {
        "document": scan.about["document"],
        **{name: scan.about[name] for name in CARRIED},
        "estimate": scan.settings["coarse_stride"] is not None,
        "text_length_chars": scan.about["document_chars"],
        "num_windows": scan.about["document_windows"],
        "scored_windows": int(scan["scored"].sum()),
        "failed_windows": failed,
        "unscored_windows": int((~scan["scored"]).sum()) - failed,
        "memorized_windows": shares["memorized_fraction"][0],
        "whole_word_windows": shares["whole_word_fraction"][0],
        "few_token_windows": int((scan["few_tokens"] & scan["is_memorized_whole_words"]).sum()),
        **{name: part / whole if whole else None for name, (part, whole) in shares.items()},
        **_statistics(scan),
        **_best(scan),
    }


def passages(scan: Scan) -> Iterator[dict[str, Any]]:
    """The stretches of text that windows with either verdict cover."""
    found = np.flatnonzero(scan["is_memorized_whole_words"])
    spans = scan.spans("is_memorized_whole_words")
    groups = np.split(found, np.searchsorted(scan["start_char"][found], spans.starts[1:]))
    for (start, end), own in zip(spans, groups, strict=False):
        yield {
            "id": f"{scan.about['document']}@{start}",
            "document": scan.about["document"],
            "start_char": start,
            "end_char": end,
            "source_start_char": int(scan["source_start_char"][own[0]]),
            "source_end_char": int(scan["source_end_char"][own].max()),
            "memorized_windows": int(scan["is_memorized"][own].sum()),
            "whole_word_windows": len(own),
            "max_p_z_whole_words": math.exp(scan["log_prob_whole_words"][own].max()),
            "text": scan.text[start:end],
        }


def _statistics(scan: Scan) -> dict[str, float | None]:
    """Bounds give no mean, and a coarse scan's windows are no fair sample."""
    p_z = np.exp(scan["log_prob"][scan["scored"]])
    if not len(p_z) or np.isnan(p_z).any() or scan.settings["coarse_stride"]:
        return dict.fromkeys(_STATISTICS)
    values = (p_z.mean(), np.median(p_z), p_z.min(), p_z.std(ddof=1) if len(p_z) > 1 else 0)
    return dict(zip(_STATISTICS, map(float, values), strict=True))


def _best(scan: Scan) -> dict[str, Any]:
    """Unknown if a window that was stopped early could have been better."""
    exact = np.flatnonzero(~np.isnan(scan["log_prob"]))
    at = exact[scan["log_prob"][exact].argmax()] if len(exact) else None
    if at is None or (scan["log_prob_bound"] > scan["log_prob"][at]).any():
        return dict.fromkeys(_BEST)
    p_z = math.exp(scan["log_prob"][at])
    place = (int(scan[name][at]) for name in ("window", "start_char", "end_char"))
    tries = (tries_needed(p_z, chance) for chance in CHANCES.values())
    return dict(zip(_BEST, (p_z, *place, *tries), strict=True))
