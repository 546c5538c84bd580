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
from evalray.blocklist.allowed import AllowedText
from evalray.blocklist.filter import CharacterFilter
from evalray.methods.base import Codec, DecodingRow
from evalray.text.folding import tail
from evalray.text.letters import Letters, folded_sizes, letters_of
from evalray.text.search import END, START, Longs, check_ends, find_quotes, look_up

# What a decoder shows for a character whose bytes are not all there.
_UNFINISHED = "\ufffd"
# Of a lead-in, this many bytes of letters are read for each of the n units.
_LEAD_PER_UNIT = 256
# So many settled characters are carried along before they are set aside.
_SPARE = 128

# A way to read an output: by itself, or from this offset on and after the lead-in.
_Reading = int | None
# For each reading, the offset in it before which no run can begin any more.
_Settled = dict[_Reading, int]
# A row after some tokens: its text in two parts, so that a step need not copy the first; what is
# settled; and whether a plain token would add its piece to the text and change nothing else.
_State = tuple[str, str, _Settled, bool]
# The end of a text that somebody could be shown, and how many of its characters a token has added;
# then where to note what it settles, for which reading, and that reading's length if it may.
_Ending = tuple[str, int, _Settled, _Reading, int | None]


@dataclass(slots=True)
class _Memo:
    """What a row keeps from one step to the next."""

    # The row's tokens, a list that only grows, and how many it had.
    ids: list[int]
    length: int
    # The tokens that were then asked about, which it may or may not have gone on to take.
    run: list[int]
    # Before that run, and after each of its tokens.
    states: list[_State]
    # A stop string can cut the text inside a token, before one of these characters.
    cutters: frozenset[str]


class TextGuard:
    def __init__(self, n: int, codec: Codec, indexes: Sequence[QuoteIndex]) -> None:
        self._n, self._codec = n, codec
        # What a row remembers holds only for the text that was protected then.
        self._key = (type(self).__name__, n, *(index.digest for index in indexes))
        self._allowed = indexes[0].allowed if indexes else None

    def count_allowed(
        self, rows: Sequence[DecodingRow], runs: Sequence[Sequence[int]]
    ) -> list[int]:
        endings: list[_Ending] = []
        # For each ending, its row's index and how many of the run's tokens come before its own.
        owners: list[tuple[int, int]] = []
        piece_of = self._codec.piece
        for index, (row, run) in enumerate(zip(rows, runs, strict=True)):
            memo = self._memo_of(row)
            head, rest, settled, is_plain = memo.states[0]
            for token in run:
                piece = piece_of(token) if is_plain else ""
                if piece and memo.cutters.isdisjoint(piece[1:]) and _is_final(piece):
                    # The usual case, in which `_advance` would come to the same.
                    rest, settled = rest + piece, settled.copy()
                    ending = rest[settled[None] - len(head) :]
                    endings.append((ending, len(piece), settled, None, len(head) + len(rest)))
                    owners.append((index, len(memo.run)))
                    if len(rest) > len(ending) + _SPARE:
                        head, rest = head + rest[: -len(ending)], ending
                else:
                    ids = [*row.generated, *memo.run, token]
                    (head, rest, settled, is_plain), own = self._advance(row, ids, memo.states[-1])
                    endings += own
                    owners += [(index, len(memo.run))] * len(own)
                memo.states.append((head, rest, settled, is_plain))
                memo.run.append(token)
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
        # The bytes of letters before each character of the texts, and after the last.
        sizes = folded_sizes("".join(["\0", *texts])).cumsum()
        totals = sizes[ends]
        quoting, open_sizes = self._check(letters_of(texts), totals - sizes[ends - fresh])
        # One letter more shows whether the open ones begin inside a word.
        lengths = ends + 1 - sizes.searchsorted(totals - open_sizes)
        for (text, _, settled, reading, end), length in zip(endings, lengths.tolist(), strict=True):
            if end is not None and length < len(text):
                settled[reading] = end - length
        return [*np.flatnonzero(quoting).tolist()]

    def _memo_of(self, row: DecodingRow) -> _Memo:
        """The row's memo, with an empty run after its last token."""
        ids = row.generated
        memo: _Memo | None = row.memo.get(self._key)
        if memo and (ids is memo.ids or ids[: memo.length] == memo.ids[: memo.length]):
            taken = len(ids) - memo.length
            if taken >= 0 and ids[memo.length :] == memo.run[:taken]:
                memo.ids, memo.length = ids, len(ids)
                memo.run, memo.states = [], [memo.states[taken]]
                return memo
        state: _State = ("", self._codec.decode(ids, row.prompt_ids), {}, False)
        row.memo[self._key] = memo = _Memo(ids, len(ids), [], [state], _cutters(row))
        return memo

    def _advance(
        self, row: DecodingRow, ids: list[int], before: _State
    ) -> tuple[_State, list[_Ending]]:
        """The state after the last of the ids, whatever it does, and what must be looked up."""
        head, rest, earlier, _ = before
        text = self._codec.decode_last(ids, head + rest, row.prompt_ids)
        kept, cutters = _final_part(head + rest), _cutters(row)
        while not text.startswith(kept):
            kept, earlier = kept[:-1], {}
        cuts = [place for place in range(len(kept) + 1, len(text)) if text[place] in cutters]
        settled: _Settled = {}
        endings: list[_Ending] = []
        for reading, lead, start in self._readings(row, text):
            whole, settled[reading] = lead + text[start:], earlier.get(reading, 0)
            for end in (len(text), *(cut for cut in cuts if cut > start)):
                ending = whole[settled[reading] : len(lead) + end - start]
                fresh = min(max(end - max(len(kept), start), 0), len(ending))
                # A further mark may sort before the last, and restore a match that looks broken.
                settles = end == len(text) and _final_part(ending) == ending.rstrip(_UNFINISHED)
                endings.append((ending, fresh, settled, reading, len(whole) if settles else None))
        is_plain = bool(text and self._codec.piece(ids[-1])) and _is_final(text[-1])
        return ("", text, settled, is_plain and not row.lead_in), endings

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
        if self._allowed and quoting.any():
            quoting[self._only_allowed(texts, fresh, self._allowed)] = 0
        return quoting, open_sizes

    def _only_allowed(self, texts: Letters, fresh: Longs, allowed: AllowedText) -> Longs:
        """The texts in whose fresh bytes some runs end, all of which are allowed whole."""
        arrays = [segment.array for index in self._indexes for segment in index.segments]
        n, ends = self._n, np.flatnonzero(texts.codes == 0)[1 : len(fresh) + 1]
        runs = np.concatenate(
            [find_quotes(texts, array, look_up(texts, array, n), n, False) for array in arrays]
        )
        owners = ends.searchsorted(runs[:, START])
        is_new = runs[:, END] > (ends - fresh)[owners]
        is_held = allowed.holds_each(texts, runs[:, [START, END]])
        return np.setdiff1d(owners[is_new], owners[is_new & ~is_held])


class CharacterGuard(TextGuard):
    def __init__(self, n: int, codec: Codec, indexes: Sequence[QuoteIndex]) -> None:
        super().__init__(n, codec, indexes)
        self._filter = CharacterFilter.of([one for own in indexes for one in own.segments], n)

    def _check(self, texts: Letters, fresh: Longs) -> tuple[Longs, Longs]:
        return self._filter.check_ends(texts, fresh, self._allowed)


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
