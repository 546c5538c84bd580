"""Reading a text that is longer than a model's window."""

from collections.abc import Callable

_SHORTEST_PIECE = 16


def split_to_fit(text: str, fits: Callable[[str], bool]) -> list[str]:
    """The text, or overlapping pieces that cover it. Nothing if not even a few words fit."""
    pieces, size = [text], len(text)
    while not all(map(fits, pieces)):
        if (size := size * 3 // 4) < _SHORTEST_PIECE:
            return []
        pieces = _overlapping(text, size)
    return pieces


def _overlapping(text: str, size: int) -> list[str]:
    pieces, start = [], 0
    while start + size < len(text):
        end = _word_start(text, start + size, size // 8)
        pieces.append(text[start:end])
        # So that a sentence is seldom seen only in halves.
        start = _word_start(text, end - size // 4, size // 8)
    return [*pieces, text[start:]]


def _word_start(text: str, position: int, reach: int) -> int:
    return text.rfind(" ", position - reach, position) + 1 or position
