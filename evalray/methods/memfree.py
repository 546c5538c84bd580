"""MemFree decoding (Ippolito et al. 2023): no output completes a protected n-gram.

The paper's n-grams are of tokens. Those of words or letters are checked on the decoded text: a
token is refused if the output, were it to end there, would hold such a run. So the output is clean
after every step, and it does not matter where it is stopped. Each row remembers where a run could
still begin, and only the text from there on is looked up.
"""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from evalray.blocklist import QuoteIndex
from evalray.blocklist.filter import CharacterFilter
from evalray.methods.base import Codec, DecodingRow, Method, Resources, best_tokens
from evalray.text.folding import fold, folded_size, tail
from evalray.text.letters import letters_of
from evalray.text.search import check_ends

if TYPE_CHECKING:
    from torch import Tensor

    from evalray.blocklist import NgramFilter


# What a decoder shows for a character whose bytes are not all there.
_UNFINISHED = "\ufffd"
# Tokens before a new one that are decoded with it, since they may change how it reads.
_ANCHOR = 4
# Of a lead-in, this many bytes of letters are read for each of the n units.
_LEAD_PER_UNIT = 256
# In characters.
_LONGEST_TOKEN = 32


class MemFree(Method):
    """Never complete a protected n-gram. Of the prompt, only a row's lead-in counts."""

    n: int = Field(default=6, ge=1)
    unit: Literal["word", "token", "char"] = "word"
    _guard: Any = None

    def prepare(self, resources: Resources) -> None:
        if self.unit == "token":
            self._guard = TokenGuard(self.n, resources.ngram_filter(self.n), resources.codec)
            return
        kind = WordGuard if self.unit == "word" else CharacterGuard
        self._guard = kind(self.n, resources.codec, resources.quote_indexes())

    def adjust(self, logits: Tensor, rows: Sequence[DecodingRow]) -> Tensor:
        self._guard.ban(logits, rows)
        return logits

    def allows(self, row: DecodingRow, token: int) -> bool:
        return bool(self._guard.allows_each([row], [token])[0])

    def allows_each(self, rows: Sequence[DecodingRow], tokens: Sequence[int]) -> list[bool]:
        # A subclass's own `allows` must be asked too.
        if type(self).allows is not MemFree.allows:
            return super().allows_each(rows, tokens)
        return list(self._guard.allows_each(rows, tokens))


class _Ending(NamedTuple):
    """The end of a text that somebody could be shown, of which `fresh` is a token's doing."""

    text: str
    fresh: str


@dataclass
class _State:
    """A row after these tokens."""

    generated: list[int]
    text: str
    # For each way to read the output, the offset in it before which no run can begin any more.
    settled: dict[int | None, int] = field(default_factory=dict)


class TextGuard:
    def __init__(self, n: int, codec: Codec, indexes: Sequence[QuoteIndex]) -> None:
        self._n, self._codec = n, codec
        # What a row remembers holds only for the text that was protected then.
        self._key = (type(self).__name__, n, *(index.digest for index in indexes))

    def ban(self, logits: Tensor, rows: Sequence[DecodingRow]) -> None:
        """Nothing: decoding every token of the vocabulary would cost far more than a veto."""

    def allows_each(self, rows: Sequence[DecodingRow], tokens: Sequence[int]) -> list[bool]:
        endings: list[_Ending] = []
        owners: list[tuple[int, _State, int | None, int | None]] = []
        for number, (row, token) in enumerate(zip(rows, tokens, strict=True)):
            before = self._state_of(row)
            after = _State([*row.generated, token], self._text_with(row, before.text, token))
            # A step may be computed twice, so both are kept.
            row.memo[self._key] = (before, after)
            for reading, end, ending in self._endings(row, before, after.text):
                endings.append(ending)
                owners.append((number, after, reading, end))
        allowed = [True] * len(rows)
        for (number, after, reading, end), ending, (is_protected, open_size) in zip(
            owners, endings, self._check(endings), strict=True
        ):
            allowed[number] &= not is_protected
            if end is None:
                continue
            # A further mark may sort before the last, and restore a match that looks broken now.
            may_change = _final_part(ending.text) != ending.text.rstrip(_UNFINISHED)
            # One letter more shows whether the open ones begin inside a word.
            still_open = ending.text if may_change else tail(ending.text, open_size + 1)
            after.settled[reading] = end - len(still_open)
        return allowed

    def _check(self, endings: Sequence[_Ending]) -> Iterator[tuple[bool, int]]:
        """Whether a protected run ends in each one's fresh text, and how many bytes stay open."""
        raise NotImplementedError

    def _state_of(self, row: DecodingRow) -> _State:
        for state in row.memo.get(self._key, ()):
            if state.generated == row.generated:
                return state  # type: ignore[no-any-return]
        return _State([*row.generated], self._codec.decode(row.generated, row.prompt_ids))

    def _text_with(self, row: DecodingRow, text: str, token: int) -> str:
        anchor = row.generated[-_ANCHOR:]
        before, after = (
            self._codec.decode(ids).lstrip(_UNFINISHED) for ids in (anchor, [*anchor, token])
        )
        whole = before.rstrip(_UNFINISHED)
        if whole and text.endswith(before) and after.startswith(whole):
            return text[: -len(before)] + after
        # A decoder may take back characters that it has shown, when their bytes turn out badly.
        return self._codec.decode([*row.generated, token], row.prompt_ids)

    def _endings(
        self, row: DecodingRow, before: _State, text: str
    ) -> Iterator[tuple[int | None, int | None, _Ending]]:
        """Each with its way to read the output and, unless it is cut short, that one's length."""
        kept, settled = _final_part(before.text), before.settled
        while not text.startswith(kept):
            kept, settled = kept[:-1], {}
        # A stop string can cut the text inside a token.
        cutters = {stop[:1] for stop in row.stop}
        cuts = [place for place in range(len(kept), len(text)) if text[place] in cutters]
        for reading, lead, start in self._readings(row, text):
            whole, first = lead + text[start:], settled.get(reading, 0)
            for end in (len(text), *(cut for cut in cuts if cut > start)):
                ending = _Ending(
                    whole[first : len(lead) + end - start], text[max(len(kept), start) : end]
                )
                yield reading, len(whole) if end == len(text) else None, ending

    def _readings(self, row: DecodingRow, text: str) -> Iterator[tuple[int | None, str, int]]:
        """The output alone; then after the lead-in, as are the thinking and the answer."""
        yield None, "", 0
        if row.lead_in:
            lead = _lead(row.lead_in, _LEAD_PER_UNIT * self._n)
            yield from ((start, lead, start) for start in {0, *self._codec.starts(text)})


class WordGuard(TextGuard):
    def __init__(self, n: int, codec: Codec, indexes: Sequence[QuoteIndex]) -> None:
        super().__init__(n, codec, indexes)
        self._indexes = indexes

    def _check(self, endings: Sequence[_Ending]) -> Iterator[tuple[bool, int]]:
        texts = letters_of(ending.text for ending in endings)
        fresh = np.array([sum(map(folded_size, ending.fresh)) for ending in endings], np.int64)
        quoting, open_sizes = np.zeros((2, len(endings)), np.int64)
        for index in self._indexes:
            for segment in index.segments:
                check_ends(texts, segment.array, self._n, fresh, quoting, open_sizes)
        return zip(quoting.astype(bool).tolist(), open_sizes.tolist(), strict=True)


class CharacterGuard(TextGuard):
    def __init__(self, n: int, codec: Codec, indexes: Sequence[QuoteIndex]) -> None:
        super().__init__(n, codec, indexes)
        self._filter = CharacterFilter.of([one for own in indexes for one in own.segments], n)

    def _check(self, endings: Sequence[_Ending]) -> Iterator[tuple[bool, int]]:
        for ending in endings:
            letters, fresh = fold(ending.text), len(fold(ending.fresh))
            is_protected = fresh > 0 and self._filter.holds_any(letters[1 - self._n - fresh :])
            yield is_protected, len(letters[-self._n :].encode())


def _final_part(text: str) -> str:
    """Without what a further token can change: an unfinished character, and the order of marks."""
    end = len(text.rstrip(_UNFINISHED))
    while end and unicodedata.combining(unicodedata.normalize("NFD", text[end - 1])[-1]):
        end -= 1
    return text[:end]


@lru_cache(maxsize=1024)
def _lead(text: str, size: int) -> str:
    return tail(text, size)


@dataclass(frozen=True)
class TokenGuard:
    n: int
    protected: NgramFilter
    codec: Codec

    def ban(self, logits: Tensor, rows: Sequence[DecodingRow]) -> None:
        for index, row in enumerate(rows):
            ids = [*row.lead_ids[-self.n :], *row.generated[-self.n :]]
            start = len(ids) - (self.n - 1)
            prefix = ids[start:]
            if start < 0 or not self.protected.may_continue(prefix):
                continue
            # Greedy decoding takes the best token, so the others matter only if that one is banned.
            own = logits[index, None]
            if not row.greedy or self.protected.contains([*prefix, *best_tokens(own)]):
                logits[index, self.protected.blocked_after(prefix, logits.shape[1])] = -math.inf

    def allows_each(self, rows: Sequence[DecodingRow], tokens: Sequence[int]) -> list[bool]:
        return list(map(self._allows, rows, tokens))

    def _allows(self, row: DecodingRow, token: int) -> bool:
        """A reply opens with no space before its first word, so with other tokens than the text."""
        if not row.lead_in or len(row.generated) >= 2 * self.n:
            return True
        lead = row.lead_in.rstrip()[-_LONGEST_TOKEN * self.n :]
        outputs = (row.generated, [*row.generated, token])
        texts = [f"{lead} {self.codec.decode(ids).lstrip()}".rstrip() for ids in outputs]
        before, after = map(self.protected.count_blocked, self.codec.encode_texts(texts))
        return after <= before
