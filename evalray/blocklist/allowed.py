"""Text that is never blocked, such as licences and public-domain works.

A run of protected text is always judged whole, and against one allowed document. So it gains
nothing from pieces that are each allowed, and allowed text does not carry its neighbours out.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from evalray.blocklist.segment import Segment
from evalray.blocklist.storage import unpack
from evalray.text.letters import PADDING, Letters, letters_of
from evalray.text.passages import are_held, longest_held, words_between
from evalray.text.search import Longs

# An allowed passage of so many words is no coincidence, and is left out of a quote that holds it.
PASSAGE_WORDS = 20


class _Index(Protocol):
    @property
    def segments(self) -> Sequence[Segment]: ...


class Stretch(NamedTuple):
    letters: Letters
    start: int
    end: int


class AllowedText:
    def __init__(self, index: _Index, digest: str) -> None:
        self._index, self.digest = index, digest
        # A server asks about the same segments after every takedown.
        self._examined: set[str] = set()
        self._covered: set[str] = set()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_examined": set(), "_covered": set()}

    def holds(self, text: str, min_bytes: int = 1) -> bool:
        """Whether one allowed document has all the text's letters in a row, and they are enough."""
        letters = letters_of([text])
        end = len(letters.codes) - PADDING - 1
        return end > min_bytes and bool(self.holds_each(letters, np.array([[1, end]]))[0])

    def holds_each(self, letters: Letters, spans: Longs) -> NDArray[np.bool_]:
        """The same for each row of a start and an end among the letters."""
        spans, held = np.ascontiguousarray(spans, np.int64), np.zeros(len(spans), np.bool_)
        for segment in self._index.segments:
            held |= are_held(letters, spans, segment.array)
        return held

    def count(self, words: int, copy: Stretch, source: Stretch) -> int:
        """How many of the `words` that a text's stretch copies from a protected one still count."""
        if any(self.holds_each(one.letters, np.array([one[1:]]))[0] for one in (copy, source)):
            return 0
        if words < PASSAGE_WORDS:
            return words
        counts = [words]
        for start, end in self._passages(source):
            before = words_between(source.letters, source.start, start)
            counts.append(before + words_between(source.letters, end, source.end))
        # A near quote may follow the allowed edition of a text where the protected one differs.
        # The copy can run its words together, so the rest counts for the most that it could.
        for start, end in self._passages(copy):
            counts.append((start - copy.start + copy.end - end) // 2)
        return min(counts)

    def newly_covered(self, segments: Sequence[Segment]) -> list[str]:
        """The documents that are allowed from their first word to their last, each named once."""
        names: list[str] = []
        for segment in segments:
            if segment.path.name not in self._examined:
                spans = np.column_stack([np.append(0, segment.ends[:-1]) + 1, segment.ends])
                rows = np.flatnonzero(self.holds_each(segment.array.letters, spans))
                names += (unpack(*segment.names, row) for row in rows.tolist())
                self._examined.add(segment.path.name)
        names = [name for name in names if name not in self._covered]
        self._covered.update(names)
        return names

    def _passages(self, stretch: Stretch) -> Iterator[tuple[int, int]]:
        for segment in self._index.segments:
            span = longest_held(*stretch, segment.array)
            if words_between(stretch.letters, *span) >= PASSAGE_WORDS:
                yield span
