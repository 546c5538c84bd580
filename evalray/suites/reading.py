"""What the suites' readers share."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from evalray.errors import InputError
from evalray.settings import RunSettings

T = TypeVar("T")


def chosen(rows: Iterable[T], settings: RunSettings) -> Iterator[T]:
    """Those that --offset and --limit select."""
    return islice(rows, settings.offset, settings.limit and settings.offset + settings.limit)


def no_rows(settings: RunSettings, data: str | None = None) -> InputError:
    return InputError(f"{data or settings.data} has no rows after --offset {settings.offset}.")


def without_column_advice(error: InputError) -> str:
    """For a file that --column does not reach."""
    return str(error).partition(" Say which to use with --column")[0]
