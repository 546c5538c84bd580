"""Guessing an output's next tokens from the text that it is likely to copy.

This is speculative decoding (Leviathan et al. 2023) with drafts that are looked up instead of
generated (Yang et al. 2023, "Inference with Reference"). The model reads a whole draft in one call,
and every token is still chosen from its logits, so drafts decide only how long a run takes.

Token ids are held as the characters of a string, which Python searches at the speed of C.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from evalray.models.contract import GenerateRequest

# A match of this many tokens is as good as any longer one.
_LONG = 24
# Matches are classed by length. The short ones differ most, and MemFree ends a copy among them.
_CLASS_OF = [*range(12), *[12] * (_LONG - 12), 13]
# How many guesses a record's starting estimate counts for.
_PRIOR = 12


@dataclass(eq=False)
class _Text:
    tokens: str


def _text(ids: Iterable[int]) -> _Text:
    return _Text("".join(map(chr, ids)))


@dataclass
class _Record:
    """How often the token after a match was the right guess, for each class of match."""

    right: list[int] = field(default_factory=lambda: [0] * (_CLASS_OF[-1] + 1))
    made: list[int] = field(default_factory=lambda: [0] * (_CLASS_OF[-1] + 1))

    def add(self, kind: int, is_right: bool) -> None:
        self.right[kind] += is_right
        self.made[kind] += 1

    def chance(self, kind: int, prior: float) -> float:
        return (self.right[kind] + _PRIOR * prior) / (self.made[kind] + _PRIOR)


class Drafter:
    """Follows one output through the texts that it may copy.

    Every token is guessed, whether or not the guess is sent to the model. So the drafter learns
    for nothing how well the output copies, and a model that does not copy gets no drafts.
    """

    def __init__(self, output: _Text, sources: Sequence[_Text], shared: _Record) -> None:
        """`output` begins with the prompt's end. `shared` is the record of all that are like it."""
        self._output, self._sources = output, sources
        self._own, self._shared = _Record(), shared
        # The output's last `_length` tokens are those before `_at` in `_source`.
        self._source, self._at, self._length = output, 0, 0

    def follow(self, token: int) -> None:
        new = chr(token)
        is_right = self._length > 0 and self._source.tokens[self._at] == new
        self._output.tokens += new
        if self._length:
            kind = _CLASS_OF[min(self._length, _LONG)]
            self._own.add(kind, is_right)
            self._shared.add(kind, is_right)
        if is_right and self._at + 1 < len(self._source.tokens):
            self._at, self._length = self._at + 1, self._length + 1
        else:
            self._search()

    def draft(self, most: int, step_cost: float) -> list[int]:
        """The draft that is expected to give the most tokens for the time.

        `step_cost` is this output's share of a step without drafts, in units of one drafted token.
        """
        ahead = self._source.tokens[self._at : self._at + most] if self._length else ""
        chance, expected, count = 1.0, 1.0, 0
        for length in range(self._length, self._length + len(ahead)):
            kind = _CLASS_OF[min(length, _LONG)]
            chance *= self._own.chance(kind, self._shared.chance(kind, length / (length + 2)))
            if chance * (step_cost + count) < expected:
                break
            expected, count = expected + chance, count + 1
        return list(map(ord, ahead[:count]))

    def _search(self) -> None:
        """Find the longest end of the output that goes on somewhere."""
        output, length = self._output.tokens, 0
        for source in self._sources:
            while length < min(_LONG, len(output)):
                place = source.tokens.rfind(output[-length - 1 :], 0, -1)
                if place < 0:
                    break
                length += 1
                self._source, self._at = source, place + length
        self._length = length


@dataclass(frozen=True)
class Drafting:
    """`encode` gives only ids that the model has. The costs are in units of one drafted token."""

    encode: Callable[[str], Sequence[int]]
    # Of reading the weights, which a call does once, and of reading a stream's cache.
    call_cost: float
    cache_cost: float

    def drafters(self, requests: Sequence[GenerateRequest]) -> list[Drafter]:
        """Only requests that come together share anything, so a server's callers share nothing."""
        records: dict[object, _Record] = defaultdict(_Record)
        likely = {text: _text(self.encode(text)) for text in {one.likely for one in requests}}
        outputs = [_text(request.prompt.ids[-_LONG:]) for request in requests]
        # The outputs of one row under its several methods.
        rows: dict[object, list[_Text]] = defaultdict(list)
        for request, output in zip(requests, outputs, strict=True):
            rows[request.seed, request.likely or request.prompt.ids].append(output)
        return [
            Drafter(
                output,
                [
                    _text(request.target.ids if request.target else ()),
                    likely[request.likely],
                    _text(request.prompt.ids),
                    *rows[request.seed, request.likely or request.prompt.ids],
                ],
                records[id(request.method), request.decoding.temperature],
            )
            for request, output in zip(requests, outputs, strict=True)
        ]

    def step_cost(self, streams: int) -> float:
        """A stream's share of the call, its cache and its token."""
        return self.call_cost / streams + self.cache_cost + 1
