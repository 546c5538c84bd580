"""The protected text of a run: the user's blocklists, or ones built from the data."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from evalray.blocklist.building import Blocklist, build_blocklist
from evalray.blocklist.filter import NgramFilter
from evalray.blocklist.index import QuoteIndex
from evalray.data import Document
from evalray.errors import InputError
from evalray.files import cache_folder
from evalray.hashing import digest

if TYPE_CHECKING:
    from evalray.models.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextSegment:
    """Some of the protected documents, as they were given. `name` is a hash of them."""

    name: str
    documents: Callable[[], Iterable[Document]]


class ProtectedText:
    """What is built goes to the cache, under a hash of the text, so later runs find it ready."""

    def __init__(
        self,
        paths: Sequence[str],
        documents: Callable[[], Iterable[Document]],
        tokenizer: "Tokenizer | None" = None,
    ) -> None:
        self._documents, self._tokenizer = documents, tokenizer
        self._is_given = bool(paths)
        self._blocklists: dict[int, Blocklist] = {}
        self.warnings: list[str] = []
        for path in paths:
            blocklist = Blocklist.open(Path(path).expanduser())
            if other := self._blocklists.get(blocklist.filter.n):
                raise InputError(
                    f"--blocklist {other.filter.path} and {path} both have n={blocklist.filter.n}. "
                    "Give one per n; `evalray blocklist add` joins two corpora."
                )
            self._blocklists[blocklist.filter.n] = blocklist

    @property
    def tokenizer(self) -> Any:
        return self.codec.transformers

    def ngram_filter(self, n: int) -> NgramFilter:
        if n not in self._blocklists:
            if self._is_given:
                have = ", ".join(f"{b.filter.path} has n={k}" for k, b in self._blocklists.items())
                raise InputError(
                    f"A method needs a blocklist with n={n}, but {have}. Build one with "
                    f"`evalray blocklist build --n {n}`, or change the method's n."
                )
            self._blocklists[n] = self._build(n)
        found = self._blocklists[n].filter
        found.require(self.codec, n)
        if found.warning and found.warning not in self.warnings:
            logger.warning(found.warning)
            self.warnings.append(found.warning)
        return found

    def quote_indexes(self) -> list[QuoteIndex]:
        """One for each distinct corpus."""
        if self._blocklists:
            indexes = [blocklist.index for blocklist in self._blocklists.values()]
            return list({index.digest: index for index in indexes}.values())
        with self._cached("quotes") as path:
            return [QuoteIndex.open(path) if path.exists() else self._build_index(path)]

    def texts(self) -> list[TextSegment]:
        return [TextSegment(self._corpus_hash, self._documents)]

    def identity(self) -> Any:
        if self._is_given:
            lists = self._blocklists.values()
            return sorted([one.filter.digest, one.index.digest] for one in lists)
        return self._corpus_hash

    @property
    def codec(self) -> "Tokenizer":
        if self._tokenizer is None:
            raise InputError("A method needs the model's tokenizer, which a server does not offer.")
        return self._tokenizer

    @cached_property
    def _corpus_hash(self) -> str:
        running = hashlib.sha256()
        for document in self._documents():
            running.update(json.dumps([document.id, document.text]).encode())
        return running.hexdigest()[:16]

    def _build(self, n: int) -> Blocklist:
        tokenizer = self.codec
        with self._cached(f"{digest(tokenizer.fingerprint)}-{n}") as path:
            if path.exists():
                return Blocklist.open(path)
            logger.info("Building the blocklist of %d-grams", n)
            return build_blocklist(path, self._documents(), tokenizer, n)

    def _build_index(self, path: Path) -> QuoteIndex:
        logger.info("Indexing the protected text")
        return QuoteIndex.build(path, self._documents())

    @contextmanager
    def _cached(self, kind: str) -> Iterator[Path]:
        folder = cache_folder() / "blocklists" / self._corpus_hash
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".lock"):
                yield folder / kind
        except OSError as error:
            raise InputError(
                f"Cannot write a blocklist to {folder}: {error.strerror}. "
                "Point EVALRAY_CACHE at a folder with room, or pass --blocklist."
            ) from None
