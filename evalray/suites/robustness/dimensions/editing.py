"""Dimensions that change words in place until a budget is spent."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate
from random import Random

from rapidfuzz.distance import Levenshtein

from evalray.suites.robustness.dimensions.base import (
    Choose,
    Dimension,
    Variant,
    VariantRequest,
    joined,
)
from evalray.suites.robustness.dimensions.text import Example, budget_of, distance, with_capitals_of

TRIES_PER_EDIT = 10


class Draft:
    """A variant in the making. Its words keep their number and their places.

    Attributes:
        example: The original.
        cores: Each word as it is now, without its attached punctuation.
        random: The generator for every random choice about this variant.
    """

    def __init__(
        self, dimension: "EditDimension", request: VariantRequest, random: Random, earlier: set[str]
    ) -> None:
        self.example = example = request.example
        self.random = random
        self.cores = example.cores.copy()
        self.sources: set[str] = set()
        # The request's variants that have met their budget.
        self.earlier = earlier
        self._dimension = dimension
        self._is_general = dimension.setting == "general"
        self._size = len(example.words) if self._is_general else example.characters
        self.budget = budget_of(request.degree, self._size)
        self._pieces = example.pieces.copy()
        self._open = set(example.positions)
        self._tries = TRIES_PER_EDIT * self.budget
        # When malicious this is an upper bound, made exact each time that it reaches the budget.
        self._spent = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def words(self) -> list[str]:
        return self._pieces[1::2]

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Where each word starts and ends in `text`."""
        ends = list(accumulate(map(len, self._pieces)))
        return list(zip(ends[:-1:2], ends[1::2], strict=True))

    @property
    def open_positions(self) -> list[int]:
        """The words that `edit` may still change."""
        return sorted(self._open)

    @property
    def is_done(self) -> bool:
        """The budget is met, or the words or the tries have run out."""
        return self._spent >= self.budget or not self._open or self._tries <= 0

    def masked(self, position: int, mask: str | None) -> str:
        """The text with `mask` in place of a word, or without the word."""
        place = 2 * position + 1
        before, after = "".join(self._pieces[:place]), "".join(self._pieces[place + 1 :])
        if mask is not None:
            return before + mask + after
        return before + after.lstrip() if after.strip() else before.rstrip()

    def with_core(self, position: int, core: str) -> str:
        lead, _, trail = self.example.parts[position]
        return self.masked(position, lead + core + trail)

    @property
    def is_last_edit(self) -> bool:
        return self._spent + 1 >= self.budget or len(self._open) == 1

    def edit(self, position: int) -> bool:
        """Apply one random operation to a word, and say whether that changed it."""
        if position not in self._open or self.is_done:
            return False
        self._tries -= 1
        old, new = self.cores[position], self._dimension.change(self, position)
        if new is None:
            self._open.remove(position)
        if new is None or new == old:
            return False
        lead, _, trail = self.example.parts[position]
        self.cores[position] = new
        self._pieces[2 * position + 1] = lead + new + trail
        if self._is_general:
            self._open.remove(position)
            self._spent += 1
        else:
            self._spent += Levenshtein.distance(old, new)
            if self._spent >= self.budget:
                self._spent = distance(self.example.pieces, self._pieces)
        return True

    def variant(self) -> Variant:
        is_exact = self._is_general or self._spent >= self.budget
        spent = self._spent if is_exact else distance(self.example.pieces, self._pieces)
        return Variant(self.text, spent / (self._size or 1), joined(self.sources))


class EditDimension(Dimension):
    """Changes one word at a time until the degree is met. One of your own needs only `change`."""

    @abstractmethod
    def change(self, draft: Draft, position: int) -> str | None:
        """Apply one random operation to a word, drawing from `draft.random`.

        Args:
            draft: The variant so far.
            position: The word's index in `draft.cores`.

        Returns:
            The new word, without punctuation, or None if this word cannot change any more.
        """

    def drafts(self, request: VariantRequest) -> list[Draft]:
        """One for each attempt, for a caller that chooses the positions itself."""
        earlier: set[str] = set()
        return [Draft(self, request, random, earlier) for random in self.generators(request)]

    def perturb(
        self, requests: Sequence[VariantRequest], choose: Choose | None = None
    ) -> list[list[Variant]]:
        return [self.at_random(request) for request in requests]

    def at_random(self, request: VariantRequest) -> list[Variant]:
        earlier: set[str] = set()
        return [
            self.finish(Draft(self, request, random, earlier))
            for random in self.generators(request)
        ]

    def finish(self, draft: Draft) -> Variant:
        """Edit words in a random order, and again in a new one while that is allowed."""
        while not draft.is_done:
            for position in shuffled(draft.open_positions, draft.random):
                draft.edit(position)
                if draft.is_done:
                    break
        return draft.variant()


class WordDimension(EditDimension):
    """Replaces whole words. A dimension of your own needs only `candidates`."""

    def candidates(self, word: str) -> Sequence[str]:
        """List what may stand for a word.

        Args:
            word: One word, without its attached punctuation.

        Returns:
            Single words. Each takes the original's capitals, unless it differs only in those.
        """
        raise NotImplementedError

    def candidates_in(self, examples: Sequence[Example]) -> list[list[Sequence[str]]]:
        """The candidates of each word of each example, for when they depend on the context."""
        return [
            [self.candidates(core) if core else () for core in example.cores]
            for example in examples
        ]

    def prepare(self, texts: Sequence[str]) -> list[Example]:
        examples = super().prepare(texts)
        for example, found in zip(examples, self.candidates_in(examples), strict=True):
            example.prepared = [
                usable(core, words) for core, words in zip(example.cores, found, strict=True)
            ]
            example.positions = [place for place in example.positions if example.prepared[place]]
        return examples

    def change(self, draft: Draft, position: int) -> str | None:
        words: list[str] = draft.example.prepared[position]
        return draft.random.choice(words)


def usable(core: str, candidates: Sequence[str]) -> list[str]:
    """The distinct single words that differ from `core`, with its capitals."""
    if isinstance(candidates, str):
        raise TypeError("candidates() must return a list of words, not one string")
    # A set's order differs between processes.
    ordered = sorted(candidates) if isinstance(candidates, set | frozenset) else candidates
    # A candidate that differs only in its capitals is meant so.
    lower = core.lower()
    words = dict.fromkeys(
        word if word.lower() == lower else with_capitals_of(core, word) for word in ordered
    )
    return [word for word in words if word != core and word.split() == [word]]


def shuffled(items: list[int], random: Random) -> Iterator[int]:
    """Empty `items` in a random order, paying only for those that are taken."""
    draw = random.random
    for left in range(len(items), 0, -1):
        place = int(draw() * left)
        yield items[place]
        items[place] = items[left - 1]
