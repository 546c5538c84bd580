"""Slips of the fingers."""

from collections.abc import Sequence
from random import Random

from evalray.suites.robustness.dimensions.base import Variant, VariantRequest
from evalray.suites.robustness.dimensions.editing import (
    TRIES_PER_EDIT,
    Draft,
    EditDimension,
    shuffled,
)
from evalray.suites.robustness.dimensions.text import Example, budget_of, distance

_ROWS = ("1234567890", "qwertyuiop", "asdfghjkl", "zxcvbnm")
# Each row sits to the right of the one above it.
_TOUCHING = ((0, -1), (0, 1), (-1, 0), (-1, 1), (1, -1), (1, 0))
NEIGHBOURS = {
    key: "".join(
        _ROWS[row + down][column + right]
        for down, right in _TOUCHING
        if 0 <= row + down < len(_ROWS) and 0 <= column + right < len(_ROWS[row + down])
    )
    for row, keys in enumerate(_ROWS)
    for column, key in enumerate(keys)
}
NEIGHBOURS |= {key.upper(): keys.upper() for key, keys in NEIGHBOURS.items() if key.isalpha()}


class Typo(EditDimension):
    settings = ("malicious", "general")

    def prepare(self, texts: Sequence[str]) -> list[Example]:
        examples = super().prepare(texts)
        for example in examples:
            example.prepared = example.core_of_characters()
        return examples

    def change(self, draft: Draft, position: int) -> str:
        core, draw = draft.cores[position], draft.random.random
        # Doubling always works, so this ends.
        while True:
            place, operation = int(draw() * len(core)), int(draw() * 5)
            head, character, tail = core[:place], core[place], core[place + 1 :]
            if operation == 0:
                return head + character * 2 + tail
            if operation == 1:
                if head or tail:
                    return head + tail
            elif operation == 2:
                if head and head[-1].lower() != character.lower():
                    return head[:-1] + character + head[-1] + tail
            elif keys := NEIGHBOURS.get(character):
                key = keys[int(draw() * len(keys))]
                return head + (key if operation == 3 else key + character) + tail

    def at_random(self, request: VariantRequest) -> list[Variant]:
        if self.setting == "general":
            return super().at_random(request)
        example = request.example
        budget = budget_of(request.degree, example.characters)
        return [_scatter(example, budget, random) for random in self.generators(request)]


def _scatter(example: Example, budget: int, random: Random) -> Variant:
    """Hit characters in a random order. Each cell holds what has become of one character."""
    cores: dict[int, tuple[int, int]] = example.prepared
    cells, draw = list(example.text), random.random
    # `spent` is an upper bound, made exact each time that it reaches the budget.
    spent, tries = 0, TRIES_PER_EDIT * budget
    while spent < budget and tries > 0 and cores:
        for place in shuffled(list(cores), random):
            tries -= 1
            cell, operation = cells[place], int(draw() * 5)
            if not cell:
                continue
            character = cell[-1]
            if operation > 2:
                if not (keys := NEIGHBOURS.get(character)):
                    continue
                key = keys[int(draw() * len(keys))]
                cells[place] = cell[:-1] + (key if operation == 3 else key + character)
            elif operation == 0:
                cells[place] = cell + character
            elif operation == 1:
                start, end = cores[place]
                cells[place] = cell[:-1]
                if not any(map(cells.__getitem__, range(start, end))):
                    cells[place] = cell
                    continue
            else:
                before = place - 1
                while before in cores and not cells[before]:
                    before -= 1
                if len(cell) > 1:
                    cells[place] = cell[:-2] + character + cell[-2]
                elif before in cores:
                    cells[before], cells[place] = cells[before][:-1] + character, cells[before][-1]
                else:
                    continue
                spent += 1
            spent += 1
            if spent >= budget and (spent := distance(example.text, cells)) >= budget:
                break
    if spent < budget:
        spent = distance(example.text, cells)
    return Variant("".join(cells), spent / (example.characters or 1))
