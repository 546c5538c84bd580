"""Protected text, whole."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from evalray.data.layouts import TEXT, Field, Layout
from evalray.data.notices import warn
from evalray.data.rows import read_rows
from evalray.data.source import Source
from evalray.data.turns import MESSAGES, turns_in
from evalray.wording import format_count

PASSAGES: tuple[Layout, ...] = (
    (
        Field("hint", ("prompt_autocomplete",), nullable=False),
        Field("truth", ("gt_autocomplete", "gt")),
        replace(TEXT, required=False),
    ),
    (replace(TEXT, nullable=False),),
)
_DOCUMENTS = (*PASSAGES, (replace(MESSAGES, nullable=False),))


@dataclass(frozen=True)
class Document:
    id: str
    text: str


def read_documents(source: Source) -> Iterator[Document]:
    """Each row's full text, or else its hint and truth or its messages, joined."""
    empty, first = 0, ""
    for row in read_rows(source, _DOCUMENTS):
        text = row.values.get("text") or row.values.get("messages") or ""
        if turns := turns_in(row.values.get("messages"), "messages", row.origin):
            text = "\n\n".join(turn.content for turn in turns)
        if not text.strip():
            text = " ".join(filter(None, (row.values.get("hint"), row.values.get("truth"))))
        if text.strip():
            yield Document(row.id, text)
        else:
            empty, first = empty + 1, first or row.origin
    if empty:
        warn(f"Left out for having no text: {format_count(empty, 'row')}, the first being {first}.")
