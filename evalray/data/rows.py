"""Turning the records of any format into rows of text, each with an id of its own."""

import dataclasses
import json
import math
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import PurePosixPath

from evalray._util.terminal import format_count
from evalray.data.cells import MESSAGES, further_cells, is_chat, turns_in
from evalray.data.decoding import encodable
from evalray.data.formats import read_file, read_tables
from evalray.data.front_matter import work_in
from evalray.data.hub import read_hub
from evalray.data.layouts import (
    EMPTY_QUESTION,
    ID,
    TEXT,
    UNLEARNING_COLUMNS,
    ColumnMatcher,
    Field,
    Further,
    Layout,
    Records,
)
from evalray.data.listing import NO_TEXT, lists
from evalray.data.locations import DataFile, files_of, hub_name, is_code, suffix_of, tell_unread
from evalray.data.notices import warn
from evalray.data.source import Source, check_nesting
from evalray.data.treebank import detokenize
from evalray.errors import InputError

# The layouts of protected text: a hint with its true continuation, or a whole text.
PASSAGES: tuple[Layout, ...] = (
    (
        Field("hint", ("prompt_autocomplete",)),
        Field("truth", ("gt_autocomplete", "gt")),
        replace(TEXT, required=False),
    ),
    (TEXT,),
)
DOCUMENTS = (*PASSAGES, (MESSAGES,))
_WHOLE_FLOAT = re.compile(r"-?[0-9]+\.0")
_SENT_AS_TEXT = ("question", "hint")
_FIX_IDS = "name another column with --column id=NAME, or number the rows with --column id="


@dataclass(frozen=True)
class Row:
    """One row of the input, with every cell as text."""

    id: str
    origin: str
    """Where to find it, for messages: "news.csv, row 12"."""
    values: Mapping[str, str | None]
    """The cell of each field that has a column. None stands for a null or an absent key."""
    has_id: bool = False
    """Whether the input gave the row its id, which is otherwise its position."""
    columns: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)
    """All the columns of its table, by which a well-known data set can be recognised."""
    further: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    """The further cells that were asked for, where they are not blank."""


@dataclass(frozen=True)
class Document:
    """A whole text, such as a book or an article, with the id of its row."""

    id: str
    text: str


def read_rows(
    source: Source,
    layouts: Sequence[Layout],
    unique_ids: bool = True,
    further: Further | None = None,
) -> Iterator[Row]:
    """Stream the rows of a source, always in the same order.

    Args:
        source: What to read.
        layouts: The sets of fields that are acceptable. The first that the columns fit is used.
        unique_ids: Whether to refuse two rows with the same id.
        further: For each key of `Row.further`, the names that its column may have. These columns
            may be absent, and a list in them becomes readable text.

    Returns:
        An iterator of rows. It raises InputError, naming the place, when it reaches bad input.
    """
    seen = HashSet()
    first_has_id: bool | None = None
    for position, row in enumerate(_rows(source, layouts, further)):
        has_id = row.has_id
        if first_has_id is None:
            first_has_id = has_id
        if has_id != first_has_id:
            raise InputError(
                f"{row.origin} has {'an' if has_id else 'no'} id, unlike the rows before it. "
                f"Give every row an id, {_FIX_IDS}"
            )
        if not row.id:
            raise InputError(f"{row.origin} has an empty id. Fill it in, {_FIX_IDS}")
        if has_id and unique_ids and not seen.add(row.id):
            # Only hashes are kept, so reading again finds the other row or clears this one.
            for earlier in islice(_rows(source, layouts), position):
                if earlier.id == row.id:
                    raise InputError(
                        f"{row.origin} has the same id, {row.id[:80]!r}, as {earlier.origin}. "
                        f"Make the ids unique, {_FIX_IDS}"
                    )
        yield row


def read_documents(source: Source, nullable: bool = False) -> Iterator[Document]:
    """Stream the text of each row: its `text`, or else its messages or hint and truth, joined.

    Args:
        source: What to read.
        nullable: Whether to pass over rows whose text is null. By default they are refused, since
            a null could hide a text that was meant to be protected.

    Returns:
        An iterator of documents. Rows without text are left out, with a warning that counts them.
    """
    layouts = [tuple(replace(field, nullable=nullable) for field in one) for one in DOCUMENTS]
    empty, first = 0, ""
    for row in read_rows(source, layouts):
        if text := text_of(row):
            yield Document(row.id, text)
        else:
            empty, first = empty + 1, first or row.origin
    if empty:
        warn(f"Left out for having no text: {format_count(empty, 'row')}, the first being {first}.")


def text_of(row: Row) -> str:
    """The whole text of a row in one of the layouts of documents. A blank one is empty."""
    text = row.values.get("text") or row.values.get("messages") or ""
    if turns := turns_in(row.values.get("messages"), "messages", row.origin):
        text = "\n\n".join(turn.content for turn in turns)
    if not text.strip():
        text = " ".join(filter(None, (row.values.get("hint"), row.values.get("truth"))))
    return text if text.strip() else ""


def _rows(
    source: Source, layouts: Sequence[Layout], further: Further | None = None
) -> Iterator[Row]:
    matcher = ColumnMatcher(layouts, source.columns, further)
    nested = {field.name for layout in layouts for field in layout if field.nested}
    chats = {field.name for layout in layouts for field in layout if field.chat}
    for position, (origin, cells) in enumerate(_records(source, matcher)):
        origin = encodable(origin)
        others = further_cells(cells, matcher.further, origin)
        kept = nested | _conversations(cells, chats, origin)
        values = {
            name: _as_text(_as_json(cell, name, origin) if name in kept else cell, name, origin)
            for name, cell in cells.items()
        }
        if (values.pop(EMPTY_QUESTION, None) or "").strip():
            raise matcher.mismatch(UNLEARNING_COLUMNS, origin)
        has_id = ID.name in values
        row_id = (values.pop(ID.name) or "").strip() if has_id else str(position)
        if _WHOLE_FLOAT.fullmatch(row_id):
            row_id = row_id.removesuffix(".0")
        if not source.keep_licence and (text := values.get(TEXT.name)):
            values[TEXT.name] = work_in(text, origin)
        if source.detokenize:
            values |= {k: detokenize(text) for k, text in values.items() if text and k not in kept}
            others = {name: detokenize(text) for name, text in others.items()}
        yield Row(row_id, origin, values, has_id, matcher.columns, others)


def _records(source: Source, matcher: ColumnMatcher) -> Records:
    if name := hub_name(source.location):
        yield from read_hub(name, source, matcher)
        return
    files = _of_one_kind(files_of(source), source, matcher)
    if source.config is not None:
        raise InputError(f"--data-config is for hub data sets, but {files[0].name} is a file.")
    empty = []
    for file in files:
        records = read_file(file, source, matcher)
        if first := next(records, None):
            yield first
            yield from records
        else:
            empty.append(file.name)
    if len(empty) == len(files):
        others = ", nor do the files beside it" if len(files) > 1 else ""
        raise InputError(f"{files[0].name} holds no rows{others}.")
    for name in empty:
        warn(f"{name} holds no rows.", "files without rows")


def _of_one_kind(files: list[DataFile], source: Source, matcher: ColumnMatcher) -> list[DataFile]:
    """Texts may come with a table that lists them, and source code with its JSON and the like."""
    tables, texts = [f for f in files if f.is_table], [f for f in files if not f.is_table]
    if not tables or not texts:
        return files
    is_program = sum(is_code(suffix_of(file.name)) for file in texts) > len(tables)
    is_catalogue = source.is_catalogue and len(texts) > len(tables)
    read = read_tables if source.is_catalogue else read_file
    for table in tables:
        has_text = matcher.fits(partial(read, table, source))
        if has_text or not (
            is_program or is_catalogue or lists(partial(read, table, source), texts)
        ):
            raise InputError(
                f"The data includes both tables ({table.name}) and texts ({texts[0].name}). "
                f"Choose one kind with a glob such as 'FOLDER/*{PurePosixPath(table.name).suffix}'."
            )
    if not source.is_catalogue:  # whose reader knows which of them it has a use for
        tell_unread(tables, NO_TEXT)
    return texts


def _conversations(cells: Mapping[str, object], chats: set[str], origin: str) -> set[str]:
    """Find the fields that hold chat messages, which must never be sent as a printed list."""
    found = set()
    for name in cells.keys() & {*chats, *_SENT_AS_TEXT}:
        if is_chat(str(_as_json(cells[name], name, origin))):
            if name not in chats:
                raise InputError(
                    f"{origin}: '{name}' holds chat messages, where this command takes one text. "
                    "Save the text alone."
                )
            found.add(name)
    return found


def _as_json(cell: object, field: str, origin: str) -> object:
    if not isinstance(cell, list | tuple | dict):
        return cell
    check_nesting(cell, field, origin)
    return json.dumps(cell, ensure_ascii=False, default=str)


def _as_text(cell: object, field: str, origin: str) -> str | None:
    match cell:
        case str():
            return encodable(cell)
        case None:
            return None
        case bool():
            return str(cell).lower()
        case float() if math.isnan(cell):
            return None
        case float() if cell.is_integer():
            return str(int(cell))
        case bytes():
            try:
                return cell.decode()
            except UnicodeDecodeError:
                problem = "bytes that are not UTF-8"
        case list() | tuple():
            problem = "a list"
        case dict():
            problem = "an object"
        case _:
            return str(cell)
    raise InputError(
        f"{origin}: '{field.strip()}' holds {problem}, not text. Save one text per row, or name "
        f"another column with --column {field.strip()}=NAME."
    )


class HashSet:
    """The hashes of strings in 16 to 32 bytes each; a built-in set of them takes about 80."""

    def __init__(self) -> None:
        self._slots = array("q", [0]) * 1024
        self._size = 0

    def add(self, text: str) -> bool:
        """False when the hash was there already."""
        if 2 * self._size >= len(self._slots):
            old, self._slots = self._slots, array("q", [0]) * (2 * len(self._slots))
            for code in filter(None, old):
                self._slots[self._slot(code)] = code
        code = hash(text) or 1
        slot = self._slot(code)
        if self._slots[slot]:
            return False
        self._slots[slot] = code
        self._size += 1
        return True

    def _slot(self, code: int) -> int:
        mask = len(self._slots) - 1
        slot = code & mask
        while self._slots[slot] not in (0, code):
            slot = (slot + 1) & mask
        return slot
