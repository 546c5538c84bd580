"""Reading a run back one document at a time, so that memory does not grow with the library."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from evalray.runs import RunFolder
from evalray.suites.memorization.ranges import probes
from evalray.suites.memorization.schema import DOCUMENT
from evalray.suites.memorization.spans import Spans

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
