"""A blocklist is a filter and a quote index over the same documents, changed together.

The filter's header names the segments of the index, so replacing that one file commits both.
"""

import glob
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from evalray.blocklist import index_writer
from evalray.blocklist.filter import FILTER_FILE, NgramFilter, Tokenizing
from evalray.blocklist.filter_writer import FilterWriter
from evalray.blocklist.index import QuoteIndex
from evalray.blocklist.storage import resolve
from evalray.data import Document
from evalray.errors import InputError


@dataclass(frozen=True)
class Intake:
    """What became of the documents of one build or add."""

    added: int
    repeated: int  # Their text was there already.
    too_short: int  # Added, but with fewer than n tokens, so found as quotes and never blocked.


@dataclass(frozen=True)
class Blocklist:
    filter: NgramFilter
    index: QuoteIndex
    intake: Intake | None = None  # Set by the build or add that returned this blocklist.

    @classmethod
    def open(cls, path: str | Path) -> "Blocklist":
        while True:
            ngrams = NgramFilter.open(path)
            try:
                return cls(ngrams, _index_of(ngrams, verify=True))
            except InputError:
                # A writer may have committed, and swept segments away, between the two opens.
                if NgramFilter(ngrams.path, verify=False).header == ngrams.header:
                    raise


def build_blocklist(
    path: str | Path,
    documents: Iterable[Document],
    tokenizer: Tokenizing,
    n: int,
    error_rate: float = 1e-6,
    capacity: int | None = None,
    overwrite: bool = False,
) -> Blocklist:
    """Write the filter to `path` and the quote index to `path.index`."""
    path = resolve(path)
    check_build(path, n, error_rate, capacity, overwrite)
    with index_writer.locked(_index_path(path)):
        # Another build may have finished while this one waited.
        _require_free(path, overwrite)
        return _write(
            path,
            documents,
            tokenizer,
            n,
            base=None,
            commit=lambda writer, manifest: writer.create(error_rate, capacity, manifest),
        )


def add_documents(
    path: str | Path, documents: Iterable[Document], tokenizer: Tokenizing
) -> Blocklist:
    """Protect more documents. Whoever has the blocklist open keeps what they opened."""
    path = resolve(path)
    # A wrong path is refused before a lock file is left beside it.
    NgramFilter(path, verify=False)
    with index_writer.locked(_index_path(path)):
        old = Blocklist.open(path)
        old.filter.require(tokenizer, old.filter.n)
        return _write(
            path,
            documents,
            tokenizer,
            old.filter.n,
            base=old.index,
            commit=lambda writer, manifest: writer.extend(old.filter, manifest),
        )


def check_build(
    path: str | Path, n: int, error_rate: float, capacity: int | None, overwrite: bool
) -> None:
    """Refuse a build that cannot work, before a tokenizer or any data is loaded."""
    if not 1 <= n <= 10**6:
        raise InputError(f"--n must be from 1 to a million, not {n}.")
    if not 1e-12 <= error_rate <= 0.5:
        raise InputError(f"--error-rate must be from 1e-12 to 0.5, not {error_rate}.")
    if capacity is not None and not 1 <= capacity <= 10**12:
        raise InputError(f"--capacity must be from 1 to 1e12 n-grams, not {capacity}.")
    try:
        _require_free(resolve(path), overwrite)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def _require_free(path: Path, overwrite: bool) -> None:
    if path.exists() and not FILTER_FILE.matches(path):
        raise InputError(
            f"{path} exists and is not a blocklist, so it is never overwritten. Move it, or "
            "choose another path."
        )
    if path.exists() and not overwrite:
        raise InputError(
            f"The blocklist {path} exists. Pass --overwrite to replace it, or extend it with "
            "`evalray blocklist add`."
        )
    index_writer.require_free(_index_path(path), overwrite)


def _write(
    path: Path,
    documents: Iterable[Document],
    tokenizer: Tokenizing,
    n: int,
    base: QuoteIndex | None,
    commit: Callable[[FilterWriter, dict[str, Any]], None],
) -> Blocklist:
    folder = _index_path(path)
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        if abandoned.name[len(path.name) + 2 : -len(".tmp")].isdigit():
            abandoned.unlink()
    with index_writer.writing(folder) as index, TemporaryFile(dir=folder) as spool:
        ngrams = FilterWriter(path, tokenizer, n, spool)
        if base is not None:
            index.start_from(base.segments, base.digest)
        for document in documents:
            if index.add(document):
                ngrams.add(document.text)
        ngrams.flush()
        manifest = index.seal()
        if index.added:
            commit(ngrams, manifest)
    index_writer.publish(folder, manifest)
    written = NgramFilter(path, verify=False)
    intake = Intake(index.added, index.repeated, ngrams.too_short)
    return Blocklist(written, _index_of(written, verify=False), intake)


def _index_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.index")


def _index_of(ngrams: NgramFilter, verify: bool) -> QuoteIndex:
    return QuoteIndex(_index_path(ngrams.path), ngrams.header.index, verify)
