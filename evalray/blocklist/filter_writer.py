"""Writing an n-gram filter, with the token ids spooled, and large tables on disk."""

import hashlib
import json
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from evalray.blocklist import bloom
from evalray.blocklist.filter import FILTER_FILE, FilterHeader, NgramFilter, Tokenizing
from evalray.errors import InputError

_BATCH_CHARACTERS = 1 << 20
_CHUNK_WORDS = 1 << 18
_WORDS_IN_MEMORY = 1 << 24
_HEADROOM = 2
_SMALLEST_CAPACITY = 100_000
_LARGEST_TABLE_WORDS = (1 << 32) - 1


class FilterWriter:
    """Spools token ids until their number is known, then writes the file in one step."""

    def __init__(self, path: Path, tokenizer: Tokenizing, n: int, spool: IO[bytes]) -> None:
        self.too_short = self.windows = 0
        self._path, self._tokenizer, self._n, self._spool = path, tokenizer, n, spool
        self._texts: list[str] = []
        self._characters = self._batches = 0

    def add(self, text: str) -> None:
        self._texts.append(text)
        self._characters += len(text)
        if self._characters >= _BATCH_CHARACTERS:
            self.flush()

    def flush(self) -> None:
        if not self._texts:
            return
        documents = self._tokenizer.encode_texts(self._texts)
        ids = np.fromiter(chain.from_iterable(documents), np.int32)
        self.add_ids(ids, np.array([len(own) for own in documents], np.int64))
        self._texts, self._characters = [], 0

    def add_ids(self, ids: NDArray[np.int32], lengths: NDArray[np.int64]) -> None:
        """Documents that are tokenised already, end to end."""
        np.save(self._spool, ids)
        np.save(self._spool, lengths)
        self.windows += int(np.maximum(lengths - self._n + 1, 0).sum())
        self.too_short += int((lengths < self._n).sum())
        self._batches += 1

    def batches(self) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int64]]]:
        self._spool.seek(0)
        for _ in range(self._batches):
            yield np.load(self._spool), np.load(self._spool)

    def create(self, error_rate: float, capacity: int | None, index: dict[str, Any]) -> None:
        capacity = capacity or max(_HEADROOM * self.windows, _SMALLEST_CAPACITY)
        words, probes = bloom.dimensions(capacity, error_rate)
        # A wrong answer about a prefix only costs a second look, so half the bits will do.
        prefix_words, prefix_probes = bloom.dimensions(capacity, math.sqrt(error_rate))
        size = 8 * (words + prefix_words)
        if words > _LARGEST_TABLE_WORDS or 2 * size > shutil.disk_usage(self._path.parent).free:
            raise InputError(
                f"A filter for {capacity:,} n-grams takes {size / 1e9:,.1f} GB, and twice that "
                f"while it is built: too much for {self._path}. Make room, or raise "
                "--error-rate."
            )
        header = FilterHeader(
            n=self._n,
            error_rate=error_rate,
            capacity=capacity,
            tokenizer=self._tokenizer.name,
            tokenizer_fingerprint=self._tokenizer.fingerprint,
            probes=probes,
            prefix_probes=prefix_probes,
            index=index,
        )
        zero = np.uint64(0)
        self._write(header, np.broadcast_to(zero, words), np.broadcast_to(zero, prefix_words))

    def extend(self, old: NgramFilter, index: dict[str, Any]) -> None:
        """Grow one filter in place, as format 1 did. Kept for programs that call it."""
        if len(old.digests) != 1:
            raise InputError(f"{old.path} has several filters. Extend it with add_documents().")
        self._write(replace(old.header, index=index), old.tables["ngrams"], old.tables["prefixes"])

    def _write(self, header: FilterHeader, *initial: bloom.Table) -> None:
        with self._scratch(initial[0]) as ngrams, self._scratch(initial[1]) as prefixes:
            count = header.count
            for narrow, lengths in self.batches():
                ids, ends = narrow.astype(np.int64), lengths.cumsum()
                count += bloom.insert_windows(
                    ngrams, header.probes, prefixes, header.prefix_probes, ids, ends, header.n
                )
            bits_set = sum(int(np.bitwise_count(chunk).sum()) for chunk in _chunks(ngrams))
            header = replace(
                header,
                count=count,
                current_error_rate=(bits_set / (64 * len(ngrams))) ** header.probes,
                digest=_digest(header, ngrams),
            )
            FILTER_FILE.write(self._path, asdict(header), {"ngrams": ngrams, "prefixes": prefixes})

    @contextmanager
    def _scratch(self, initial: bloom.Table) -> Iterator[bloom.Table]:
        if len(initial) <= _WORDS_IN_MEMORY:
            yield initial.copy()
            return
        with TemporaryFile(dir=self._path.parent) as file:
            # Writing every block now makes a full disk an error here, not a SIGBUS later.
            for chunk in _chunks(initial):
                file.write(chunk.tobytes())
            file.flush()
            yield np.asarray(np.memmap(file, np.uint64, "r+"))


def _chunks(table: bloom.Table) -> Iterator[bloom.Table]:
    return (table[start : start + _CHUNK_WORDS] for start in range(0, len(table), _CHUNK_WORDS))


def _digest(header: FilterHeader, ngrams: bloom.Table) -> str:
    settings = [header.unit, header.n, header.error_rate, header.capacity]
    sources = [header.tokenizer_fingerprint, header.index["digest"]]
    digest = hashlib.sha256(json.dumps(settings + sources).encode())
    digest.update(ngrams.data)
    return digest.hexdigest()
