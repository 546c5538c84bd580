"""A text that is read whole: a document, a prompt, a word list or a key."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from evalray.data import source
from evalray.data.decoding import decode, encodable
from evalray.data.locations import local_path
from evalray.errors import InputError


def read_text(location: str | Path, flag: str = "the file") -> str:
    """Read a local text file whole, in whatever encoding it has.

    Args:
        location: The file's path.
        flag: What to call the file in an error, such as the flag that named it.

    Returns:
        The text, with every line ending as `\\n`.
    """
    try:
        with local_path(str(location)).open("rb") as file:
            text = read_stream(file, str(location))
    except OSError as error:
        raise InputError(
            f"Cannot read {flag} {str(location)[:200]}: {error.strerror}. "
            "Give the path of a text file."
        ) from None
    if "\0" in text:
        raise InputError(f"{location} is not plain text. Save it as text in UTF-8.")
    return text


def read_stream(stream: BinaryIO, name: str) -> str:
    return encodable(joined(decode(stream, name, None), name, "Check that it is the right file."))


def joined(chunks: Iterable[str], name: str, advice: str) -> str:
    """`advice` is for a text past the limit."""
    parts, size = [], 0
    for chunk in chunks:
        parts.append(chunk)
        if (size := size + len(chunk)) > source.TEXT_FILE_CHARACTERS:
            raise source.too_long(name, advice, source.TEXT_FILE_CHARACTERS)
    return "".join(parts)
