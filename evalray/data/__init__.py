"""One reader for every suite: files, folders, object stores and hub data sets become rows."""

from evalray.data.layouts import TEXT, Field, Layout
from evalray.data.locations import list_files
from evalray.data.plain_text import read_text
from evalray.data.rows import PASSAGES, Document, Row, read_documents, read_rows
from evalray.data.source import Source
from evalray.data.works import UnknownColumnError, Work, as_documents, read_works

__all__ = [
    "PASSAGES",
    "TEXT",
    "Document",
    "Field",
    "Layout",
    "Row",
    "Source",
    "UnknownColumnError",
    "Work",
    "as_documents",
    "list_files",
    "read_documents",
    "read_rows",
    "read_text",
    "read_works",
]
