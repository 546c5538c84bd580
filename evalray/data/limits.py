"""How large input may be. Each limit lies far above real data, and stops a broken file early."""

from evalray.errors import InputError

# One cell, line, row or record. "War and Peace" has about 3 million.
ROW_CHARACTERS = 1 << 27
TEXT_FILE_CHARACTERS = 1 << 30
NESTING = 100
# Packed data may always grow to this many bytes, and beyond that by this factor. Prose packs by 3.
UNPACKED_BYTES = 1 << 28
UNPACKED_FACTOR = 500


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
