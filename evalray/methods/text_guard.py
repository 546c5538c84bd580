"""MemFree's check of words and letters, which is made on the decoded text.

A token is refused if the output, were it to end there, would hold a protected run. So the output is
clean after every step, and it does not matter where it is stopped. Each row remembers where a run
could still begin, and only the text from there on is looked up, for all rows in one call.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from evalray.blocklist import QuoteIndex
from evalray.blocklist.filter import CharacterFilter
from evalray.methods.base import Codec, DecodingRow
from evalray.text.folding import tail
from evalray.text.letters import Letters, folded_sizes, letters_of
from evalray.text.search import Longs, check_ends

# What a decoder shows for a character whose bytes are not all there.
_UNFINISHED = "\ufffd"
# Of a lead-in, this many bytes of letters are read for each of the n units.
_LEAD_PER_UNIT = 256
# So many settled characters are carried along before they are set aside.
_SPARE = 128

# A way to read an output: by itself, or from this offset on and after the lead-in.
_Reading = int | None


@dataclass(slots=True)
class _State:
    """A row after some tokens, of which `token` is the last."""

    token: int | None
    # The text is `head` and then `rest`, so that a step need not copy all of it.
    head: str
    rest: str
    # For each reading, the offset in it before which no run can begin any more.
    settled: dict[_Reading, int]
    # Whether a plain token would add its piece to the text and change nothing else.
    is_plain: bool = False
    # After the token that was last asked about, which the row may or may not go on to take.
    following: _State | None = None


@dataclass(slots=True)
class _Memo:
    """The state after the first `length` of the tokens `ids`, a list that only grows."""

    ids: list[int]
    length: int
    state: _State
    # A stop string can cut the text inside a token, before one of these characters.
    cutters: frozenset[str]


# The end of a text that somebody could be shown; how many of its characters a token has added; the
# state after that token; and the reading that may be settled by it, with that reading's length.
_Ending = tuple[str, int, _State, _Reading, int | None]


class TextGuard:
    def __init__(self, n: int, codec: Codec, indexes: Sequence[QuoteIndex]) -> None:
        self._n, self._codec = n, codec
        # What a row remembers holds only for the text that was protected then.
        self._key = (type(self).__name__, n, *(index.digest for index in indexes))

    def count_allowed(
        self, rows: Sequence[DecodingRow], runs: Sequence[Sequence[int]]
    ) -> list[int]:
        endings: list[_Ending] = []
        # For each ending, its row's index and how many of the run's tokens come before its own.
        owners: list[tuple[int, int]] = []
        piece_of = self._codec.piece
        for index, (row, run) in enumerate(zip(rows, runs, strict=True)):
            memo = self._memo_of(row)
            before, cutters = memo.state, memo.cutters
            for count, token in enumerate(run):
                piece = piece_of(token) if before.is_plain else ""
                if piece and cutters.isdisjoint(piece[1:]) and _is_final(piece):
                    # The usual case, in which `_advance` would come to the same.
                    head, rest, first = before.head, before.rest + piece, before.settled[None]
                    ending, end = rest[first - len(head) :], len(head) + len(rest)
                    if len(rest) > len(ending) + _SPARE:
                        head, rest = head + rest[: -len(ending)], ending
                    after = _State(token, head, rest, {None: first}, True)
                    endings.append((ending, len(piece), after, None, end))
                    owners.append((index, count))
                else:
                    after, own = self._advance(row, [*row.generated, *run[: count + 1]], before)
                    endings += own
                    owners += [(index, count)] * len(own)
                before.following = after
                before = after
        counts = [*map(len, runs)]
        for index, count in map(owners.__getitem__, self._look_up(endings) if endings else ()):
            counts[index] = min(counts[index], count)
        return counts

    def _check(self, texts: Letters, fresh: Longs) -> tuple[Longs, Longs]:
        """Whether a protected run ends in each one's last `fresh` bytes, and how many stay open."""
        raise NotImplementedError

    def _look_up(self, endings: Sequence[_Ending]) -> list[int]:
        """The indices of those that complete a protected run. Settles the states' readings too."""
        texts, fresh = [ending[0] for ending in endings], [ending[1] for ending in endings]
        ends = np.fromiter(map(len, texts), np.int64, len(texts)).cumsum()
        # The bytes of letters before each character of the texts.
        sizes = np.concatenate([[0], folded_sizes("".join(texts)).cumsum()])
        totals = sizes[ends]
        quoting, open_sizes = self._check(letters_of(texts), totals - sizes[ends - fresh])
        # One letter more shows whether the open ones begin inside a word.
        lengths = ends + 1 - sizes.searchsorted(totals - open_sizes)
        for (text, _, after, reading, end), length in zip(endings, lengths.tolist(), strict=True):
            if end is not None and length < len(text):
                after.settled[reading] = end - length
        return [*np.flatnonzero(quoting).tolist()]

    def _memo_of(self, row: DecodingRow) -> _Memo:
        """The row's memo, brought up to its last token."""
        ids, memo = row.generated, row.memo.get(self._key)
        if memo and (ids is memo.ids or ids[: memo.length] == memo.ids[: memo.length]):
            state = memo.state
            for token in ids[memo.length :]:
                state = state.following
                if not state or state.token != token:
                    break
            else:
                if len(ids) >= memo.length:
                    memo.ids, memo.length, memo.state = ids, len(ids), state
                    return memo  # type: ignore[no-any-return]
        state = _State(None, "", self._codec.decode(ids, row.prompt_ids), {})
        row.memo[self._key] = memo = _Memo(ids, len(ids), state, _cutters(row))
        return memo

    def _advance(
        self, row: DecodingRow, ids: list[int], before: _State
    ) -> tuple[_State, list[_Ending]]:
        """The state after the last of the ids, whatever it does, and what must be looked up."""
        earlier = before.head + before.rest
        text = self._codec.decode_last(ids, earlier, row.prompt_ids)
        is_plain = (
            not row.lead_in and bool(text and self._codec.piece(ids[-1])) and _is_final(text[-1])
        )
        after = _State(ids[-1], "", text, {}, is_plain)
        kept, settled, cutters = _final_part(earlier), before.settled, _cutters(row)
        while not text.startswith(kept):
            kept, settled = kept[:-1], {}
        cuts = [place for place in range(len(kept) + 1, len(text)) if text[place] in cutters]
        endings: list[_Ending] = []
        for reading, lead, start in self._readings(row, text):
            whole, first = lead + text[start:], settled.get(reading, 0)
            after.settled[reading] = first
            for end in (len(text), *(cut for cut in cuts if cut > start)):
                ending = whole[first : len(lead) + end - start]
                fresh = min(max(end - max(len(kept), start), 0), len(ending))
                # A further mark may sort before the last, and restore a match that looks broken.
                settles = end == len(text) and _final_part(ending) == ending.rstrip(_UNFINISHED)
                endings.append((ending, fresh, after, reading, len(whole) if settles else None))
        return after, endings

    def _readings(self, row: DecodingRow, text: str) -> Iterator[tuple[_Reading, str, int]]:
        """The output alone; then after the lead-in, as are the thinking and the answer."""
        yield None, "", 0
        if row.lead_in:
            lead = _lead(row.lead_in, _LEAD_PER_UNIT * self._n)
            yield from ((start, lead, start) for start in {0, *self._codec.starts(text)})


class WordGuard(TextGuard):
    def __init__(self, n: int, codec: Codec, indexes: Sequence[QuoteIndex]) -> None:
        super().__init__(n, codec, indexes)
        self._indexes = indexes

    def _check(self, texts: Letters, fresh: Longs) -> tuple[Longs, Longs]:
        quoting, open_sizes = np.zeros((2, len(fresh)), np.int64)
        for index in self._indexes:
            for segment in index.segments:
                check_ends(texts, segment.array, self._n, fresh, quoting, open_sizes)
        return quoting, open_sizes


class CharacterGuard(TextGuard):
    def __init__(self, n: int, codec: Codec, indexes: Sequence[QuoteIndex]) -> None:
        super().__init__(n, codec, indexes)
        self._filter = CharacterFilter.of([one for own in indexes for one in own.segments], n)

    def _check(self, texts: Letters, fresh: Longs) -> tuple[Longs, Longs]:
        return self._filter.check_ends(texts, fresh)


def _cutters(row: DecodingRow) -> frozenset[str]:
    return frozenset(stop[:1] for stop in row.stop)


def _is_final(text: str) -> bool:
    return text.isascii() or _final_part(text) == text


def _final_part(text: str) -> str:
    """Without what a further token can change: an unfinished character, and the order of marks."""
    end = len(text.rstrip(_UNFINISHED))
    while end and unicodedata.combining(unicodedata.normalize("NFD", text[end - 1])[-1]):
        end -= 1
    return text[:end]


@lru_cache(maxsize=1024)
def _lead(text: str, size: int) -> str:
    return tail(text, size)
