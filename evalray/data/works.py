"""Works: whole texts with their titles and authors, from rows or from files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from evalray.data.catalogue import Catalogue, of_files, of_rows
from evalray.data.decoding import encodable
from evalray.data.layouts import ID, TEXT, Further, check_fields, columns_called, fields_of, listed
from evalray.data.listing import FILE
from evalray.data.locations import hub_name
from evalray.data.notices import holding, warn
from evalray.data.paths import Folder
from evalray.data.rows import DOCUMENTS, Row, read_rows, text_of
from evalray.data.source import Source
from evalray.errors import InputError, did_you_mean

_DESCRIBING = {
    "title": ("title", "work_title", "book_title", "song_title", "poem_title", "headline"),
    "author": ("author", "authors", "author(s)", "author_name", "creator", "writer", "artist"),
    "source": ("source", "corpus", "category", "collection"),
}
_DOCUMENT_FIELDS = fields_of(DOCUMENTS)
# JSON records leave out keys, so a column may first appear well below the top.
_ROWS_SEARCHED = 1000


@dataclass(frozen=True)
class Work:
    """A book, article, poem or other whole text, with what is known about it."""

    id: str
    """The id of its row, or the path of its file inside the folder."""
    text: str
    """The whole text; empty if there is none."""
    title: str | None = None
    """None if it is unknown. It is never guessed from a file's name."""
    author: str | None = None
    """None if it is unknown. Several authors are joined into one text."""
    source: str | None = None
    """The corpus or category that it belongs to."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The further columns that were asked for, where they are not blank."""
    problem: str | None = None
    """Why there is no text, as a clause such as "its file is absent"."""


class UnknownColumnError(InputError):
    """The data has no column of the name that was asked for."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


def as_documents(source: Source, titles: str | None = None) -> Source:
    """Return the source from which `read_documents` gives the ids and texts of `read_works`.

    Args:
        source: The source of the works, whose `columns` may name fields that documents lack.
        titles: The table of titles, as `read_works` is given it.
    """
    columns = {name: column for name, column in source.columns.items() if name in _DOCUMENT_FIELDS}
    return replace(source, columns=columns, is_catalogue=True, titles=titles)


def read_works(
    source: Source, columns: Sequence[str] = (), titles: str | None = None
) -> Iterator[Work]:
    """Stream the works of a source, and then those that a table lists but that were not read.

    Args:
        source: What to read. Its `columns` may also name the column of `title`, `author`,
            `source`, each of `columns`, and `file` in the table of titles.
        columns: Further columns to read into `Work.columns`.
        titles: A table that describes the works. For files, one is otherwise sought near them.

    Returns:
        An iterator of works. It raises InputError for bad input, and UnknownColumnError before
        the first work if the data lacks one of `columns`.
    """
    further = {name: (name,) for name in columns if name not in (ID.name, TEXT.name)} | _DESCRIBING
    check_fields(source.columns, list(dict.fromkeys([*_DOCUMENT_FIELDS, *further, FILE.name])))
    named = {name: column for name, column in source.columns.items() if name in further}
    further |= {name: (column,) if column else () for name, column in named.items()}

    def read() -> Iterator[Row]:
        return read_rows(as_documents(source, titles), DOCUMENTS, further=further)

    rows = read()
    first = next(rows)
    folder = None if hub_name(source.location) else Folder(as_documents(source, titles))
    # A document's origin is its file's name, while a row's has its number too.
    if folder and first.origin not in {encodable(file.name) for file in folder.texts}:
        folder = None
    needed = [name for name in further if named.get(name) or name in columns]
    if folder:
        catalogue = of_files(folder, source, further, titles)
        # Files may state these for themselves.
        needed = [name for name in needed if named.get(name) or name not in ("title", "author")]
        known: Iterable[frozenset[str]] = [catalogue.columns]
    else:
        catalogue = of_rows(first, read, source, further, titles) if titles else Catalogue()
        ahead = chain([first], islice(read(), _ROWS_SEARCHED))
        known = (catalogue.columns | row.columns for row in ahead)
    _check_columns({name: further[name] for name in needed}, known, source)

    for row in chain([first], rows):
        text, given = text_of(row), catalogue.cells.get(row.origin if folder else row.id, {})
        if folder and "title" in row.further and "title" not in given:
            warn(
                f"{row.origin} gives its own title, {row.further['title']!r}.",
                "files that give their own title",
            )
        problem = None if text else "its text is empty"
        yield _work(row.id, text, {**row.further, **given}, columns, problem)
    for name, (cells, problem) in catalogue.unread.items():
        yield _work(name, "", cells, columns, problem)


def _work(
    name: str, text: str, cells: Mapping[str, str], columns: Sequence[str], problem: str | None
) -> Work:
    title, author, source = (" ".join(cells.get(key, "").split()) or None for key in _DESCRIBING)
    cells = {**cells, ID.name: name, TEXT.name: text}
    asked = {column: cells[column] for column in columns if cells.get(column)}
    return Work(name, text, title, author, source, asked, problem)


def _check_columns(needed: Further, known: Iterable[frozenset[str]], source: Source) -> None:
    columns: list[str] = []
    lacking = list(needed)
    with holding():
        for more in known:
            columns = sorted({*columns, *more})
            lacking = [name for name in lacking if not columns_called(needed[name], columns)]
            if not lacking:
                return
    name = lacking[0]
    column = source.columns.get(name) or name
    advice = (
        f"Its columns are: {listed(columns)}. Correct the name, or use --column {name}=NAME."
        if columns
        else "Files get their columns from a table that lists them: give one with --titles."
    )
    message = f"The data has no column {column!r}.{did_you_mean(column, columns)} {advice}"
    raise InputError(message) if name in source.columns else UnknownColumnError(message, name)
