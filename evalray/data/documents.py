"""Protected text, whole."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from evalray.data.layouts import TEXT, Field, Layout
from evalray.data.rows import read_rows
from evalray.data.source import Source

PASSAGES: tuple[Layout, ...] = (
    (
        Field("hint", ("prompt_autocomplete",)),
        Field("truth", ("gt_autocomplete", "gt")),
        replace(TEXT, required=False),
    ),
    (TEXT,),
)


@dataclass(frozen=True)
class Document:
    id: str
    text: str


def read_documents(source: Source) -> Iterator[Document]:
    """Each row's full text, or else its hint and truth joined. Empty rows are skipped."""
    for row in read_rows(source, PASSAGES):
        text = row.values.get("text") or ""
        if not text.strip():
            text = " ".join(filter(None, (row.values.get("hint"), row.values.get("truth"))))
        if text.strip():
            yield Document(row.id, text)
