"""The token n-gram filter that MemFree decoding asks at every step (Ippolito et al., 2023)."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from evalray.blocklist import bloom
from evalray.blocklist.file_store import FileStore
from evalray.blocklist.manifest import LIST_FILE, Manifest
from evalray.blocklist.storage import Arrays, FileKind, resolve
from evalray.blocklist.tables import Tables
from evalray.errors import InputError
from evalray.files import Carried

_SUMMED = ("count", "capacity", "current_error_rate")
_PROBES = ("probes", "prefix_probes")
_MOST_PROBES = 1 << 10


def _is_sound(header: dict[str, Any], tables: Arrays) -> bool:
    return (
        all(tables[key].dtype == np.uint64 and len(tables[key]) for key in ("ngrams", "prefixes"))
        and all(type(header[key]) is int and 0 < header[key] <= _MOST_PROBES for key in _PROBES)
        and all(0 <= header[key] < 1 << 63 for key in _SUMMED)
        and isinstance(header["digest"], str)
    )


FILTER_FILE = FileKind(LIST_FILE.magic, "blocklist", is_sound=_is_sound)


class Tokenizing(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def fingerprint(self) -> str: ...

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]: ...


@dataclass(frozen=True)
class FilterHeader:
    n: int
    error_rate: float
    capacity: int
    tokenizer: str
    tokenizer_fingerprint: str
    probes: int
    prefix_probes: int
    index: dict[str, Any]  # The manifest of the quote index that holds the same documents.
    unit: str = "token"
    count: int = 0
    current_error_rate: float = 0.0
    digest: str = ""


class NgramFilter:
    """Read-only Bloom filters of token n-grams, asked as one. It never misses one it was given."""

    def __init__(
        self,
        path: Path | str,
        verify: bool,
        header: FilterHeader | None = None,
        files: Sequence[Path] = (),
    ) -> None:
        """Opens the blocklist file at `path`, unless given the header and files of a version."""
        if header is None:
            store = FileStore(resolve(path))
            manifest = store.read()
            header, files = header_of(manifest), [*map(store.path_of, manifest.filters)]
        read = [FILTER_FILE.read(file, verify) for file in files]
        self._files, self._headers = files, [stored for stored, _ in read]
        self._segments = Tables(read)
        self.tables = read[0][1] if read else {}  # Whole only where there is one filter.
        totals: dict[str, Any] = {key: sum(own[key] for own in self._headers) for key in _SUMMED}
        totals |= {key: max((own[key] for own in self._headers), default=0) for key in _PROBES}
        self.path = path
        self.header = replace(header, **totals)
        self.n = header.n
        self.digest = header.digest

    @classmethod
    def open(cls, path: str | Path) -> "NgramFilter":
        from evalray.blocklist.mirror import open_store, open_version

        return open_version(open_store(path)).filter

    def __reduce__(self) -> tuple[Callable[..., "NgramFilter"], tuple[Any, ...]]:
        files = [Carried(file) for file in self._files]
        return _reopen, (self.path, self.header, files, self.digests)

    @property
    def digests(self) -> list[str]:
        """Of each file."""
        return [own["digest"] for own in self._headers]

    def require(self, tokenizer: Tokenizing, n: int) -> None:
        """Refuse a tokenizer or an n that the stored n-grams would mean nothing to."""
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
        if not header.index["segments"]:
            return f"The blocklist {self.path} blocks nothing: every document has been removed."
        if header.count == 0 and header.tokenizer_fingerprint:
            return (
                f"The blocklist {self.path} blocks nothing: every document is shorter than "
                f"n={self.n} tokens. Build it with a smaller --n."
            )
        # Only a filter of format 1, which did not grow, can be too full.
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
        """The ids, in ascending order, that would complete a stored n-gram."""
        ids = _last(prefix, self.n - 1)
        if ids is None:
            return np.empty(0, np.int64)
        return self._tables.completions(ids, vocabulary_size)

    def count_blocked(self, ids: Sequence[int]) -> int:
        """How many windows of n ids are stored n-grams."""
        return self._tables.count_windows(np.array(ids, np.int64), self.n)

    @cached_property
    def _tables(self) -> Tables:
        if not self.header.tokenizer_fingerprint:
            raise InputError(
                f"The blocklist {self.path} was built without a tokenizer, so it holds no token "
                "n-grams. Build it with one, or ask ProtectedText.ngram_filter(n)."
            )
        return self._segments


def header_of(manifest: Manifest) -> FilterHeader:
    """All but the numbers that the segments' own filters supply."""
    return FilterHeader(
        n=manifest.n,
        error_rate=manifest.error_rate,
        capacity=0,
        tokenizer=manifest.tokenizer,
        tokenizer_fingerprint=manifest.tokenizer_fingerprint,
        probes=0,
        prefix_probes=0,
        index=manifest.index,
        digest=manifest.digest,
    )


def _last(ids: Sequence[int], count: int) -> bloom.Ids | None:
    start = len(ids) - count
    return np.array(ids[start:], np.int64) if start >= 0 else None


def _reopen(
    path: Path | str, header: FilterHeader, files: Sequence[Path], digests: list[str]
) -> NgramFilter:
    # Whoever opened it first has read it through; each worker need not do so again.
    with suppress(InputError):
        reopened = NgramFilter(path, False, header, files)
        if reopened.digests == digests:
            return reopened
    raise InputError(
        f"The blocklist {path} is missing or has changed since it was opened. Start again."
    )
