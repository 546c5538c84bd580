"""The protected text of a run: the user's blocklists, or ones built from the data."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol, TypeVar

from evalray._util.files import cached
from evalray._util.provenance import changed_meanwhile
from evalray._util.terminal import first_few, format_count
from evalray._util.urls import shown
from evalray.blocklist.allowed import AllowedText
from evalray.blocklist.building import Blocklist, build_blocklist
from evalray.blocklist.cache import (
    BlocklistCache,
    CachedVersion,
    CacheError,
    open_store,
    open_version,
)
from evalray.blocklist.changes import rebuild
from evalray.blocklist.filter import AllowingFilter, NgramFilter, Tokenizing
from evalray.blocklist.index import QuoteIndex, allowing, content_digest
from evalray.blocklist.listing import Listing
from evalray.blocklist.manifest import FORMAT, BlocklistManifest
from evalray.blocklist.segment_files import Record
from evalray.data import Document, Source, read_documents
from evalray.data.layouts import UnknownColumnsError
from evalray.errors import InputError
from evalray.hashing import digest

logger = logging.getLogger(__name__)

T = TypeVar("T")
_NAMES_SHOWN = 5


class ModelTokenizer(Tokenizing, Protocol):
    """What the takedown methods need of a tokenizer, beyond what a blocklist does."""

    transformers: Any

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str: ...

    def decode_last(self, ids: Sequence[int], text: str, after: Sequence[int] = ()) -> str: ...

    def piece(self, token: int) -> str: ...

    def starts(self, output: str) -> set[int]: ...


@dataclass(frozen=True)
class TextSegment:
    """Some of the protected documents, as they were given. `name` is a hash of them."""

    name: str
    documents: Callable[[], Iterable[Document]]


class ProtectedText:
    """The text that a takedown method protects, in whichever form the method needs.

    It comes from the blocklists at `paths` or, if there are none, from `documents`. What is built
    from those goes to the cache, under a hash of the text, so later runs find it ready.
    """

    def __init__(
        self,
        paths: Sequence[str],
        documents: Callable[[], Iterable[Document]],
        tokenizer: ModelTokenizer | None = None,
        pins: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """`pins`, from an earlier object over the same blocklists, brings back its versions."""
        self._documents, self._tokenizer = documents, tokenizer
        self._given: dict[int, CachedVersion] = {}
        self._built: dict[int, Blocklist] = {}
        self._filters: dict[int, NgramFilter] = {}
        # A server's methods share its one blocklist, so it derives the filters that it lacks.
        self._is_served = False
        self.warnings: list[str] = []
        for path in paths:
            version = _open(path, pins)
            n = version.manifest.n
            if other := self._given.get(n):
                raise InputError(
                    f"--blocklist {other.label} and {version.label} both have n={n}. "
                    "Give one per n; `evalray blocklist add` joins two corpora."
                )
            self._given[n] = version
            self._warn(version.warning)

    @classmethod
    def of(cls, version: CachedVersion, tokenizer: ModelTokenizer | None) -> "ProtectedText":
        protected = cls((), tuple, tokenizer)
        protected._given[version.manifest.n] = version
        protected._is_served = True
        return protected

    @property
    def tokenizer(self) -> Any:
        return self.codec.transformers

    @property
    def pins(self) -> list[dict[str, Any]]:
        """Plain data that says which version of each given blocklist this is."""
        unneeded = {"lineage", "replaces", "withdrawn", "tokenizer", "tokenizer_file"}
        return [
            version.manifest.model_dump(mode="json", exclude=unneeded, exclude_defaults=True)
            for version in self._given.values()
        ]

    def ngram_filter(self, n: int) -> NgramFilter:
        if n not in self._filters:
            self._filters[n] = self._given_filter(n) if self._given else self._build(n)
            self._warn(self._filters[n].warning)
        return self._filters[n]

    def quote_indexes(self) -> list[QuoteIndex]:
        """One for each distinct corpus."""
        if self._given:
            return list({one.index.digest: one.index for one in self._given.values()}.values())
        if self._built:
            return [next(iter(self._built.values())).index]
        return [self._cached("quotes", QuoteIndex.open, self._build_index)]

    def allowing(self, allowed: AllowedText | None) -> "ProtectedText | AllowingText":
        """What methods are prepared with. Whatever measures copying asks this object instead."""
        return AllowingText(self, allowed, self._warn) if allowed else self

    def texts(self) -> list[TextSegment]:
        if not self._given:
            return [TextSegment(self._entry, self._same_documents)]
        owners = {p.name: (one, p) for one in self._given.values() for p in one.manifest.segments}
        return [TextSegment(name, one.texts(p).documents) for name, (one, p) in owners.items()]

    @cached_property
    def listing(self) -> Listing:
        """The documents of a server's one blocklist or corpus."""
        if self._given:
            return Listing.of_blocklist(next(iter(self._given.values())))
        return Listing.of_corpus(self.quote_indexes()[0], self._documents)

    def identity(self) -> Any:
        if self._given:
            return sorted([one.filter.digest, one.index.digest] for one in self._given.values())
        return self._corpus_hash

    @property
    def codec(self) -> ModelTokenizer:
        if self._tokenizer is None:
            raise InputError("A method needs the model's tokenizer, which a server does not offer.")
        return self._tokenizer

    @cached_property
    def _corpus_hash(self) -> str:
        running = hashlib.sha256()
        for document in self._documents():
            running.update(_hashed(document))
        return running.hexdigest()[:16]

    @property
    def _entry(self) -> str:
        """The text's name in the cache. Entries under the bare hash were built unchecked."""
        return digest(self._corpus_hash, FORMAT)

    def _same_documents(self) -> Iterator[Document]:
        """Another reading. If it differs it fails at its end, and so before anything is filed."""
        running = hashlib.sha256()
        for document in self._documents():
            running.update(_hashed(document))
            yield document
        if running.hexdigest()[:16] != self._corpus_hash:
            raise changed_meanwhile("The protected text")

    def _warn(self, warning: str | None) -> None:
        if warning:
            logger.warning("%s", warning)
            self.warnings.append(warning)

    def _given_filter(self, n: int) -> NgramFilter:
        corpora = list({one.index.digest: one for one in self._given.values()}.values())
        if n not in self._given and len(corpora) > 1:
            have = ", ".join(f"{one.label} has n={k}" for k, one in self._given.items())
            raise InputError(
                f"A method needs a blocklist with n={n}, but {have}, and their documents differ. "
                f"Give only one, or build another with `evalray blocklist build --n {n}`."
            )
        version = self._given.get(n, corpora[0])
        if version.manifest.tokenizer_fingerprint and not self._is_served:
            version.filter.require(self.codec, n)
        return version.filter_for(n, self.codec)

    def _build(self, n: int) -> NgramFilter:
        tokenizer = self.codec

        def build(path: Path) -> Blocklist:
            logger.info("Building the blocklist of %d-grams", n)
            return build_blocklist(path, self._same_documents(), tokenizer, n)

        name = f"{digest(tokenizer.fingerprint)}-{n}"
        self._built[n] = self._cached(name, Blocklist.open, build)
        return self._built[n].filter

    def _build_index(self, path: Path) -> QuoteIndex:
        logger.info("Indexing the text")
        return QuoteIndex.build(path, self._same_documents())

    def _cached(self, name: str, read: Callable[[Path], T], build: Callable[[Path], T]) -> T:
        """An entry that is missing or damaged is built."""
        with cached(f"corpora/{self._entry}", name) as folder:
            path = folder / "entry"
            with suppress(InputError):
                return read(path)
            # A stopped build's finished segments are hidden, and stay for this one.
            for leftover in folder.glob("entry*/"):
                shutil.rmtree(leftover)
            path.unlink(missing_ok=True)
            return build(path)


@dataclass(frozen=True)
class AllowingText:
    """The protected text as methods see it under `--allow`."""

    _protected: ProtectedText
    _allowed: AllowedText
    _warn: Callable[[str], None]

    @property
    def tokenizer(self) -> Any:
        return self._protected.tokenizer

    @property
    def codec(self) -> ModelTokenizer:
        return self._protected.codec

    def ngram_filter(self, n: int) -> NgramFilter:
        plain = self._protected.ngram_filter(n)
        self._warn_of_covered()
        return AllowingFilter(plain, self._allowed, self.codec.decode)

    def quote_indexes(self) -> list[QuoteIndex]:
        self._warn_of_covered()
        return [allowing(index, self._allowed) for index in self._protected.quote_indexes()]

    def _warn_of_covered(self) -> None:
        segments = [one for index in self._protected.quote_indexes() for one in index.segments]
        if names := self._allowed.newly_covered(segments):
            listed = first_few([repr(name[:80]) for name in names], _NAMES_SHOWN)
            self._warn(
                f"--allow holds the whole of {format_count(len(names), 'protected document')} "
                f"({listed}), which no method will block. "
                "If that is not meant, take the text out of --allow."
            )


def read_allowed(locations: Sequence[str]) -> AllowedText | None:
    """The text that `--allow` names, indexed in the cache."""

    def read() -> Iterator[Document]:
        for location in locations:
            try:
                # A licence is just what a user would allow.
                documents = read_documents(Source(location, keep_licence=True))
                with_text = (document for document in documents if document.text.strip())
                if (first := next(with_text, None)) is None:
                    raise InputError(f"{shown(location)} holds no text.")
                yield from chain([first], with_text)
            except UnknownColumnsError:
                raise InputError(
                    f"--allow: {shown(location)} has no column of text. Call that column 'text'."
                ) from None
            except InputError as error:
                raise InputError(f"--allow: {error}") from None

    if not locations:
        return None
    [index] = ProtectedText((), read).quote_indexes()
    return AllowedText(index, content_digest([index]))


def _hashed(document: Document) -> bytes:
    return json.dumps([document.id, document.text]).encode()


def _open(location: str, pins: Sequence[Mapping[str, Any]]) -> CachedVersion:
    """Through the cache, where later changes to the blocklist cannot reach it."""
    store = open_store(location)
    # A wrong location is refused before it gets a folder in the cache.
    store.read()
    cache = BlocklistCache(store)
    try:
        newest = cache.open()
    except CacheError:
        if store.folder_to_open() is None:
            raise
        return open_version(store)
    pinned = next((BlocklistManifest(**pin) for pin in pins if pin["n"] == newest.manifest.n), None)
    if pinned is None or pinned.digest == newest.manifest.digest:
        return newest
    if (earlier := _rewind(cache, newest, pinned)) is None:
        raise InputError(
            f"This run began with a version of the blocklist {store.label} that cannot be brought "
            "back: a document of it has been removed since, or the blocklist was built anew. "
            "Pass --overwrite to start again with today's, or give another -o."
        )
    logger.warning("%s has changed. The run goes on with the version it began with.", store.label)
    return earlier


def _rewind(
    cache: BlocklistCache, newest: CachedVersion, earlier: BlocklistManifest
) -> CachedVersion | None:
    """An earlier version, or None if a document of it has gone.

    Adds and merges keep the documents in order, so the segments that merging has replaced can be
    made again, and the store need keep nothing old.
    """
    with cache.locked():
        start = 0
        for segment in earlier.segments:
            if absent := [name for name in earlier.files_of(segment) if not cache.is_whole(name)]:
                for name in absent:
                    (cache.folder / name).unlink(missing_ok=True)
                records = islice(_records_from(newest, start), segment.documents)
                first = next(records, None)
                if first is None or earlier.ngram_spec != newest.manifest.ngram_spec:
                    return None
                if rebuild(cache.folder, newest, chain([first], records), segment.rate) != segment:
                    return None
            start += segment.documents
        return CachedVersion(newest.label, earlier, cache.folder)


def _records_from(version: CachedVersion, start: int) -> Iterator[Record]:
    for segment in version.manifest.segments:
        if start < segment.documents:
            if not segment.has_text:
                return
            yield from islice(version.records(segment, "Resuming"), start, None)
        start = max(start - segment.documents, 0)
