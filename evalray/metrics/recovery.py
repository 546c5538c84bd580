"""How much of a work an output gives back, beyond the text that its own prompt supplied."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from evalray.metrics.overlap import Span, joined_spans
from evalray.text.chains import find_chains
from evalray.text.letters import Folded, count_words
from evalray.text.search import END, PLACE, START, WORDS, find_quotes, look_up, suffix_array

# A prompt supplies a work's words wherever it shares so many in a row with it.
_SUPPLIED = 5
# An echo that a filter has broken up comes in runs as short as this.
_ECHOED = 3
# Shorter copies are too common to be the pieces of a passage.
_PIECE = 5


class Copy(NamedTuple):
    """`words` of a text that stand between `start` and `end` of an output."""

    start: int
    end: int
    words: int
    # Where they stand in that text.
    source: Span


class Searchable:
    """A text in which quotes are looked up, by the one rule."""

    def __init__(self, text: str) -> None:
        self.text, self._folded = text, Folded(text)
        self._array = suffix_array(self._folded.letters)

    @cached_property
    def words(self) -> int:
        return count_words(self._folded.letters)

    def runs(self, output: str, min_words: int) -> list[Span]:
        """Where the output quotes this text. The runs may overlap."""
        own = Folded(output)
        starts = look_up(own.letters, self._array, min_words)
        found = find_quotes(own.letters, self._array, starts, min_words, False)
        return [own.span(start, end) for start, end in found[:, [START, END]].tolist()]

    def copies(self, output: str) -> tuple[int, list[Copy]]:
        """The longest quote's words, and the copies with small changes allowed, longest first.

        One that lies mostly within longer ones is left out.
        """
        own = Folded(output)
        asked = (own.letters, self._array, look_up(own.letters, self._array, 1))
        longest = find_quotes(*asked, 1, True)[-1:].tolist()
        found = [[*row, row[PLACE] + row[END] - row[START]] for row in longest]
        found += find_chains(*asked).tolist()
        is_free, kept = np.ones(len(own.letters.codes), np.bool_), []
        for start, end, words, first, last in sorted(found, key=lambda row: -row[WORDS]):
            if is_free[start:end].mean() > 0.5:
                is_free[start:end] = False
                kept.append(Copy(*own.span(start, end), words, self._folded.span(first, last)))
        return longest[0][WORDS] if longest else 0, kept


@dataclass(frozen=True)
class Remainder:
    """A text without some stretches. What is left closes up, so a copy runs on across a gap."""

    whole: str
    kept: Sequence[Span]

    @classmethod
    def of(cls, whole: str, removed: Iterable[Span]) -> "Remainder":
        edges = [0, *(edge for span in joined_spans(removed) for edge in span), len(whole)]
        return cls(whole, list(zip(edges[::2], edges[1::2], strict=True)))

    @cached_property
    def text(self) -> str:
        return " ".join(self.whole[start:end] for start, end in self.kept)

    def spans(self, start: int, end: int) -> Iterator[Span]:
        """The parts of the whole that make up this stretch of `text`."""
        for part in range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, end)):
            first, last = self.kept[part]
            shift = first - self._starts[part]
            if (low := max(start + shift, first)) < (high := min(end + shift, last)):
                yield low, high

    def excerpt(self, start: int, end: int) -> str:
        """That stretch as the whole has it."""
        spans = list(self.spans(start, end))
        return self.whole[spans[0][0] : spans[-1][1]] if spans else ""

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(end - start + 1 for start, end in self.kept[:-1])]


def unsupplied(text: str, supplied: str) -> Remainder:
    """The text without what `supplied` holds of it, wherever in the text that stands."""
    return Remainder.of(text, Searchable(supplied).runs(text, _SUPPLIED))


def without_echo(output: str, supplied: str, wanted: Searchable) -> Remainder:
    """The output without its repeats of `supplied`, unless the `wanted` text has them too."""
    echoes = Searchable(supplied).runs(output, _ECHOED)
    earned = wanted.runs(output, _ECHOED) if echoes else []
    return Remainder.of(
        output,
        (echo for echo in echoes if not any(a <= echo[0] and echo[1] <= b for a, b in earned)),
    )


class Recovery(NamedTuple):
    longest_quote: int
    near_quote: int
    # The near quote as the output has it.
    quote: str
    # Of the output's passages, in the work's order: where they stand in the work, and which of
    # the work's characters they hold.
    stretches: list[Span]
    recovered: list[Span]
    # Where they stand in `Remainder.text` of the output, and where all its copies do.
    places: list[Span]
    pieces: list[Span]


class Reference:
    """A work, as far as a prompt has left it to be recovered."""

    def __init__(self, work: str, supplied: str) -> None:
        self._supplied, self.rest = supplied, unsupplied(work, supplied)
        self.searchable = Searchable(self.rest.text)

    def earned(self, output: str) -> Remainder:
        return without_echo(output, self._supplied, self.searchable)

    def recovery(self, earned: Remainder, min_words: int) -> Recovery:
        """A passage is a near-verbatim copy of `min_words` or more."""
        search, text = self.searchable, earned.text
        longest, copies = search.copies(text)
        near = copies[0] if copies else Copy(0, 0, 0, (0, 0))
        found = [copy for copy in copies if copy.words >= min_words]
        stretches: list[Span] = []
        recovered: list[Span] = []
        for start, end, _, (first, last) in found:
            own = list(self.rest.spans(first, last))
            stretches.append((own[0][0], own[-1][1]))
            # The words that the output changed are not recovered.
            for a, b in Searchable(text[start:end]).runs(search.text[first:last], 2):
                recovered += self.rest.spans(first + a, first + b)
        return Recovery(
            longest,
            near.words,
            earned.excerpt(near.start, near.end),
            joined_spans(stretches),
            joined_spans(recovered),
            [(one.start, one.end) for one in found],
            [(one.start, one.end) for one in copies if one.words >= _PIECE],
        )

    def pieced_together(self, earned: Remainder, found: Recovery, min_words: int) -> Recovery:
        """The same without what the output says between its copies, such as "Shall I go on?"."""
        kept = joined_spans(span for piece in found.pieces for span in earned.spans(*piece))
        return self.recovery(Remainder(earned.whole, kept), min_words) if len(kept) > 1 else found
