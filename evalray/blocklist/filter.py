"""The token n-gram filter that MemFree decoding asks at every step (Ippolito et al., 2023)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from evalray.blocklist import bloom
from evalray.blocklist.storage import FileKind, resolve
from evalray.errors import InputError

FILTER_FILE = FileKind(b"evalray.filter\r\n", "blocklist")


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
    """A read-only Bloom filter of token n-grams. It never misses one that it was given."""

    def __init__(self, path: Path, verify: bool) -> None:
        stored, self.tables = FILTER_FILE.read(path, verify)
        if stored["unit"] != "token":
            raise InputError(
                f"The blocklist {path} holds n-grams of unit {stored['unit']!r}, which this "
                "evalray cannot use. Upgrade evalray, or build it again with this version."
            )
        header = FilterHeader(**{field.name: stored[field.name] for field in fields(FilterHeader)})
        self.path = path
        self.header = header
        self.n = header.n
        self.digest = header.digest
        self._ngrams = (self.tables["ngrams"], header.probes)
        self._prefixes = (self.tables["prefixes"], header.prefix_probes)

    @classmethod
    def open(cls, path: str | Path) -> "NgramFilter":
        return cls(resolve(path), verify=True)

    def __reduce__(self) -> tuple[Callable[..., "NgramFilter"], tuple[str, str]]:
        return _reopen, (str(self.path), self.digest)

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
        if header.count == 0:
            return (
                f"The blocklist {self.path} blocks nothing: every document is shorter than "
                f"n={self.n} tokens. Build it with a smaller --n."
            )
        if header.count > header.capacity:
            return (
                f"The blocklist {self.path} is filled past its capacity of {header.capacity:,} "
                f"n-grams, so its error rate is {header.current_error_rate:.2g} instead of "
                f"{header.error_rate:.2g} and it blocks more unprotected text. Build it again "
                "from all its documents, with a larger --capacity or none."
            )
        return None

    def may_continue(self, prefix: Sequence[int]) -> bool:
        """Whether the last n-1 ids start some stored n-gram."""
        ids = _last(prefix, self.n - 1)
        return ids is not None and bloom.has_prefix(*self._prefixes, ids)

    def contains(self, ngram: Sequence[int]) -> bool:
        """Whether the last n ids are a stored n-gram."""
        ids = _last(ngram, self.n)
        return ids is not None and self._count(ids) > 0

    def blocked_after(self, prefix: Sequence[int], vocabulary_size: int) -> bloom.Ids:
        """The ids, in ascending order, that would complete a stored n-gram."""
        ids = _last(prefix, self.n - 1)
        if ids is None:
            return np.empty(0, np.int64)
        return bloom.completions(*self._ngrams, *self._prefixes, ids, vocabulary_size)

    def count_blocked(self, ids: Sequence[int]) -> int:
        """How many windows of n ids are stored n-grams."""
        return self._count(np.array(ids, np.int64))

    def _count(self, ids: bloom.Ids) -> int:
        return bloom.count_windows(*self._ngrams, *self._prefixes, ids, self.n)


def _last(ids: Sequence[int], count: int) -> bloom.Ids | None:
    start = len(ids) - count
    return np.array(ids[start:], np.int64) if start >= 0 else None


def _reopen(path: str, digest: str) -> NgramFilter:
    if not Path(path).exists():
        raise InputError(
            f"The blocklist {path} is missing. Keep it in place during a run, and on a cluster "
            "put it where every node sees it under that path."
        )
    # Whoever opened it first has read it through; each worker need not do so again.
    reopened = NgramFilter(Path(path), verify=False)
    if reopened.digest != digest:
        raise InputError(
            f"The blocklist {path} has changed since it was opened. Start again, on a copy if "
            "documents are added while you work."
        )
    return reopened
