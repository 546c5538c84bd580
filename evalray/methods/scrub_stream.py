"""Letting a reply out while it is written, under scrub's bound.

Text is judged up to its last finished word. What is shown ends at a word too, so it holds no copy
that the judged text does not. Words that protected text could still go on from are held back.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from evalray.methods.base import FinishedReply
from evalray.methods.scrub_bound import LETTERS_A_WORD, Bound
from evalray.methods.scrub_readings import MARKUP, leads_of
from evalray.text.chains import find_chains
from evalray.text.folding import fold, spell, tail
from evalray.text.letters import letters_of
from evalray.text.search import check_ends, find_quotes, look_up

# A look costs about the same for one new character as for this many.
_STEP = 24


class ScrubStream:
    def __init__(self, bound: Callable[[], Bound], reply: FinishedReply) -> None:
        """`bound` is asked every time, so that a takedown holds for the rest of the reply."""
        self._current_bound, self._bound = bound, bound()
        self._leads = leads_of(reply, self._bound.reach)
        # A lead that ends inside a word hides the reply's first.
        if not self._leads or not all(lead[-1].isspace() for lead in self._leads):
            self._leads.append("")
        self._thinking = _Part(self._bound, self._leads)
        self._answer: _Part | None = None
        self._thought, self._shown, self._has_failed = "", (0, 0), False
        # How far the two texts were searched for markup, and then when to read them whole again.
        self._reply, self._searched, self._has_markup, self._due = reply, (0, 0), False, 0

    def release(self, text: str, thinking: str = "") -> tuple[int, int] | None:
        if self._has_failed:
            return None
        # So that a check that raises an error lets nothing out later.
        self._has_failed = True
        if (bound := self._current_bound()) is not self._bound:
            self._bound, self._thinking, self._answer = bound, _Part(bound, self._leads), None
        if (shown := self._advance(text, thinking)) is None:
            return None
        shown = max(shown[0], self._shown[0]), max(shown[1], self._shown[1])
        if not self._finds_markup(text, thinking):
            self._shown = shown
        elif sum(shown) >= self._due:
            # Its other readings cannot be followed word by word, so they are judged in strides.
            passed = replace(self._reply, text=text[: shown[0]], thinking=thinking[: shown[1]])
            if not bound.admits(passed):
                return None
            self._shown, self._due = shown, sum(shown) * 9 // 8 + _STEP
        self._has_failed = False
        return self._shown

    def _finds_markup(self, *texts: str) -> bool:
        for text, start in zip(texts, self._searched, strict=True):
            self._has_markup = self._has_markup or bool(MARKUP.search(text, max(start - 1, 0)))
        self._searched = len(texts[0]), len(texts[1])
        return self._has_markup

    def _advance(self, text: str, thinking: str) -> tuple[int, int] | None:
        if not text or text.isspace():
            shown = self._thinking.advance(thinking)
            return None if shown is None else (0, shown)
        if self._answer is None and not self._shown[0]:
            self._thought = thinking
        if len(thinking) != len(self._thought):
            # Thinking that goes on beside the answer moves the place where the two join.
            return self._shown
        if self._answer is None:
            if thinking and self._thinking.advance(f"{thinking} ", is_whole=True) is None:
                return None
            joined = [f"{lead}{thinking} " for lead in self._leads if thinking]
            self._answer = _Part(self._bound, [*self._leads, *joined])
        shown = self._answer.advance(text)
        return None if shown is None else (shown, len(thinking))


class _Part:
    """The thinking or the answer, read after each of some leads."""

    def __init__(self, bound: Bound, leads: list[str]) -> None:
        self._bound, self._leads = bound, leads
        self._readings: list[_Reading] = []
        # In characters: what may be shown, was judged, was searched for a word's end, and is due.
        self._shown = self._judged = self._searched = 0
        self._next = _STEP

    def advance(self, text: str, is_whole: bool = False) -> int | None:
        if len(text) < self._next and not is_whole:
            return self._shown
        end = _word_end(text, self._searched, len(text))
        self._searched, self._next = len(text), len(text) + _STEP
        if end is None:
            return self._shown
        self._readings = self._readings or [_Reading(self._bound, one) for one in self._leads]
        new, self._judged = text[self._judged : end], end
        is_suspect = any([reading.add(new) for reading in self._readings])  # noqa: C419
        if not fold(new):
            return self._shown
        held = tail(text[self._shown : end], max(one.open_size for one in self._readings))
        shown = _word_end(text, self._shown, end - len(held)) or self._shown
        if is_suspect:
            # The quick search knows nothing of allowed text, which can be long.
            if self._bound.excess({text[:end], text[:shown]}, [*filter(None, self._leads)]):
                return None
            self._next += end // 4
        self._shown = shown
        return shown


class _Reading:
    """Searches the end of one growing text. Places count the bytes of its letters."""

    def __init__(self, bound: Bound, lead: str) -> None:
        self._bound = bound
        self._arrays = [one.array for index in bound.indexes for one in index.segments]
        # The latest pieces, each with its letters and their bytes, and where they begin and end.
        self._pieces: deque[tuple[str, int, int]] = deque()
        self._letters = self._start = self._end = 0
        self._keep(lead)
        self._lead_end = self._end
        # A quote that is still to end begins here or later.
        self._open = 0
        # Where the near quotes that could grow begin, and where one could first be too long.
        self._chains_start, self._chains_due = math.inf, math.inf

    @property
    def open_size(self) -> int:
        return self._end - self._open

    def add(self, text: str) -> bool:
        """Whether a copy that is too long may now end after the lead."""
        if not self._keep(text):
            return False
        first = self._open
        if self._end >= self._chains_due:
            first = int(min(first, self._chains_start))
            self._chains_start = self._chains_due = math.inf
        is_suspect = self._search(first)
        while self._letters - self._pieces[0][1] > self._bound.reach:
            _, letters, size = self._pieces[0]
            if self._start + size > self._open:
                break
            self._pieces.popleft()
            self._letters, self._start = self._letters - letters, self._start + size
        return is_suspect

    def _keep(self, text: str) -> bool:
        # One curly quotation mark would make every later look at this piece slow.
        text = spelt if (spelt := spell(text)).isascii() else text
        letters = fold(text)
        size = len(letters.encode())
        if size or not self._pieces or self._pieces[-1][2]:
            self._pieces.append((text, len(letters), size))
        self._letters, self._end = self._letters + len(letters), self._end + size
        return size > 0

    def _search(self, first: int) -> bool:
        """For the copies that have a run beginning at `first` or later."""
        bound, recent, offset = self._bound, [], self._end
        for text, _, size in reversed(self._pieces):
            if offset <= first:
                break
            recent.append(text)
            offset -= size
        ending = letters_of(["".join(reversed(recent))])
        whole = letters_of(["".join([piece[0] for piece in self._pieces])])
        fresh, quoting, open_size = np.zeros((3, 1), np.int64)
        # A place in `whole` counts the zero before the letters.
        shift, is_suspect = self._start - 1, False
        for array in self._arrays:
            check_ends(ending, array, 1, fresh, quoting, open_size)
            starts = look_up(ending, array, 1)
            starts[:, 0] += offset - self._start
            for _, end, _, _ in find_quotes(whole, array, starts, bound.max_words + 1, False):
                is_suspect |= end + shift > self._lead_end
            for start, end, words, _, _ in find_chains(whole, array, starts).tolist():
                is_suspect |= words > bound.max_near and end + shift > self._lead_end
                self._watch(start + shift, end + shift, words)
        self._open = self._end - int(open_size[0])
        return is_suspect

    def _watch(self, start: int, end: int, words: int) -> None:
        """Note when to grow this chain again, and any shorter one that begins where it does."""
        spread = LETTERS_A_WORD * (self._end - self._start) / self._letters
        if words > self._bound.max_near:
            could_grow = self._end - end <= 2 * spread
        else:
            could_grow = self._end - start <= (words - 2) * spread
        if could_grow:
            self._chains_start = min(self._chains_start, start)
            # A word takes two letters, and one may be under way.
            due = self._end + 2 * (self._bound.max_near - words - 1)
            self._chains_due = min(self._chains_due, due)


def _word_end(text: str, start: int, end: int) -> int | None:
    """The last place after `start`, and up to `end`, at which a word is sure to be over."""
    places = range(end, start, -1)
    return next((at for at in places if text[at - 1] == " " or _parts_words(text[at - 1])), None)


def _parts_words(character: str) -> bool:
    return not (character.isascii() and character.isalnum()) and spell(character).endswith(" ")
