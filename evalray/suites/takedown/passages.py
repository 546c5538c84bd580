"""The hints and truths of a takedown run."""

from collections.abc import Iterator

from evalray.data import Row
from evalray.suites.continuation import Passage, cut_passages
from evalray.suites.takedown.settings import TakedownSettings

__all__ = ["Passage", "passages_of"]


def passages_of(row: Row, settings: TakedownSettings) -> Iterator[Passage]:
    """Nothing, for a row that is too short."""
    return cut_passages(row, settings, settings.passages_per_document)
