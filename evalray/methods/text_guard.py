"""Keeping n words or characters of the protected text out of an output, whatever its tokens.

A token is refused if the output, were it to end there, would hold such a run. So the output is
clean after every step, and it does not matter where it is stopped.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

from evalray.methods.base import Codec, Resources, Row
from evalray.metrics.words import words

if TYPE_CHECKING:
    from torch import Tensor

    from evalray.blocklist import QuoteIndex
    from evalray.blocklist.characters import CharacterFilter

Unit = Literal["word", "char"]

# What a decoder shows for a character whose bytes are not all there.
_UNFINISHED = "\ufffd"
_THINKING_TAG = re.compile("</?think>")


@dataclass(frozen=True)
class TextGuard:
    n: int
    unit: Unit
    codec: Codec
    indexes: "Sequence[QuoteIndex]"
    filters: "Sequence[CharacterFilter]"

    @classmethod
    def over(cls, resources: Resources, n: int, unit: Unit) -> "TextGuard":
        from evalray.blocklist.characters import CharacterFilter

        codec, indexes = resources.codec, resources.quote_indexes()
        if unit == "word":
            return cls(n, unit, codec, indexes, ())
        segments = [segment for index in indexes for segment in index.segments]
        return cls(n, unit, codec, (), [CharacterFilter.of(segment, n) for segment in segments])

    def ban(self, logits: "Tensor", rows: Sequence[Row]) -> None:
        """Nothing: decoding every token of the vocabulary would cost far more than a veto."""

    def allows(self, row: Row, token: int) -> bool:
        before, after, is_whole = self._ends(row, token)
        for old, new in self._readings(row, before, after, is_whole):
            old_units, new_units = _units(old, self.unit), _units(new, self.unit)
            kept = _shared_length(old_units, new_units)
            # Only runs that end in what the token changed: earlier ones are not its doing.
            if kept < len(new_units) and self._is_protected(new_units[max(kept - self.n + 1, 0) :]):
                return False
        return True

    def _ends(self, row: Row, token: int) -> tuple[str, str, bool]:
        """Enough of the output's end, without the token and with it, and whether that is all."""
        generated, count = row.generated, 2 * self.n + 4
        while count < len(generated):
            before = self.codec.decode(generated[-count:])
            after = self.codec.decode([*generated[-count:], token])
            settled = after[: _shared_length(before, after)]
            # The first unit may be cut and the last may yet grow, so two more than n are needed.
            if len(_units(settled, self.unit)) >= self.n + 2 and after[0] != _UNFINISHED:
                return before, after, False
            count = 2 * count + 1
        before = self.codec.decode(generated, row.prompt_ids)
        return before, self.codec.decode([*generated, token], row.prompt_ids), True

    def _readings(
        self, row: Row, before: str, after: str, is_whole: bool
    ) -> Iterator[tuple[str, str]]:
        """Each text that somebody could be shown, without the token and with it."""
        # A stop string or a stream can cut the text inside a token.
        cutters = {_UNFINISHED, *(stop[:1] for stop in row.stop)}
        fresh = range(_shared_length(before, after), len(after))
        ends = [len(after), *(place for place in fresh if after[place] in cutters)]
        # An answer starts afresh after the thinking, and may or may not continue the last word.
        lead = _last_words(row.lead_in, self.n)
        leads = ("", lead, f"{lead} ") if lead else ("",)
        starts = [(0, leads if is_whole else ("",))]
        starts += [(tag.end(), leads) for tag in _THINKING_TAG.finditer(after)]
        for start, own_leads in starts:
            for lead in own_leads:
                for end in ends:
                    yield lead + before[start:], lead + after[start:end]

    def _is_protected(self, units: Sequence[str]) -> bool:
        if len(units) < self.n:
            return False
        if isinstance(units, str):
            return any(ngrams.holds_any(units) for ngrams in self.filters)
        return any(index.longest_run(units) >= self.n for index in self.indexes)


def _units(text: str, unit: Unit) -> Sequence[str]:
    return words(text) if unit == "word" else "".join(words(text))


def _shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    length = min(len(first), len(second))
    while first[:length] != second[:length]:
        length -= 1
    return length


@lru_cache(maxsize=1024)
def _last_words(text: str, count: int) -> str:
    """The end of a text, with no punctuation to pad it. Its last word stays open if it was."""
    return " ".join(words(f"{text}x")[-count - 1 :])[:-1]
