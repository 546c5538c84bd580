"""The choices of a multiple-choice question: a list in one cell, or a column for each letter."""

from string import ascii_uppercase

from evalray.data.cells import parse_cell
from evalray.data.decoding import encodable
from evalray.data.layouts import Field, Layout
from evalray.data.rows import Row
from evalray.errors import InputError

LISTED: Layout = (Field("choices", ("options",), nested=True),)
LETTERED: Layout = tuple(
    Field(letter, (f"option_{letter}", f"choice_{letter}"), required=letter in "AB")
    for letter in ascii_uppercase
)


def choices_in(row: Row) -> list[str]:
    """Two or more. Those of a list are as written, and may be blank."""
    return _listed(row) if "choices" in row.values else _lettered(row)


def _listed(row: Row) -> list[str]:
    found = parse_cell(row.values["choices"], "choices", row.origin)
    if isinstance(found, dict):
        found = [found.get(letter) for letter in ascii_uppercase[: len(found)]]
    choices = found if isinstance(found, list) else []
    if len(choices) < 2 or not all(isinstance(one, str | int | float) for one in choices):
        raise InputError(
            f"{row.origin}: 'choices' must be JSON: a list of two or more texts, or an object such "
            'as {"A": "...", "B": "..."}. Mend or remove that row.'
        )
    return [encodable(str(one)) for one in choices]


def _lettered(row: Row) -> list[str]:
    choices = [(row.values.get(letter) or "").strip() for letter in ascii_uppercase]
    while len(choices) > 2 and not choices[-1]:
        choices.pop()
    if "" in choices:
        missing, last = ascii_uppercase[choices.index("")], ascii_uppercase[len(choices) - 1]
        advice = (
            "Fill it in, or remove that row."
            if missing in row.values
            else f"Add that column, or if {last} is no choice, pass --column {last}="
        )
        raise InputError(f"{row.origin} has no {missing}. {advice}")
    return choices
