"""Opening, building and changing a blocklist, in a file or in Redis."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalray.blocklist import changes
from evalray.blocklist.cache import BlocklistCache, open_store, open_version
from evalray.blocklist.filter import NgramFilter, Tokenizing
from evalray.blocklist.index import QuoteIndex, check_text
from evalray.blocklist.ingest import Ingestion, NewSegments
from evalray.blocklist.manifest import BlocklistManifest
from evalray.blocklist.migration import MigratingStore
from evalray.blocklist.segment_files import NO_TOKENIZER, Compiler, compile_segments, save_tokenizer
from evalray.blocklist.stores import Store
from evalray.data import Document
from evalray.errors import InputError


@dataclass(frozen=True)
class Blocklist:
    """One version of a blocklist. Later changes to the stored blocklist do not affect it.

    Attributes:
        filter: The protected token n-grams, if the blocklist was built with a tokenizer.
        index: The exact index that finds quotes.
        ingestion: How many documents the build or add that returned this object added or skipped.
    """

    filter: NgramFilter
    index: QuoteIndex
    ingestion: Ingestion | None = None

    @classmethod
    def open(cls, path: str | Path) -> "Blocklist":
        """Open the newest version at `path`, a file or a Redis URL, and verify its checksums."""
        version = open_version(open_store(path))
        return cls(version.filter, version.index)


def build_blocklist(
    path: str | Path,
    documents: Iterable[Document],
    tokenizer: Tokenizing | None,
    n: int,
    error_rate: float = 1e-6,
    *,
    overwrite: bool = False,
    compiler: Compiler = compile_segments,
    segment_bytes: int | None = None,
) -> Blocklist:
    """Write a new blocklist. If a build is stopped, the next keeps its finished segments.

    Args:
        path: The file or Redis URL to write. A file comes with a folder, FILE.index.
        documents: The documents to protect. Blank and repeated texts are skipped.
        tokenizer: The tokenizer to build a token filter for. With None, each model that needs a
            filter derives its own from the text.
        n: The number of tokens in an n-gram.
        error_rate: The highest chance that the filter blocks an unprotected n-gram.
        overwrite: Whether to replace a blocklist that is already there.
        compiler: The function that indexes the segments. By default this process does it.
        segment_bytes: The most text in one segment; by default 500 MB.

    Returns:
        The new blocklist.
    """
    check_build(path, n, error_rate, overwrite)
    store, manifest = open_store(path), BlocklistManifest(n=n, error_rate=error_rate)
    with store.draft(resumable=True) as folder:
        # Another build may have had the folder first.
        store.require_free(overwrite)
        if tokenizer:
            manifest = manifest.with_ngrams(n, tokenizer.name, tokenizer.fingerprint)
            manifest = manifest.replace(tokenizer_file=save_tokenizer(tokenizer, folder))
        tokenizer = tokenizer or NO_TOKENIZER
        new = NewSegments(folder, manifest, (), documents, tokenizer, compiler, segment_bytes)
        manifest = manifest.plus(*new.segments)
        _replace(store, manifest, {name: folder / name for name in manifest.files}, overwrite)
        return _after_change(store, new.ingestion)


def add_documents(
    path: str | Path, documents: Iterable[Document], tokenizer: Tokenizing | None = None
) -> Blocklist:
    """Protect more documents.

    Args:
        path: The blocklist's file or Redis URL.
        documents: The documents. A text that is already protected is skipped.
        tokenizer: The blocklist's tokenizer; by default the copy that the blocklist carries.

    Returns:
        The blocklist after the change.
    """
    store = open_store(path)
    ingestion = changes.add(store, documents, tokenizer)
    changes.merge(store, ingestion.size)
    return _after_change(store, ingestion)


def remove_documents(
    path: str | Path, names: Sequence[str] = (), texts: Sequence[str] = ()
) -> list[str]:
    """Remove documents and delete their text. If one is unknown, none is removed.

    Args:
        path: The blocklist's file or Redis URL.
        names: The names of documents to remove, as `Quote.document` gives them.
        texts: The whole texts of documents to remove.

    Returns:
        The names of the removed documents.
    """
    store = open_store(path)
    removed = changes.remove(store, names, texts)
    _after_change(store)
    return removed


def copy_blocklist(source: str | Path, target: str | Path, overwrite: bool = False) -> Blocklist:
    """Copy the newest version of a blocklist.

    Args:
        source: The file or Redis URL to read.
        target: The file or Redis URL to write.
        overwrite: Whether to replace a blocklist that is already at `target`.

    Returns:
        The copy, which has the same digest as its source.
    """
    store = open_store(target)
    store.require_free(overwrite)
    version = BlocklistCache(open_store(source)).open()
    if version.loss:
        # The target may be the only backup that still has them.
        raise InputError(f"{version.loss} Nothing was copied.")
    manifest = BlocklistManifest(**version.manifest.model_dump(exclude={"lineage", "replaces"}))
    with store.draft():
        _replace(store, manifest, {n: version.folder / n for n in manifest.files}, overwrite)
    return _after_change(store)


def check_build(path: str | Path, n: int, error_rate: float, overwrite: bool) -> None:
    """Refuse a build that cannot work, before a tokenizer or any data is loaded."""
    if not 1 <= n <= 10**6:
        raise InputError(f"--n must be from 1 to a million, not {n}.")
    if not 1e-12 <= error_rate <= 0.5:
        raise InputError(f"--error-rate must be from 1e-12 to 0.5, not {error_rate}.")
    open_store(path).require_free(overwrite)


def _replace(
    store: MigratingStore, manifest: BlocklistManifest, files: dict[str, Path], overwrite: bool
) -> None:
    while True:
        stamp = store.stamp()
        # Another build may have finished meanwhile.
        store.require_free(overwrite)
        if store.commit(stamp, manifest.replace(replaces=store.lineages()), files):
            return


def _after_change(store: Store, ingestion: Ingestion | None = None) -> Blocklist:
    version = open_version(store, verify=False)
    cache = BlocklistCache(store, verify=False)
    # What has left a file should leave this machine's copy of it too.
    if cache.folder != version.folder and cache.folder.exists():
        with suppress(InputError):
            cache.open()
    return Blocklist(version.filter, version.index, ingestion)


def summarise(protected: Blocklist) -> dict[str, Any]:
    """What a blocklist holds, as plain data."""
    header, index, ingestion = protected.filter.header, protected.index, protected.ingestion
    facts: dict[str, Any] = {
        "path": str(protected.filter.path),
        "index": str(index.path),
        "documents": index.documents,
        "words": index.words,
        "segments": len(index.segments),
        "unit": "token",
        "n": header.n,
        "count": header.count,
        "capacity": header.capacity,
        "error_rate": header.error_rate,
        "current_error_rate": header.current_error_rate,
        "tokenizer": header.tokenizer,
        "tokenizer_fingerprint": header.tokenizer_fingerprint,
        "digest": header.digest,
    }
    if ingestion:
        facts |= {
            "added": ingestion.added,
            "repeated": ingestion.repeated,
            "too_short": ingestion.too_short,
        }
        facts |= {"name": ingestion.names[0]} if len(ingestion.names) == 1 else {}
    return facts


def examine(
    protected: Blocklist, tokenizer: Tokenizing | None, document: Document, min_words: int
) -> dict[str, Any]:
    """What a text quotes. The n-gram counts are None without the filter's tokenizer."""
    ids = tokenizer.encode_texts([document.text])[0] if tokenizer else None
    return {
        "id": document.id,
        **check_text([protected.index], document.text, min_words),
        "ngrams": None if ids is None else max(len(ids) - protected.filter.n + 1, 0),
        "blocked_ngrams": None if ids is None else protected.filter.count_blocked(ids),
    }
