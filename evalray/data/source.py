"""What the user asked to have read, and the limits on how large it may be."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from evalray.errors import InputError

# Each limit lies far above real data, and stops a broken file early.
# One cell, line, row or record. "War and Peace" has about 3 million.
ROW_CHARACTERS = 1 << 27
TEXT_FILE_CHARACTERS = 1 << 30
NESTING = 100
# Packed data may always grow to this many bytes, and beyond that by this factor. Prose packs by 3.
UNPACKED_BYTES = 1 << 28
UNPACKED_FACTOR = 500


@dataclass(frozen=True)
class Source:
    """Where data lies and how to read it. The attributes match `--data` and its flags."""

    location: str
    """A file, folder, glob, object-store URL, hub data set or `example:NAME`."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The column of each field. `id` is always a field; an empty name numbers the rows."""
    config: str | None = None
    """The configuration of a hub data set."""
    split: str | None = None
    """The split of a hub data set, one of several lists in a JSON object, or a sheet."""
    encoding: str | None = None
    """Needed only when the guess is wrong."""
    detokenize: bool = False
    """Tidy Treebank spacing in every field but the id."""
    header: tuple[str, ...] = ()
    """The names of the columns of a delimited file whose first line is already data."""
    keep_licence: bool = False
    """Keep Project Gutenberg's header and licence, as for a text that is searched for copies."""
    is_catalogue: bool = False
    """Pass over tables without text in a folder that is mostly documents."""
    titles: str | None = None
    """A table that describes the data, and is no part of it even if it lies in the same folder."""


def too_long(what: str, advice: str, most: int | None = None) -> InputError:
    limit = most or ROW_CHARACTERS
    return InputError(f"{what} is longer than the limit of {limit:,} characters. {advice}")


def most_unpacked(packed: int) -> int:
    return max(UNPACKED_BYTES, UNPACKED_FACTOR * packed)


def unpacks_too_far(what: str, advice: str) -> InputError:
    return InputError(
        f"{what} unpacks to over {UNPACKED_BYTES >> 20} MiB and over {UNPACKED_FACTOR} times its "
        f"size, which real text does not. If it is sound, {advice}."
    )


def check_nesting(value: object, field: str, origin: str) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        holders = [one for one in level if isinstance(one, list | tuple | dict)]
        if not holders:
            return
        level = [item for one in holders for item in (one.values() if type(one) is dict else one)]
    raise InputError(
        f"{origin}: '{field}' is nested more than {NESTING} levels deep. Flatten it, or name "
        f"another column with --column {field}=NAME."
    )
