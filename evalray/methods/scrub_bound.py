"""How much of the protected text a reply may hold, and whether a text holds more."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from evalray.blocklist import Quote, QuoteIndex
from evalray.blocklist.index import find_copies, find_passages

# The letters over which a near quote can spread one word: its own, and the widest gap after it.
LETTERS_A_WORD = 64


@dataclass(frozen=True, eq=False)
class Bound:
    indexes: Sequence[QuoteIndex]
    max_words: int
    max_near: int

    @property
    def reach(self) -> int:
        """So many letters hold any copy that is one word too long."""
        return LETTERS_A_WORD * (self.max_near + 1)

    def excess(self, texts: Iterable[str], leads: Sequence[str] = ()) -> str | None:
        """A stretch of one of the texts that is too long a copy, by itself or after a lead."""
        for text in texts:
            for lead in ("", *leads):
                if quote := self._excess_after(lead + text, len(lead)):
                    return text[max(quote.start - len(lead), 0) : quote.end - len(lead)]
        return None

    def _excess_after(self, text: str, start: int) -> Quote | None:
        """What ends before `start` is not the reply's doing."""
        longest, near = find_copies(self.indexes, text)
        found = []
        if longest and longest.words > self.max_words:
            found.append(longest)
            if longest.end <= start:
                found += [q for one in self.indexes for q in one.quotes(text, self.max_words + 1)]
        if near and near.words > self.max_near:
            found.append(near)
            if near.end <= start:
                found += find_passages(self.indexes, text, self.max_near + 1)[2]
        return next((quote for quote in found if quote.end > start), None)
