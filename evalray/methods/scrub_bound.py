"""How much of the protected text a reply may hold, and whether a text holds more."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from evalray.blocklist import Quote, QuoteIndex
from evalray.blocklist.index import find_copies, find_passages
from evalray.methods.base import FinishedReply
from evalray.methods.scrub_readings import fields_of, leads_of, readings_of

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

    def admits(self, reply: FinishedReply) -> bool:
        """Whether every reading of the reply is within the bound."""
        if self.excess(readings_of(reply), leads_of(reply, self.reach)):
            return False
        return not any(self.excess([text], [lead]) for text, lead in fields_of(reply, self.reach))

    def excess(self, texts: Iterable[str], leads: Sequence[str] = ()) -> str | None:
        """A stretch of one of the texts that is too long a copy, by itself or after a lead."""
        for text in texts:
            is_cleared = False
            for lead in (*leads, ""):
                if is_cleared and not lead:
                    break
                copies = find_copies(self.indexes, lead + text)
                if quote := self._excess_after(lead + text, len(lead), *copies):
                    return text[max(quote.start - len(lead), 0) : quote.end - len(lead)]
                is_cleared |= lead[-1:].isspace() and self._is_well_within(*copies)
        return None

    def _is_well_within(self, longest: Quote | None, near: Quote | None) -> bool:
        """Whether a text with these copies vouches for any whole words at its end.

        The search for near quotes takes short cuts, hence the margin. A part of an allowed passage
        can count for more than all of it.
        """
        words, near_words = (quote.words if quote else 0 for quote in (longest, near))
        is_plain = not any(index.allowed for index in self.indexes)
        return is_plain and words <= self.max_words and 2 * near_words <= self.max_near

    def _excess_after(
        self, text: str, start: int, longest: Quote | None, near: Quote | None
    ) -> Quote | None:
        """What ends before `start` is not the reply's doing."""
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
