"""A blocklist that follows its store, for servers. It never protects less without being told to."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from evalray._util.urls import is_url
from evalray.blocklist import changes
from evalray.blocklist.building import build_blocklist
from evalray.blocklist.cache import BlocklistCache, CachedVersion, open_store, open_version
from evalray.blocklist.filter import Tokenizing
from evalray.blocklist.ingest import DocumentRegistry, Ingestion
from evalray.blocklist.manifest import BlocklistManifest
from evalray.blocklist.protected import ModelTokenizer, ProtectedText
from evalray.blocklist.restore import restore
from evalray.blocklist.segment import hash_text, key_of
from evalray.blocklist.stores import RESTORE, Lost, Store, Unavailable, Unreachable, lost_file
from evalray.data import Document
from evalray.errors import InputError, describe

logger = logging.getLogger(__name__)

# Asking costs one small read. Unlike a notification, an answer cannot be missed.
POLL_SECONDS = 0.2
_POLLS_PER_AUDIT = 10
_NO_COPY = "This machine has no copy to protect with."


@dataclass(frozen=True)
class Status:
    version: str
    documents: int
    reachable: bool
    # Seconds since this copy was last known to hold all that the store does.
    age: float
    # What is wrong, if anything. The last copy protects meanwhile.
    problem: str | None


class LiveBlocklist:
    """A blocklist that keeps up with changes to its file or Redis, as a server's does.

    `current` is the newest version, as a `ProtectedText`. If the store fails or loses documents,
    the last copy goes on protecting and `status` says why. Processes on a machine share one copy.

    Args:
        location: The blocklist's file or Redis URL.
        tokenizer: The tokenizer for which `current` gives token filters.
    """

    def __init__(self, location: str | Path, tokenizer: ModelTokenizer | None = None) -> None:
        self._location, self._tokenizer = location, tokenizer
        self._store = open_store(location)
        self._cache = BlocklistCache(self._store)
        self._is_in_redis = is_url(location)
        self._on_change: Callable[[ProtectedText], None] = lambda protected: None
        self._updating, self._closed = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        # The next takedown must not wait for the merge that follows this one.
        self._merger = ThreadPoolExecutor(1, "blocklist-merge")
        self._stamp: str | None = None
        self._reachable, self._confirmed = True, time.time()
        self._failure: str | None = None
        self._loss: str | None = None

        kept = self._cache.kept()
        try:
            self._newest = self._cache.open(self._is_in_redis)
        except Unavailable as error:
            if kept is None:
                raise type(error)(f"{error} {_NO_COPY}") from None
            self._confirmed = self._cache.kept_since
            self._newest = self._version = kept
            self._fail(error)
        else:
            self._version = self._with_lost(kept or self._newest, self._newest)
            self._stamp = self._newest.stamp
        self.current = ProtectedText.of(self._version, tokenizer)

    @property
    def status(self) -> Status:
        version, age = self._version, max(time.time() - self._confirmed, 0)
        problem = self._failure or self._loss
        return Status(
            version.manifest.digest, version.index.documents, self._reachable, age, problem
        )

    def follow(self, on_change: Callable[[ProtectedText], None] | None = None) -> None:
        """Keep `current` up to date from a thread. It moves on once `on_change` has returned."""
        changes.warm_up()
        if warning := self._version.index.warning:
            logger.warning("%s", warning)
        self._on_change = on_change or self._on_change
        self._thread = threading.Thread(target=self._poll, name="blocklist", daemon=True)
        self._thread.start()

    def add(self, documents: Iterable[Document]) -> Ingestion:
        """Protect more documents. When it returns, they are stored and `current` has them."""
        store = self._mended_store()
        ingestion = changes.add(store, documents, _suited(store.read(), self._tokenizer))
        self.refresh()
        self._merger.submit(changes.merge, store, ingestion.size)
        return ingestion

    def remove(self, names: Sequence[str] = (), texts: Sequence[str] = ()) -> list[str]:
        """Remove the documents with these names or texts, all or none, and return their names."""
        removed = changes.remove(self._mended_store(), names, texts)
        self.refresh()
        return removed

    def refresh(self, audit: bool = False) -> None:
        """Catch up now. `audit` also asks whether the store still has every file."""
        with self._updating:
            try:
                self._catch_up(audit or self._failure is not None)
            except Exception as error:
                self._fail(error)
                raise Unavailable(self._failure) from error
            if self._failure:
                logger.info("The blocklist %s is followed again.", self._store.label)
            self._reachable, self._failure = True, None

    def close(self) -> None:
        self._closed.set()
        self._merger.shutdown(cancel_futures=True)
        if self._thread:
            self._thread.join()

    def _mended_store(self) -> Store:
        """A takedown request should not wait for an operator to put back what Redis has lost."""
        store = open_store(self._location)
        try:
            self.refresh()
            is_whole = self._loss is None
        except Unavailable as error:
            is_whole = not isinstance(error.__cause__, Lost)
        if self._is_in_redis and not is_whole:
            restored = restore(store, self._version)
            logger.warning("Mended %s. Documents put back: %d.", store.label, restored)
        return store

    def _poll(self) -> None:
        polls = 0
        while not self._closed.wait(POLL_SECONDS):
            polls += 1
            try:
                self.refresh(audit=polls % _POLLS_PER_AUDIT == 0)
            except Unavailable:
                # Each try may download a damaged segment, or repeat a costly `on_change`.
                self._closed.wait(POLL_SECONDS * (4 if self._reachable else 1))

    def _catch_up(self, audit: bool) -> None:
        asked, stamp = time.time(), self._store.stamp()
        if stamp is None or stamp != self._stamp:
            newest = self._cache.open(self._is_in_redis)
            version = self._with_lost(self._version, newest)
            if version.manifest.digest != self._version.manifest.digest:
                protected = ProtectedText.of(version, self._tokenizer)
                self._on_change(protected)
                self.current = protected
            self._newest, self._version, self._stamp = newest, version, newest.stamp
        self._confirmed = asked
        if audit:
            self._cache.tidy(self._newest)
            missing = self._store.missing(self._newest.manifest)
            if missing and self._store.stamp() == self._stamp:
                raise lost_file(self._store.label, missing[0])

    def _with_lost(self, old: CachedVersion, newest: CachedVersion) -> CachedVersion:
        manifest, lost = old.with_lost(newest)
        advice = RESTORE if self._is_in_redis else "Add them again."
        loss = (
            f"The blocklist {newest.label} lacks {lost:,} of the documents that it had, and nobody "
            f"removed them, so they stay protected here. {advice} To drop them instead, run "
            "`evalray blocklist build --overwrite`."
        )
        if lost and loss != self._loss:
            logger.warning("%s", loss)
        self._loss = loss if lost else None
        return CachedVersion(newest.label, manifest, newest.folder) if lost else newest

    def _fail(self, error: Exception) -> None:
        failure = describe(error)
        if self._failure is None:
            logger.warning("%s The last copy keeps protecting.", failure)
        is_gone = not self._is_in_redis and self._store.stamp() is None
        self._reachable, self._failure = not (is_gone or isinstance(error, Unreachable)), failure


def protect(
    location: str | Path, documents: Iterable[Document], tokenizer: Tokenizing | None, n: int = 6
) -> None:
    """Make sure of a blocklist that holds these documents, but for any that have been removed."""
    store = open_store(location)
    try:
        is_absent = store.stamp() is None
    except Unreachable as error:
        return _require_in_copy(store, documents, error)
    if is_absent and (kept := BlocklistCache(store).kept()):
        logger.warning("Mended %s. Documents put back: %d.", store.label, restore(store, kept))
    elif is_absent:
        # Another process may be doing the same, and then these are needed a second time.
        documents = list(documents)
        try:
            build_blocklist(location, documents, tokenizer, n)
            return logger.warning("There was no blocklist at %s, so one was made.", store.label)
        except InputError:
            if store.stamp() is None:
                raise
    version = open_version(store, verify=False)
    wanted = _missing_from(version, documents)
    if first := next(wanted, None):
        changes.add(store, chain([first], wanted), _suited(version.manifest, tokenizer))
    return None


def _missing_from(version: CachedVersion, documents: Iterable[Document]) -> Iterator[Document]:
    registry, removed = DocumentRegistry(version.index.segments), 0
    for document in documents:
        if not document.text.strip() or registry.find_text(hash_text(document.text)):
            continue
        if key_of(document.text) in version.manifest.withdrawn:
            removed += 1
        else:
            yield document
    if removed:
        logger.warning(
            "Not protected, having been removed from %s: %d of the documents given. "
            "`evalray blocklist add` protects them again.",
            version.label,
            removed,
        )


def _require_in_copy(store: Store, documents: Iterable[Document], cause: Unreachable) -> None:
    """Nothing would add them once the store is back."""
    if (kept := BlocklistCache(store).kept()) is None:
        raise Unreachable(f"{cause} {_NO_COPY}") from None
    if absent := sum(1 for _ in _missing_from(kept, documents)):
        raise Unreachable(
            f"{cause} This machine's copy lacks {absent:,} of the documents to protect."
        ) from None


def _suited(manifest: BlocklistManifest, tokenizer: Tokenizing | None) -> Tokenizing | None:
    """A server's tokenizer, if it is the blocklist's. Otherwise the one that it carries serves."""
    is_same = tokenizer and tokenizer.fingerprint == manifest.tokenizer_fingerprint
    return tokenizer if is_same else None
