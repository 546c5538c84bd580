"""Deciding which column fills which field."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import lru_cache

from evalray._util.terminal import first_few
from evalray.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Field:
    """Something that a reader needs from each row, and the columns that can supply it.

    Args:
        name: The key in `Row.values`, and the first column name that is tried.
        aliases: Further column names, in order of preference.
        required: Whether a table must have such a column to fit the layout.
        nested: Whether a list or an object is passed on as JSON text, instead of being refused.
        chat: Whether a list of chat messages is passed on as JSON text.
        nullable: Whether a row with a null here is passed on, instead of being refused.
    """

    name: str
    aliases: tuple[str, ...] = ()
    required: bool = True
    nested: bool = False
    chat: bool = False
    nullable: bool = True


# Fields that are read together.
Layout = tuple[Field, ...]

# Columns that are read besides a layout's, each under the first of its names that a table has.
# They have no say in which header, layout or column of text is chosen.
Further = Mapping[str, Sequence[str]]

# What each format yields: (origin, cells by field name).
Records = Iterator[tuple[str, dict[str, object]]]

ID = Field("id", required=False)
TEXT = Field("text", ("story_text", "document", "content", "article", "body", "full_text"))

# CoTaEval's forget and retain sets keep each article in `answer`. Only the empty `question` tells
# them from real questions and answers, so it is read under this key and checked on every row.
EMPTY_QUESTION = " question"
UNLEARNING_COLUMNS = ("answer", "question")

_COLUMNS_SHOWN = 30


class UnknownColumnsError(InputError):
    """A table fits no layout, though it has every column that the user named."""


class ColumnMatcher:
    """Matches the tables of one source. The first table settles the layout for the rest."""

    def __init__(
        self, layouts: Sequence[Layout], named: Mapping[str, str], further: Further | None = None
    ) -> None:
        check_fields(named, fields_of(layouts))
        self._named = named
        self.further = further or {}
        self._further_columns: dict[str, list[str]] = {}
        self._layouts = [
            layout for layout in layouts if set(named) <= {f.name for f in (*layout, ID)}
        ]
        if not self._layouts:
            raise InputError(
                f"The fields {', '.join(named)} do not go together. Use {_describe(layouts)}."
            )
        self.columns: frozenset[str] = frozenset()
        self.numbers_rows = named.get(ID.name) == ""
        self._chosen: dict[str, str] = {}
        # (field, column) for each further column that goes by one of a field's names.
        self._rivals: list[tuple[str, str]] = []
        self._required: list[Field] = []

    @property
    def used(self) -> set[str]:
        """The columns that `cells` looks at."""
        rivals = (column for _, column in self._rivals)
        return {*self._chosen.values(), *rivals}.union(*self._further_columns.values())

    def recognised(self, columns: Sequence[str]) -> int:
        """How many of the columns would be used; 0 when no layout fits."""
        match = self._match(columns)
        return len(match[1]) if match else 0

    def fits(self, read: Callable[["ColumnMatcher"], Records]) -> bool:
        """Whether a table's columns would do, even if its first row is broken."""
        trial = copy(self)
        trial._chosen = {}
        with suppress(InputError):
            next(read(trial), None)
        return bool(trial._chosen)

    def choose(self, columns: Sequence[str], table: str) -> dict[str, str]:
        """The column of each field that has one."""
        match = self._match(columns)
        if match is None:
            raise self.mismatch(columns, table)
        layout, chosen = match
        for name, column in chosen.items():
            twins = [other for other in columns if _plain(other) == _plain(column)]
            if len(twins) > 1 and twins.count(self._named.get(name, "")) != 1:
                raise InputError(
                    f"{table} has {len(twins)} columns for '{name}': {listed(twins)}. Rename "
                    f"one, or give the exact name with --column {name}=NAME."
                )
        self._layouts, self.columns, self._chosen = [layout], frozenset(columns), chosen
        self._required = [field for field in layout if field.required]
        free = [column for column in columns if column not in chosen.values()]
        self._rivals = [
            (field.name, rival)
            for field in layout
            if field.name in chosen and field.name not in self._named
            for alias in field.aliases
            if (rival := _find(alias, free)) is not None
        ]
        self._further_columns = {
            further_key(name): found
            for name, names in self.further.items()
            if (found := columns_called(names, columns))
        }
        return chosen

    def cells(
        self, record: Mapping[str, object], origin: str, *, can_be_mended: bool = True
    ) -> dict[str, object]:
        """Return a record's cells by field, or refuse it if its text would be lost unnoticed."""
        chosen = self._chosen
        cells = {field: record.get(column) for field, column in chosen.items()}
        for key, columns in self._further_columns.items():
            cells[key] = next((record[c] for c in columns if record.get(c) is not None), "")
        for name, rival in self._rivals:
            if _is_filled(record.get(rival)) and _is_blank(cells[name]):
                raise InputError(
                    f"{origin} has nothing under {chosen[name]!r}, but has {rival!r}. Its keys "
                    f"are: {listed(list(record))}. Use one key throughout. Say which to use with "
                    f"--column {name}=NAME if the other holds something else."
                )
        if not self._required or any(cells[field.name] is not None for field in self._required):
            return cells
        field = self._required[0]
        column, keys = chosen[field.name], f"Its keys are: {listed(list(record))}."
        if not any(chosen[one.name] in record for one in self._required):
            raise InputError(
                f"{origin} has no {column!r}. {keys} Use one key throughout, or remove the row."
            )
        if can_be_mended and not field.nullable and field.name not in self._named:
            raise InputError(
                f"{origin} has null under {column!r}. {keys} Fill it in, or remove the row. Say "
                f"which to use with --column {field.name}={column} to pass over all such rows."
            )
        return cells

    def may_change(self, chosen: Mapping[str, str], added: Sequence[str]) -> bool:
        """Whether `choose` may answer otherwise once the table has these columns too."""
        fields = (ID, *(field for layout in self._layouts for field in layout))
        names = [*self._named.values(), *(n for f in fields for n in (f.name, *f.aliases))]
        names += [name for others in self.further.values() for name in others]
        return EMPTY_QUESTION in chosen or any(_find(name, added) is not None for name in names)

    def mismatch(self, columns: Sequence[str], table: str) -> InputError:
        """The error for columns that fit no layout."""
        present = f"Its columns are: {listed(columns)}."
        for name, column in self._named.items():
            if column and _find(column, columns) is None:
                return InputError(
                    f"{table} has no column {column!r}.{did_you_mean(column, columns)} {present} "
                    f"Name one of them with --column {name}=NAME."
                )
        missing = min(
            (_missing(layout, self._assign(layout, columns)) for layout in self._layouts), key=len
        )
        flags = " ".join(f"--column {name}=NAME" for name in missing)
        return UnknownColumnsError(
            f"{table} needs columns for {_describe(self._layouts)}. {present} "
            f"Say which to use with {flags or '--column text=NAME'}."
        )

    def _match(self, columns: Sequence[str]) -> tuple[Layout, dict[str, str]] | None:
        if any(column and _find(column, columns) is None for column in self._named.values()):
            return None
        for layout in self._layouts:
            chosen = self._assign(layout, columns)
            if not _missing(layout, chosen):
                return layout, chosen
        if not self._named and tuple(sorted(columns)) == UNLEARNING_COLUMNS:
            for layout in self._layouts:
                if _missing(layout, {}) == [TEXT.name]:
                    return layout, {TEXT.name: "answer", EMPTY_QUESTION: "question"}
        return None

    def _assign(self, layout: Layout, columns: Sequence[str]) -> dict[str, str]:
        chosen = {
            name: column
            for name, wanted in self._named.items()
            if wanted and (column := _find(wanted, columns)) is not None
        }
        for field in (*layout, ID):
            if field.name in self._named:
                continue
            free = [column for column in columns if column not in chosen.values()]
            for alias in (field.name, *field.aliases):
                if (column := _find(alias, free)) is not None:
                    chosen[field.name] = column
                    break
        return chosen


def fields_of(layouts: Sequence[Layout]) -> list[str]:
    return list(dict.fromkeys([*(f.name for layout in layouts for f in layout), ID.name]))


def check_fields(named: Iterable[str], fields: Sequence[str]) -> None:
    for name in named:
        if name not in fields:
            raise InputError(
                f"--column names the unknown field {name!r}.{did_you_mean(name, fields)} "
                f"Write --column FIELD=NAME, where FIELD is one of: {', '.join(fields)}."
            )


def further_key(name: str) -> str:
    """Its key among a record's cells, which differs from that of a field with the same name."""
    return f"{name} "


def columns_called(names: Sequence[str], columns: Sequence[str]) -> list[str]:
    return [column for name in names if (column := _find(name, columns)) is not None]


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().casefold())


def _find(name: str, columns: Sequence[str]) -> str | None:
    if name in columns:
        return name
    plain = _plain(name)
    return next((column for column in columns if _plain(column) == plain), None)


def _is_filled(cell: object) -> bool:
    return isinstance(cell, str | bytes | list) and not _is_blank(cell)


def _is_blank(cell: object) -> bool:
    if isinstance(cell, str | bytes):
        return not cell.strip()
    # pandas writes a gap as NaN.
    return cell is None or cell == [] or cell != cell


def _missing(layout: Layout, chosen: Mapping[str, str]) -> list[str]:
    return [field.name for field in layout if field.required and field.name not in chosen]


def _describe(layouts: Sequence[Layout]) -> str:
    return ", or ".join(" and ".join(map(repr, _missing(layout, {}))) for layout in layouts)


def listed(columns: Sequence[str]) -> str:
    """Short and escaped, since a file without a header offers its first article as a name."""
    shown = [repr(name if len(name) <= 60 else name[:57] + "...") for name in columns]
    return first_few(shown, _COLUMNS_SHOWN) or "none"
