"""The n-gram filters that MemFree decoding asks at every step (Ippolito et al., 2023)."""

import hashlib
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from evalray._util.files import WorkerFile, cached
from evalray.blocklist import bloom
from evalray.blocklist.allowed import AllowedText
from evalray.blocklist.bloom import BloomTables
from evalray.blocklist.manifest import LIST_FILE, BlocklistManifest
from evalray.blocklist.segment import Segment
from evalray.blocklist.storage import Arrays, FileKind
from evalray.errors import InputError
from evalray.text.letters import Letters, code_points

_SUMMED = ("count", "capacity", "current_error_rate")
_PROBES = ("probes", "prefix_probes")
_MOST_PROBES = 1 << 10
_CHARACTER_ERROR_RATE = 1e-6


def _is_sound(header: dict[str, Any], tables: Arrays) -> bool:
    return (
        all(tables[key].dtype == np.uint64 and len(tables[key]) for key in ("ngrams", "prefixes"))
        and all(type(header[key]) is int and 0 < header[key] <= _MOST_PROBES for key in _PROBES)
        and all(0 <= header[key] < 1 << 63 for key in _SUMMED)
        and isinstance(header["digest"], str)
    )


FILTER_FILE = FileKind(LIST_FILE.magic, "blocklist", is_sound=_is_sound)


class Tokenizing(Protocol):
    """What a blocklist needs of a tokenizer. A loaded model's `prompter.tokenizer` is one."""

    @property
    def name(self) -> str:
        """The name that messages show."""

    @property
    def fingerprint(self) -> str:
        """A string that is equal for two tokenizers that give the same ids."""

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text, without start or end tokens."""


@dataclass(frozen=True)
class FilterHeader:
    n: int
    error_rate: float
    tokenizer: str
    tokenizer_fingerprint: str
    segments: int
    digest: str
    # The sums over the segments' own filters.
    capacity: int = 0
    count: int = 0
    current_error_rate: float = 0.0


class NgramFilter:
    """The token n-grams of a blocklist, in read-only Bloom filters. Get one as `Blocklist.filter`.

    It never misses a protected n-gram, and reports another at the blocklist's error rate at most.
    """

    def __init__(self, path: Path | str, header: FilterHeader, files: Sequence[Path]) -> None:
        read = [FILTER_FILE.read(file, verify=False) for file in files]
        self._files, self._headers = files, [stored for stored, _ in read]
        self._segments = BloomTables(read)
        totals: dict[str, Any] = {key: sum(own[key] for own in self._headers) for key in _SUMMED}
        self.path = path
        self.header = replace(header, **totals)
        self.n = header.n
        self.digest = header.digest

    def __reduce__(self) -> tuple[Callable[..., "NgramFilter"], tuple[Any, ...]]:
        files = [WorkerFile(file) for file in self._files]
        return _reopen, (self.path, self.header, files, self.digests)

    @property
    def digests(self) -> list[str]:
        """The digest of each segment's filter."""
        return [own["digest"] for own in self._headers]

    def require(self, tokenizer: Tokenizing, n: int) -> None:
        """Raise `InputError` unless the filter was built with this tokenizer and this n."""
        if tokenizer.fingerprint != self.header.tokenizer_fingerprint:
            raise InputError(
                f"The blocklist {self.path} was made for the tokenizer of "
                f"{self.header.tokenizer}, and {tokenizer.name} now tokenises differently. "
                "Build one for this model with `evalray blocklist build`."
            )
        if n != self.n:
            raise InputError(
                f"The blocklist {self.path} was made for n={self.n}, not n={n}. Use n={self.n}, "
                f"or build one with `evalray blocklist build --n {n}`."
            )

    @property
    def warning(self) -> str | None:
        header = self.header
        if not header.segments:
            return f"The blocklist {self.path} blocks nothing: every document has been removed."
        if header.count == 0 and header.tokenizer_fingerprint:
            return (
                f"The token filter of {self.path} blocks nothing: every document is shorter than "
                f"n={self.n} tokens. Build it with a smaller --n."
            )
        # Only a shared filter, which was sized beforehand, can be too full.
        if full := [own["capacity"] for own in self._headers if own["count"] > own["capacity"]]:
            return (
                f"The blocklist {self.path} is filled past its capacity of {full[0]:,} "
                f"n-grams, so its error rate is {header.current_error_rate:.2g} instead of "
                f"{header.error_rate:.2g} and it blocks more unprotected text. Build it again "
                "from all its documents."
            )
        return None

    def may_continue(self, prefix: Sequence[int]) -> bool:
        """Whether the last n-1 ids start some stored n-gram."""
        ids = _last(prefix, self.n - 1)
        return ids is not None and self._tables.has_prefix(ids)

    def contains(self, ngram: Sequence[int]) -> bool:
        """Whether the last n ids are a stored n-gram."""
        ids = _last(ngram, self.n)
        return ids is not None and self._tables.count_windows(ids, self.n) > 0

    def blocked_after(self, prefix: Sequence[int], vocabulary_size: int) -> bloom.Ids:
        """List the tokens that would complete a protected n-gram.

        Args:
            prefix: The token ids so far. Only the last n-1 count.
            vocabulary_size: Only ids below this are considered.

        Returns:
            An array of ids in ascending order, which is empty if nothing is blocked.
        """
        ids = prefix[-self.n :]
        return self.blocked_after_each(ids, [len(ids)], vocabulary_size)[:, 1]

    def blocked_after_each(
        self, ids: Sequence[int], ends: Sequence[int], vocabulary_size: int
    ) -> bloom.Ids:
        """Do what `blocked_after` does for many prefixes in one call.

        Args:
            ids: The token ids of all prefixes. No n-gram runs across a negative one.
            ends: The offset in `ids` at which each prefix ends.
            vocabulary_size: Only ids below this are considered.

        Returns:
            An array with a row for each blocked token: its prefix's index, and its id.
        """
        arrays = np.array(ids, np.int64), np.array(ends, np.int64)
        return self._tables.completions(*arrays, self.n, vocabulary_size)

    def count_blocked(self, ids: Sequence[int]) -> int:
        """How many windows of n ids are stored n-grams."""
        return self._tables.count_windows(np.array(ids, np.int64), self.n)

    @cached_property
    def _tables(self) -> BloomTables:
        if not self.header.tokenizer_fingerprint:
            raise InputError(
                f"The blocklist {self.path} was built without a tokenizer, so it holds no token "
                "n-grams. Build it with one, or ask ProtectedText.ngram_filter(n)."
            )
        return self._segments


class AllowingFilter(NgramFilter):
    """A filter as a method sees it under `--allow`.

    An n-gram is let through if one allowed document holds the whole streak of protected n-grams
    that ends with it. So it reads all the ids that it is given, and not just the last n.
    """

    def __init__(
        self, plain: NgramFilter, allowed: AllowedText, decode: Callable[[Sequence[int]], str]
    ) -> None:
        vars(self).update(vars(plain))
        self._plain, self._allowed, self._decode = plain, allowed, decode

    def __reduce__(self) -> tuple[Callable[..., NgramFilter], tuple[Any, ...]]:
        return AllowingFilter, (self._plain, self._allowed, self._decode)

    def contains(self, ngram: Sequence[int]) -> bool:
        return super().contains(ngram) and not self._is_allowed(
            [*self._open_streak(ngram[:-1]), ngram[-1]]
        )

    def blocked_after(self, prefix: Sequence[int], vocabulary_size: int) -> bloom.Ids:
        return self.blocked_after_each(prefix, [len(prefix)], vocabulary_size)[:, 1]

    def blocked_after_each(
        self, ids: Sequence[int], ends: Sequence[int], vocabulary_size: int
    ) -> bloom.Ids:
        bans = super().blocked_after_each(ids, ends, vocabulary_size)
        streaks = {at: self._open_streak(ids[: ends[at]]) for at in set(bans[:, 0].tolist())}
        excused = [self._is_allowed([*streaks[at], token]) for at, token in bans.tolist()]
        return bans[~np.array(excused, np.bool_)]

    def count_blocked(self, ids: Sequence[int]) -> int:
        streaks = _streaks(self._tables, np.array(ids, np.int64), self.n).tolist()
        return sum(self._count_in(ids[start:end]) for start, end in streaks)

    def _count_in(self, streak: Sequence[int]) -> int:
        if self._is_allowed(streak):
            return 0
        # Once a streak has left the allowed text, it does not come back.
        ends = range(self.n, len(streak))
        return (
            len(ends)
            + 1
            - bisect_left(ends, True, key=lambda end: not self._is_allowed(streak[:end]))
        )

    def _open_streak(self, prefix: Sequence[int]) -> Sequence[int]:
        """The part of a prefix that is in the streak, if the next id completes an n-gram."""
        ids = np.array(prefix, np.int64)
        ids = ids[np.flatnonzero(ids < 0).max(initial=-1) + 1 :]
        streaks = _streaks(self._tables, ids, self.n)
        is_open = len(streaks) and streaks[-1, 1] == len(ids)
        return list(ids[streaks[-1, 0] if is_open else len(ids) - self.n + 1 :].tolist())

    def _is_allowed(self, streak: Sequence[int]) -> bool:
        # Any document holds the letters of a streak that is nearly all punctuation.
        return self._allowed.holds(self._decode(streak), max(len(streak) // 2, 1))


def _streaks(tables: BloomTables, ids: bloom.Ids, n: int) -> bloom.Ids:
    """The start and end of each stretch of the ids in which every window is stored."""
    starts = np.arange(max(len(ids) - n + 1, 0))
    hits = tables.count_in_spans(ids, starts, starts + n, n)
    spans = np.flatnonzero(np.diff(hits, prepend=0, append=0)).reshape(-1, 2)
    spans[:, 1] += n - 1
    return spans


def header_of(manifest: BlocklistManifest) -> FilterHeader:
    """All but the numbers that the segments' own filters supply."""
    return FilterHeader(
        n=manifest.n,
        error_rate=manifest.error_rate,
        tokenizer=manifest.tokenizer,
        tokenizer_fingerprint=manifest.tokenizer_fingerprint,
        segments=len(manifest.segments),
        digest=manifest.digest,
    )


def write_filter(
    path: Path,
    documents: Callable[[], Iterable[NDArray[np.integer]]],
    n: int,
    windows: int,
    error_rate: float,
) -> None:
    """Store the documents' `windows` runs of n ids, with at most this error rate."""
    capacity = int(1.01 * windows) + 64
    while True:
        words, probes = bloom.dimensions(capacity, error_rate)
        # A wrong answer about a prefix only costs a second look, so half the bits will do.
        prefix_words, fewer = bloom.dimensions(capacity, math.sqrt(error_rate))
        ngrams, prefixes = np.zeros(words, np.uint64), np.zeros(prefix_words, np.uint64)
        count = sum(
            bloom.insert_windows(ngrams, probes, prefixes, fewer, ids.astype(np.int64), n)
            for ids in documents()
        )
        # How many bits end up set is partly chance, and more so in a small table.
        rate = (int(np.bitwise_count(ngrams).sum()) / (64 * words)) ** probes
        if rate <= error_rate:
            break
        capacity = int(1.05 * capacity)
    header = {
        **dict(zip(_SUMMED + _PROBES, (count, capacity, rate, probes, fewer), strict=True)),
        "digest": hashlib.sha256(ngrams.data).hexdigest(),
    }
    FILTER_FILE.write(path, header, {"ngrams": ngrams, "prefixes": prefixes})


def _last(ids: Sequence[int], count: int) -> bloom.Ids | None:
    start = len(ids) - count
    return np.array(ids[start:], np.int64) if start >= 0 else None


def _reopen(
    path: Path | str, header: FilterHeader, files: Sequence[Path], digests: list[str]
) -> NgramFilter:
    # Whoever opened it first has read it through; each worker need not do so again.
    with suppress(InputError):
        reopened = NgramFilter(path, header, files)
        if reopened.digests == digests:
            return reopened
    raise InputError(
        f"The blocklist {path} is missing or has changed since it was opened. Start again."
    )


class CharacterFilter:
    """N-grams of folded letters, derived from a quote index's segments and kept in the cache."""

    def __init__(self, paths: Sequence[Path], n: int) -> None:
        self._paths, self._n = paths, n
        self._tables = BloomTables([FILTER_FILE.read(path, verify=False) for path in paths])

    @classmethod
    def of(cls, segments: Sequence[Segment], n: int) -> "CharacterFilter":
        return cls([_derived(segment, n) for segment in segments], n)

    def __reduce__(self) -> tuple[Callable[..., "CharacterFilter"], tuple[list[WorkerFile], int]]:
        return CharacterFilter, ([*map(WorkerFile, self._paths)], self._n)

    def check_ends(
        self, texts: Letters, fresh: bloom.Ids, allowed: AllowedText | None = None
    ) -> tuple[bloom.Ids, bloom.Ids]:
        """For growing texts, of which the last `fresh` bytes are new.

        Returns whether a protected n-gram ends in those, and how many last bytes the next call
        needs: those of n letters, or of a streak of n-grams that is allowed so far.
        """
        letters = code_points(texts.codes.tobytes().decode())
        # The byte at which each letter begins.
        places = np.flatnonzero(texts.codes & 0xC0 != 0x80)
        zeros = np.flatnonzero(letters == 0)
        starts, ends = zeros[: len(fresh)] + 1, zeros[1 : len(fresh) + 1]
        firsts = np.maximum(places.searchsorted(places[ends] - fresh) + 1 - self._n, starts)
        counts = self._tables.count_in_spans(letters, firsts, ends, self._n)
        kept = np.maximum(ends - self._n, starts)
        if allowed:
            in_streak = self._tables.count_in_spans(letters, kept, ends, self._n)
            for at in np.flatnonzero(counts + in_streak):
                spans = starts[at] + _streaks(self._tables, letters[starts[at] : ends[at]], self._n)
                new = spans[spans[:, 1] - self._n >= firsts[at]]
                # The word before allowed text often ends as the protected one does, by chance.
                new[:, 0] += self._n // 10
                counts[at] = not allowed.holds_each(texts, places[new]).all()
                kept[at] = spans[-1, 0] if in_streak[at] else kept[at]
        return counts, places[ends] - places[kept]


def _derived(segment: Segment, n: int) -> Path:
    with cached("characters", f"{segment.path.stem}-{n}") as path:
        if not FILTER_FILE.is_whole(path):
            windows = sum(map(len, segment.folded()))
            rate = _CHARACTER_ERROR_RATE
            write_filter(path, lambda: map(code_points, segment.folded()), n, windows, rate)
        return path
