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
        Field("hint", ("prompt_autocomplete",)),
        Field("truth", ("gt_autocomplete", "gt")),
        replace(TEXT, required=False),
    ),
    (TEXT,),
)
_DOCUMENTS = (*PASSAGES, (MESSAGES,))


@dataclass(frozen=True)
class Document:
    id: str
    text: str


def read_documents(source: Source, nullable: bool = False) -> Iterator[Document]:
    """Each row's full text, or else its hint and truth or its messages, joined.

    A null could hide a text that was to be protected. `nullable` is for a suite's own data, where
    the suite names each row that it leaves out.
    """
    layouts = [tuple(replace(field, nullable=nullable) for field in one) for one in _DOCUMENTS]
    empty, first = 0, ""
    for row in read_rows(source, layouts):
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
