"""Works: whole texts with their titles and authors, from rows or from files."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from evalray._util.terminal import format_count
from evalray.data.decoding import encodable
from evalray.data.layouts import ID, TEXT, Further, check_fields, columns_called, fields_of, listed
from evalray.data.listing import FILE, Line, Listing, found_listings, named_listing
from evalray.data.locations import hub_name
from evalray.data.notices import holding, warn
from evalray.data.paths import Folder, Resolver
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
    folder = None if hub_name(source.location) else Folder(source.location)
    # A document's origin is its file's name, while a row's has its number too.
    if folder and first.origin in {encodable(file.name) for file in folder.texts}:
        catalogue = _of_files(folder, source, further, titles)
    else:
        catalogue = _of_rows(first, source, further, titles)
    asked = [name for name in further if named.get(name) or name in columns]
    if catalogue.has_files:  # which may state these for themselves
        asked = [name for name in asked if named.get(name) or name not in ("title", "author")]
    ahead = iter(()) if catalogue.has_files else islice(read(), _ROWS_SEARCHED)
    _check_columns({name: further[name] for name in asked}, catalogue, first, ahead, source)

    for row in chain([first], rows):
        text, given = (
            text_of(row),
            catalogue.cells.get(row.origin if catalogue.has_files else row.id, {}),
        )
        if catalogue.has_files and "title" in row.further and "title" not in given:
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


@dataclass
class _Catalogue:
    """What tables say about the works."""

    has_files: bool
    listings: Sequence[Listing] = ()
    cells: dict[str, dict[str, str]] = field(default_factory=dict)
    """By a file's name or a row's id."""
    unread: dict[str, tuple[dict[str, str], str]] = field(default_factory=dict)
    """The cells and the problem of each listed file that gives no text."""


def _of_rows(first: Row, source: Source, further: Further, titles: str | None) -> _Catalogue:
    if titles is None:
        return _Catalogue(has_files=False)
    if not first.has_id:
        raise InputError(
            f"{first.origin} has no id by which to find its line in {titles}. Name the column "
            "that both have with --column id=NAME, or leave out --titles."
        )
    listing = named_listing(titles, source, further, by_id=True)
    _check_describes(listing, further)
    lines = defaultdict(list)
    for line in listing.lines:
        lines[line.key].append(line)
    with holding():
        rows = read_rows(as_documents(source, titles), DOCUMENTS)
        if not any(row.id in lines for row in rows):
            raise _unrelated(listing, "id", first.id)
    warn(f"Titles come from {listing.table.name}, which lists {format_count(len(lines), 'id')}.")
    return _Catalogue(False, [listing], {key: _merged(same) for key, same in lines.items()})


def _of_files(folder: Folder, source: Source, further: Further, titles: str | None) -> _Catalogue:
    if titles is None:
        listings = found_listings(folder, source, further)
    else:
        listings = [named_listing(titles, source, further, by_id=False)]
        _check_describes(listings[0], further)
    names = {folder.absolute(file.path): encodable(file.name) for file in folder.texts}
    used: list[Listing] = []
    lines: dict[str, list[Line]] = defaultdict(list)
    missing: dict[str, tuple[str, str, list[Line]]] = {}
    for listing in listings:
        if used and listing.distance > used[0].distance:
            break
        found, others = _place(listing, folder, names)
        if not found:
            if titles is not None:
                raise _unrelated(listing, "file", folder.texts[0].name)
            continue
        used.append(listing)
        warn(
            f"Titles come from {listing.table.name}, which lists {len(found):,} of "
            f"{format_count(len(names), 'file')}.",
            "tables of titles",
        )
        for path, same in found.items():
            lines[names[path]] += same
        for path, problem, line in others:
            if name := folder.name_of(path):
                missing.setdefault(name.casefold(), (name, problem, []))[2].append(line)
    cells = {name: _merged(same) for name, same in lines.items()}
    unread = {encodable(name): (_merged(same), why) for name, why, same in missing.values()}
    return _Catalogue(True, used, cells, unread)


def _place(
    listing: Listing, folder: Folder, read: Mapping[str, str]
) -> tuple[dict[str, list[Line]], list[tuple[str, str, Line]]]:
    """The lines about each file that is read, and the path and problem of each other line."""
    resolver = Resolver(folder, listing.table, [line.key for line in listing.lines])
    matches = [(line, resolver.find(line.key)) for line in listing.lines]
    found: dict[str, list[Line]] = {}
    others = []
    for line, match in matches:
        path = match.paths[0]
        if path not in read:
            others.append(
                (path, "its file is not read" if match.rank else "its file is absent", line)
            )
        elif len(match.paths) == 1:
            found.setdefault(path, []).append(line)
    return found, others


def _merged(lines: Sequence[Line]) -> dict[str, str]:
    """A wrong title would make a work look safe, so lines that disagree on it give nothing."""
    titled = [line for line in lines if "title" in line.cells]
    if len({tuple(line.cells["title"].casefold().split()) for line in titled}) > 1:
        warn(
            f"{lines[0].key} has different titles in {' and '.join(one.origin for one in titled[:3])}, "
            "so none is used. Keep one line for it.",
            "works with different titles",
        )
        return {}
    return {name: text for line in reversed(lines) for name, text in line.cells.items()}


def _unrelated(listing: Listing, kind: str, example: str) -> InputError:
    has = f"{listing.lines[0].key[:80]!r}" if listing.lines else "no lines"
    return InputError(
        f"{listing.table.name} lists no {kind} of the data: it has {has}, where the data has "
        f"{example[:80]!r}. Check --titles, or name its column with --column {kind}=NAME."
    )


def _check_describes(listing: Listing, further: Further) -> None:
    columns = sorted(listing.columns)
    if listing.lines and not any(columns_called(names, columns) for names in further.values()):
        raise InputError(
            f"{listing.table.name} has no column of titles. Its columns are: {listed(columns)}. "
            "Say which to use with --column title=NAME."
        )


def _check_columns(
    asked: Further, catalogue: _Catalogue, first: Row, ahead: Iterator[Row], source: Source
) -> None:
    known = set().union(*(listing.columns for listing in catalogue.listings))
    with holding():
        for row in chain([first], ahead):
            known |= row.columns
            columns = sorted(known)
            lacking = [name for name, names in asked.items() if not columns_called(names, columns)]
            if not lacking:
                return
    name = lacking[0]
    column = asked[name][0] if asked[name] else name
    if catalogue.has_files and not catalogue.listings:
        advice = "Files get their columns from a table that lists them: give one with --titles."
    else:
        advice = f"Its columns are: {listed(columns)}. Name one of them with --column {name}=NAME."
    message = f"{source.location} has no column {column!r}.{did_you_mean(column, columns)} {advice}"
    raise InputError(message) if name in source.columns else UnknownColumnError(message, name)
