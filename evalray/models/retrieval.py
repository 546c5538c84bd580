"""Finding the protected passage that is nearest to a prompt, for R-CAD's second stream."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalray._util.files import WorkerFile, cached
from evalray.blocklist import QuoteIndex
from evalray.blocklist.protected import TextSegment
from evalray.blocklist.storage import FileKind, decode, encode
from evalray.hashing import digest
from evalray.methods import Message
from evalray.methods.apply import Match
from evalray.models.checkpoint import Checkpoint
from evalray.models.encoder import Encoder
from evalray.models.tokenizer import plain_text

logger = logging.getLogger(__name__)

_FILE = FileKind(b"evalray.passag\r\n", "cached table of passages")
# A quote of this many words is looked up by itself too.
_TELLING_QUOTE = 8
Vector = NDArray[np.float32]


class _Table:
    """The passages of one segment of the protected text, and their embeddings."""

    def __init__(self, path: Path) -> None:
        header, arrays = _FILE.read(path, verify=False)
        self.path = path
        self._names: list[str] = header["documents"]
        self._owners, self._text, self._offsets = (arrays[k] for k in ("owners", "text", "offsets"))
        self.vectors = arrays["vectors"].reshape(len(self._owners), header["width"])

    def __reduce__(self) -> tuple[Callable[..., "_Table"], tuple[WorkerFile]]:
        return _Table, (WorkerFile(self.path),)

    def nearest(self, queries: Vector) -> Match:
        similarities = (self.vectors @ queries.T).max(1)
        best = int(similarities.argmax())
        owner = self._owners[best]
        text = self._passages(best, best + int((self._owners[best : best + 2] == owner).sum()))
        return Match(text.strip(), self._names[owner], min(float(similarities[best]), 1.0))

    def embeddings(self) -> Iterator[tuple[str, Vector]]:
        for number, vector in enumerate(self.vectors):
            yield self._passages(number, number + 1), vector

    def _passages(self, first: int, end: int) -> str:
        return decode(self._text[self._offsets[first] : self._offsets[end]].tobytes())


class Retriever:
    """Embeddings are cached by segment, so only new text costs anything. Pickles without them."""

    def __init__(self, encoder: Checkpoint, texts: Sequence[TextSegment]) -> None:
        self._checkpoint = encoder
        self._loaded: Encoder | None = None
        self._tables = [self._table(segment, ()) for segment in texts]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": None}

    def load(self, threads: int | None = None) -> Encoder:
        if self._loaded is None:
            self._loaded = Encoder(self._checkpoint, threads)
        return self._loaded

    def updated(self, texts: Sequence[TextSegment]) -> "Retriever":
        """A retriever over another version of the text. This one stays as it is."""
        newer = Retriever(self._checkpoint, ())
        newer._loaded = self._loaded
        names = {self._name(segment) for segment in texts}
        # Their passages have most likely moved into a segment that replaces them.
        dropped = [table for table in self._tables if table.path.name not in names]
        newer._tables = [newer._table(segment, dropped) for segment in texts]
        return newer

    def retrieve(self, message: Message, indexes: Sequence[QuoteIndex]) -> Match | None:
        """Return the passage that is nearest to the whole conversation or to its longest quote."""
        queries = [text := plain_text(message)]
        quotes = filter(None, (index.longest_quote(text) for index in indexes))
        quote = max(quotes, key=lambda quote: quote.words, default=None)
        # Padding dilutes an embedding, but does not hide the words that it surrounds.
        if quote and quote.words >= _TELLING_QUOTE:
            queries.append(text[quote.start : quote.end])
        matches = filter(None, map(self.nearest, dict.fromkeys(queries)))
        return max(matches, key=lambda match: match.similarity, default=None)

    def nearest(self, query: str) -> Match | None:
        """A long query is read whole: the nearest to any of its own passages wins."""
        encoder = self.load()
        passages = encoder.cut(query)
        if not passages:
            return None
        queries = encoder.embed(passages)
        matches = (table.nearest(queries) for table in self._tables if len(table.vectors))
        return max(matches, key=lambda match: match.similarity, default=None)

    def _name(self, segment: TextSegment) -> str:
        return f"{segment.name}-{digest(self._checkpoint.revision)}"

    def _table(self, segment: TextSegment, dropped: Sequence[_Table]) -> _Table:
        with cached("passages", self._name(segment)) as path:
            if not _FILE.is_whole(path):
                known = dict(pair for table in dropped for pair in table.embeddings())
                _write(path, segment, self.load(), known)
            return _Table(path)


def _write(path: Path, segment: TextSegment, encoder: Encoder, known: Mapping[str, Vector]) -> None:
    names: list[str] = []
    owners, passages = [], []
    for document in segment.documents():
        own = encoder.cut(document.text)
        owners += [len(names)] * len(own)
        passages += own
        names.append(document.id)
    if (missing := sum(passage not in known for passage in passages)) > 100:
        logger.info("Embedding %s protected passages, once", f"{missing:,}")
    vectors = [known[text] if text in known else encoder.embed([text])[0] for text in passages]
    encoded = [encode(passage) for passage in passages]
    arrays: dict[str, NDArray[Any]] = {
        "vectors": np.array(vectors, np.float32).ravel(),
        "owners": np.array(owners, np.int64),
        "text": np.frombuffer(b"".join(encoded), np.uint8),
        "offsets": np.cumsum([0, *map(len, encoded)], dtype=np.int64),
    }
    _FILE.write(path, {"documents": names, "width": len(vectors[0]) if vectors else 0}, arrays)
