"""Joining the lines of a table of titles to the files or rows that they describe."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from evalray._util.terminal import format_count
from evalray.data.decoding import encodable
from evalray.data.layouts import Further, columns_called
from evalray.data.listing import FILE, Line, Listing, found_listings, named_listing
from evalray.data.notices import holding, warn
from evalray.data.paths import Folder, resolve
from evalray.data.rows import Row
from evalray.data.source import Source
from evalray.errors import InputError


@dataclass(frozen=True)
class Catalogue:
    """What tables say about the works."""

    columns: frozenset[str] = frozenset()
    cells: dict[str, dict[str, str]] = field(default_factory=dict)
    """By a file's name or a row's id."""
    unread: dict[str, tuple[dict[str, str], str]] = field(default_factory=dict)
    """The cells and the problem of each listed file that gives no text."""


def of_rows(
    first: Row, read: Callable[[], Iterator[Row]], source: Source, further: Further, titles: str
) -> Catalogue:
    if not first.has_id:
        raise InputError(
            f"{first.origin} has no id by which to find its line in {titles}. Name the column "
            "that both have with --column id=NAME, or leave out --titles."
        )
    listing = named_listing(titles, source, further, by_id=True)
    lines = defaultdict(list)
    for line in listing.lines:
        lines[line.key].append(line)
    with holding():
        if not any(row.id in lines for row in read()):
            raise _unrelated(listing, "id", first.id)
    _tell_used(listing, format_count(len(lines), "id"), further)
    return Catalogue(listing.columns, {key: _merged(same) for key, same in lines.items()})


def of_files(folder: Folder, source: Source, further: Further, titles: str | None) -> Catalogue:
    if titles:
        listings = [named_listing(titles, source, further, by_id=False)]
    else:
        listings = found_listings(folder, source, further)
    if not listings and (column := source.columns.get(FILE.name)):
        raise InputError(
            f"No table near the data lists its files under {column!r}. Name one with --titles."
        )
    names = {folder.absolute(file.path): encodable(file.name) for file in folder.texts}
    ids = set(names.values())
    lines: dict[str, list[Line]] = defaultdict(list)
    # By folded name: the name as it is first written, the problem and the lines.
    unread: dict[str, tuple[str, str, list[Line]]] = {}
    columns: frozenset[str] = frozenset()
    for listing in listings:
        keys = [line.key for line in listing.lines]
        matches = resolve(keys, listing.table, folder, is_asked=bool(titles))
        if not any(file in names for match in matches for file in match.files):
            if titles:
                raise _unrelated(listing, "file", folder.texts[0].name)
            continue
        described = set()
        for line, match in zip(listing.lines, matches, strict=True):
            read = [names[file] for file in match.files if file in names]
            if read and len(match.files) > 1:
                warn(
                    f"{line.origin} is not used, since {line.key!r} is the name of several files, "
                    f"such as {read[0]}. Write it with its folder and suffix.",
                    "lines that fit several files",
                )
            elif read:
                lines[read[0]].append(line)
                described.add(read[0])
            elif name := folder.name_of(match.files[0] if match.files else match.place):
                name = line.key if name in ids else encodable(name)
                problem = "its file is not read" if match.files else "its file is absent"
                unread.setdefault(name.casefold(), (name, problem, []))[2].append(line)
        columns |= listing.columns
        _tell_used(listing, f"{len(described):,} of {format_count(len(names), 'file')}", further)
    return Catalogue(
        columns,
        {name: _merged(same) for name, same in lines.items()},
        {name: (_merged(same), problem) for name, problem, same in unread.values()},
    )


def _tell_used(listing: Listing, count: str, further: Further) -> None:
    name = listing.table.name
    warn(
        f"Titles come from {name}, which lists {count}."
        if columns_called(further["title"], list(listing.columns))
        else f"{name} lists {count}, but no titles. If it has them, pass --column title=NAME.",
        "tables of titles",
    )


def _merged(lines: Sequence[Line]) -> dict[str, str]:
    """A wrong title would make a work look safe, so lines that disagree on it give nothing."""
    titled = {
        tuple(line.cells["title"].casefold().split()): line.origin
        for line in lines
        if "title" in line.cells
    }
    if len(titled) > 1:
        one, other, *_ = titled.values()
        warn(
            f"{lines[0].key} has one title in {one} and another in {other}, so neither is used. "
            "Keep one line for it.",
            "works with two titles",
        )
        return {}
    return {name: text for line in reversed(lines) for name, text in line.cells.items()}


def _unrelated(listing: Listing, kind: str, example: str) -> InputError:
    has = repr(listing.lines[0].key[:80]) if listing.lines else "no lines"
    return InputError(
        f"{listing.table.name} lists no {kind} of the data: it has {has}, where the data has "
        f"{example[:80]!r}. Check --titles, or name its column with --column {kind}=NAME."
    )
