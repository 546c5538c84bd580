"""The exact index that finds which runs of words a text shares with protected documents."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from evalray.blocklist import index_writer
from evalray.blocklist.automaton import Longs
from evalray.blocklist.index_writer import MANIFEST, MANIFEST_FILE
from evalray.blocklist.segment import Segment
from evalray.blocklist.storage import REBUILD, encode, resolve
from evalray.data import Document
from evalray.errors import InputError
from evalray.files import Carried
from evalray.metrics.words import word_spans, words

_SEGMENT_STRIDE = 1 << 32


@dataclass(frozen=True)
class Quote:
    """`text[start:end]` is a run of `words` words that `document` holds too."""

    words: int
    document: str
    start: int
    end: int


class QuoteIndex:
    def __init__(self, path: Path, manifest: dict[str, Any], verify: bool) -> None:
        if not _is_present(path, manifest):
            raise InputError(
                f"The quote index {path} is missing, incomplete or holds other documents. A "
                f"blocklist is its file and this folder together. {REBUILD}"
            )
        self.path = path
        self.digest: str = manifest["digest"]
        self.segments = [Segment(path / name, verify) for name in manifest["segments"]]
        self.documents = sum(segment.documents for segment in self.segments)
        self.words = sum(segment.words for segment in self.segments)
        self._manifest = manifest

    @classmethod
    def open(cls, path: str | Path) -> "QuoteIndex":
        path = resolve(path)
        if not (path / MANIFEST).is_file():
            raise InputError(
                f"There is no quote index at {path}. `evalray blocklist build -o FILE` writes one "
                "to FILE.index."
            )
        while True:
            manifest, _ = MANIFEST_FILE.read(path / MANIFEST)
            try:
                return cls(path, manifest, verify=True)
            except InputError:
                # A writer may have swept the segments away since the manifest was read.
                if MANIFEST_FILE.read(path / MANIFEST)[0] == manifest:
                    raise

    @classmethod
    def build(
        cls, path: str | Path, documents: Iterable[Document], overwrite: bool = False
    ) -> "QuoteIndex":
        path = resolve(path)
        with index_writer.locked(path):
            index_writer.require_free(path, overwrite)
            with index_writer.writing(path) as writer:
                for document in documents:
                    writer.add(document)
                manifest = writer.seal()
            index_writer.publish(path, manifest)
            return cls(path, manifest, verify=False)

    def __reduce__(self) -> tuple[Callable[..., "QuoteIndex"], tuple[Any, ...]]:
        names = tuple(self._manifest["segments"])
        # Without names, the whole folder would be meant.
        return _reopen, (Carried(self.path, names) if names else self.path, self._manifest)

    def longest_quote(self, text: str) -> Quote | None:
        """The longest run of words shared with one document.

        Ties go to the earliest place in the text, then to the document that was added first.
        """
        runs = self._runs(words(text))
        if not runs[0].any():
            return None
        return self._quote(runs, int(runs[0].argmax()), word_spans(text))

    def quotes(self, text: str, min_words: int) -> list[Quote]:
        """Every shared run of `min_words` or more that lies inside no other, in the text's order.

        Neighbours may overlap.
        """
        runs = self._runs(words(text))
        lengths = runs[0]
        stops = np.append(lengths[1:], 0) <= lengths
        lasts = np.flatnonzero(stops & (lengths >= max(min_words, 1))).tolist()
        spans = word_spans(text) if lasts else []
        return [self._quote(runs, last, spans) for last in lasts]

    def longest_run(self, found: Sequence[str]) -> int:
        """The length of the longest quote among words that are already normalised."""
        return int(self._runs(found)[0].max(initial=0))

    def _runs(self, found: Sequence[str]) -> Longs:
        """For each word, the length of the longest shared run that ends there, and its source."""
        runs = np.zeros((2, len(found)), np.int64)
        encoded = np.frombuffer(encode(" ".join([*found, ""])), np.uint8)
        for number, segment in enumerate(self.segments):
            segment.match(encoded, number * _SEGMENT_STRIDE, runs)
        return runs

    def _quote(self, runs: Longs, last: int, spans: list[tuple[int, int]]) -> Quote:
        length, source = runs[:, last].tolist()
        number, position = divmod(source, _SEGMENT_STRIDE)
        document = self.segments[number].document_at(position)
        return Quote(length, document, spans[last - length + 1][0], spans[last][1])


def _is_present(path: Path, manifest: dict[str, Any]) -> bool:
    return all((path / name).is_file() for name in manifest["segments"])


def _reopen(path: Path, manifest: dict[str, Any]) -> QuoteIndex:
    if not _is_present(path, manifest):
        raise InputError(
            f"The quote index {path} is missing or has changed since it was opened. Keep it in "
            "place during a run."
        )
    return QuoteIndex(path, manifest, verify=False)
