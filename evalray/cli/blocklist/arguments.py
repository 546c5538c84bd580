"""The blocklist and the documents that a command's arguments name."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

from evalray.errors import InputError
from evalray.redis_urls import is_url, shown

if TYPE_CHECKING:
    from evalray.data import Document, Source

_LIKE_A_FILE = re.compile(r"\S*(/\S*|\.[A-Za-z]\w{1,6})", re.ASCII)


def split(file: str | None, arguments: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    if file:
        return file, arguments
    if not arguments:
        raise InputError("Name the blocklist file: FILE after the command, or --blocklist FILE.")
    return arguments[0], arguments[1:]


def only_file(file: str | None, arguments: tuple[str, ...]) -> str:
    file, rest = split(file, arguments)
    if rest:
        raise InputError(f"Name one blocklist, not {shown(file)!r} and {shown(rest[0])!r}.")
    return file


def read(source: Source) -> Iterator[Document]:
    """Read the first row now, so that bad data is reported before a tokenizer loads."""
    from evalray.data import read_documents

    documents = read_documents(source)
    first = next(documents, None)
    if first is None:
        raise InputError(f"{source.location} holds no text. Name its column: --column text=NAME.")
    return chain([first], documents)


def given_documents(
    source: Source | None, text: str | None, words: tuple[str, ...], *, keep_licence: bool = False
) -> Iterable[Document]:
    from evalray.data import Document
    from evalray.data.front_matter import work_in
    from evalray.data.plain_text import read_stream

    if (source is not None) + (text is not None) + bool(words) > 1:
        raise InputError("Give the text in one way only: TEXT, --text or -d.")
    if source is not None:
        return read(replace(source, keep_licence=keep_licence))
    if words and words != ("-",):
        text = " ".join(words)
        if len(text.split()) == 1 and is_url(text):
            raise InputError("TEXT is a URL. Read it with -d, or use --text for text.")
        # Searching a file's name instead of its content would read as "nothing is quoted".
        # Unlike Path, os.path takes a text too long to be a name.
        if os.path.exists(text) or os.path.isfile(words[0]):  # noqa: PTH110, PTH113
            raise InputError(f"{words[0]!r} is a path. Read it with -d, or use --text for text.")
        if _LIKE_A_FILE.fullmatch(text):
            raise InputError(
                f"There is no file {text!r}. Read one with -d, or use --text for text."
            )
    elif text is None and (words or not sys.stdin.isatty()):
        text = read_stream(sys.stdin.buffer, "Standard input")
    if text is None or not text.strip():
        raise InputError("There is no text. Give TEXT, --text, -d DATA or standard input.")
    return [Document("text", text if keep_licence else work_in(text, "The text"))]


def with_origin(documents: Iterable[Document], origin: str) -> Iterator[Document]:
    """Row numbers start again in every file, so those of later files carry the file's name."""
    from evalray.data import Document

    return (Document(f"{origin}:{d.id}", d.text) if d.id.isdigit() else d for d in documents)
