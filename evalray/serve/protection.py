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
from evalray.blocklist.protected import ProtectedText
from evalray.data import read_documents
from evalray.errors import EvalrayError, describe
from evalray.methods import Message, Method, prepare_method
from evalray.methods.apply import Match
from evalray.methods.memfree import MemFree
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
        self, settings: ServeSettings, methods: Mapping[str, Method], tokenizer: Tokenizer
    ) -> None:
        """Fails where there is no protected text to be had. Loads no weights."""
        self.methods, self._tokenizer = methods, tokenizer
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

    def start(self, encoder: Checkpoint) -> Encoder:
        """Embed the passages, if a method retrieves any, and follow the blocklist from now on."""
        retrieves = any(method.needs_protected_text for method in self.methods.values())
        retriever = Retriever(encoder, self._newest.texts() if retrieves else ())
        loaded = retriever.load()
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

    def blind_to(self, text: str) -> list[str]:
        """The MemFree methods in whose units the text is shorter than one n-gram."""
        start = text[:_ENOUGH_TO_COUNT]
        (ids,) = self._tokenizer.encode_texts([start])
        lengths = {"token": len(ids), "word": words_in(start), "char": len(fold(start))}
        return [
            name
            for name, method in self.methods.items()
            if isinstance(method, MemFree) and lengths[method.unit] < method.n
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
        failures = []
        for spec, method in self.methods.items():
            try:
                prepare_method(spec, method, protected)
            except EvalrayError as error:
                failures.append(error)
        if failures:
            raise failures[0]
