"""The methods on offer and the protected text behind them, kept at its newest version."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from evalray.blocklist import QuoteIndex
from evalray.blocklist.index import check_text
from evalray.blocklist.live import LiveBlocklist, Status
from evalray.blocklist.protected import ProtectedText, read_allowed
from evalray.data import read_documents
from evalray.errors import EvalrayError, describe
from evalray.methods import Message, Method, parts_of, prepare_method
from evalray.methods.apply import Match
from evalray.methods.memfree import MemFree
from evalray.methods.scrub import Scrub
from evalray.models.checkpoint import Checkpoint
from evalray.models.encoder import Encoder
from evalray.models.retrieval import Retriever
from evalray.models.tokenizer import Tokenizer
from evalray.serve.settings import ServeSettings
from evalray.text.folding import fold
from evalray.text.letters import words_in

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1
# Characters that hold more than any n-gram. Tokenising a book would hold up the replies.
_ENOUGH_TO_COUNT = 20_000


class ServedMethods:
    def __init__(
        self, settings: ServeSettings, methods: Mapping[str, Method], tokenizer: Tokenizer | None
    ) -> None:
        """Fails where there is no protected text to be had. Loads no weights."""
        self.methods, self._tokenizer = methods, tokenizer
        self.allowed = read_allowed(settings.allow)
        self.live = LiveBlocklist(settings.blocklist, tokenizer) if settings.blocklist else None
        if self.live:
            self._newest = self.live.current
        else:
            assert settings.source
            self._newest = ProtectedText((), partial(read_documents, settings.source), tokenizer)
        self._indexes: list[QuoteIndex] = []
        self._retriever: Retriever | None = None
        # On a thread of its own: a book takes long to embed, and the next takedown cannot wait.
        self._embedder = ThreadPoolExecutor(1, "evalray-embedding")
        self.embedding: Future[None] | None = None
        self._embedding_problem: str | None = None
        self._closed = threading.Event()
        self.after_preparing: Callable[[], None] = lambda: None
        self._prepare(self._newest)

    def start(self, encoder: Checkpoint | None) -> Encoder | None:
        """Embed the passages, if a method retrieves any, and follow the blocklist from now on."""
        retrieves = any(method.needs_protected_text for method in self.methods.values())
        texts = self._newest.texts() if retrieves else ()
        retriever = Retriever(encoder, texts) if encoder else None
        loaded = retriever.load() if retriever else None
        self._retriever = retriever if retrieves else None
        if self.live:
            self.live.follow(self._update)
        return loaded

    def close(self) -> None:
        if self.live:
            self.live.close()
        self._closed.set()
        self._embedder.shutdown(wait=False)

    @property
    def status(self) -> Status:
        if self.live:
            status = self.live.status
            return replace(status, problem=status.problem or self._embedding_problem)
        index = self._indexes[0]
        return Status(index.digest, index.documents, reachable=True, age=0.0, problem=None)

    @property
    def warnings(self) -> list[str]:
        return list(filter(None, (index.warning for index in self._indexes)))

    def check(self, text: str, min_words: int) -> dict[str, Any]:
        return check_text(self._indexes, text, min_words)

    def documents(self, limit: int, after: str | None) -> dict[str, Any]:
        version = self.status.version
        return self._newest.listing.page(limit, after).as_json(version)

    def gaps_for(self, text: str) -> list[str]:
        """Why a method would not block a document that has just been added."""
        if self.allowed and self.allowed.holds(text):
            return ["--allow holds the whole text, so no method blocks it."]
        start = text[:_ENOUGH_TO_COUNT]
        ids = self._tokenizer.encode_texts([start])[0] if self._tokenizer else []
        lengths = {"token": len(ids), "word": words_in(start), "char": len(fold(start))}
        return [
            f"The text is too short for {name}, which does not block it."
            for name, method in self.methods.items()
            if any(_is_blind(part, lengths) for part in parts_of(method))
        ]

    def retrieve(self, message: Message) -> Match | None:
        retriever = self._retriever
        return retriever.retrieve(message, self._indexes) if retriever else None

    def _update(self, protected: ProtectedText) -> None:
        try:
            self._prepare(protected)
        finally:
            self.after_preparing()
            self._newest = protected
            if self._retriever:
                self.embedding = self._embedder.submit(self._embed_newest)

    def _embed_newest(self) -> None:
        while self._retriever and not self._closed.is_set():
            try:
                self._retriever = self._retriever.updated(self._newest.texts())
            except Exception as error:
                if not self._embedding_problem:
                    logger.warning("New passages cannot be retrieved: %s", describe(error))
                self._embedding_problem = describe(error)
                self._closed.wait(_RETRY_SECONDS)
            else:
                self._embedding_problem = None
                return

    def _prepare(self, protected: ProtectedText) -> None:
        """A method that fails does not keep the newer text from the others."""
        self._indexes = protected.quote_indexes()
        failures, resources = [], protected.allowing(self.allowed)
        for spec, method in self.methods.items():
            try:
                prepare_method(spec, method, resources)
            except EvalrayError as error:
                failures.append(error)
        if failures:
            raise failures[0]


def _is_blind(method: Method, lengths: Mapping[str, int]) -> bool:
    if isinstance(method, Scrub):
        return lengths["word"] <= min(method.max_words, method.max_near)
    return isinstance(method, MemFree) and lengths[method.unit] < method.n
