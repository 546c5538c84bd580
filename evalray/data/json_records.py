"""JSON in its usual shapes: lines, an array, or an object wrapped round an array.

`json` parses every record. The scanner only steps over the brackets and commas between them, so
that a file may be larger than memory. ijson cannot take its place: it refuses the NaN that Python
writes and raw tabs in a string, names no line in its errors, and cannot limit a record's size.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice

from evalray.data import source
from evalray.data.layouts import TEXT, ColumnMatcher, Records
from evalray.data.notices import warn
from evalray.errors import InputError

_COLUMN_SAMPLE = 32
_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_TOKEN = len(r"\ud83d\ude00")

_Values = Iterator[tuple[str, object]]


class _Scanner:
    """Reads one JSON value at a time, so a file is never held whole."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self.name = name
        self.line = 1
        self._chunks = chunks
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> object:
        self.peek()
        while True:
            near_end = len(self._text) - _LONGEST_TOKEN
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.pos >= near_end or error.msg.startswith("Unterminated")
                if cut_off and self._read_more():
                    continue
                raise self._invalid(error.msg.removesuffix(" at"), error.pos) from error
            except (RecursionError, ValueError) as error:
                raise self._invalid("too deep, or too long a number", self._at) from error
            if end - self._at > source.ROW_CHARACTERS:
                raise self._too_long()
            if end < near_end or not self._read_more():  # a number may go on in the next chunk
                self._advance(end)
                return value

    def items(self) -> Iterator[object]:
        for _ in self._members("]"):
            yield self.value()

    def member_names(self) -> Iterator[str]:
        """The caller reads each key's value before asking for the next key."""
        for _ in self._members("}"):
            key = self.value()
            self._expect(":")
            yield str(key)

    def _members(self, closer: str) -> Iterator[None]:
        self.peek()
        self._advance(self._at + 1)
        while self.peek() != closer:
            yield
            if self.peek() != closer:
                self._expect(",")
        self._advance(self._at + 1)

    def _expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            problem = f"Expecting '{character}'" if found else "the file ends too soon"
            raise self._invalid(problem, self._at)
        self._advance(self._at + 1)

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is held, so that a book-length value is parsed only a few times."""
        parts = [self._text[self._at :]]
        room = source.ROW_CHARACTERS + _LONGEST_TOKEN - len(parts[0])
        if room < 0:
            raise self._too_long()
        added = 0
        while added <= min(len(parts[0]), room) and (chunk := next(self._chunks, "")):
            parts.append(chunk)
            added += len(chunk)
        if added:
            self._text, self._at = "".join(parts), 0
        return bool(added)

    def _too_long(self) -> InputError:
        return source.too_long(
            f"{self.name}, line {self.line} starts a value that",
            "Check that its quotes and brackets are closed, or save one record on each line.",
        )

    def _invalid(self, problem: str, position: int) -> InputError:
        line = self.line + self._text.count("\n", self._at, position)
        where = f" on line {line}" if line != self.line else ""
        return InputError(
            f"{self.name}, line {self.line} is not valid JSON ({problem}{where}). "
            "Mend or remove that record; if the file is cut short, copy it again."
        )


def read_json(
    chunks: Callable[[], Iterator[str]],
    name: str,
    matcher: ColumnMatcher,
    split: str | None,
    *,
    may_wrap: bool,
) -> Records:
    key = _wrapped_key(_Scanner(chunks(), name), matcher, split) if may_wrap else None
    if key is None and split is not None:
        raise InputError(f"{name} has no splits. Leave out --split.")
    scanner = _Scanner(chunks(), name)
    records = _objects(_top_level(scanner) if key is None else _under(scanner, key))
    # Writers leave out keys that have no value, so one record may not show every column.
    sample = list(islice(records, _COLUMN_SAMPLE))
    if not sample:
        return
    columns = dict.fromkeys(column for _, record in sample for column in record)
    chosen = matcher.choose(list(columns), name)
    for origin, record in chain(sample, records):
        new = [key for key in record if key not in columns]
        columns |= dict.fromkeys(new)
        # Choosing again for every new key would take quadratic time where each record has its own.
        if new and matcher.may_change(chosen, new):
            before, chosen = chosen, matcher.choose(list(columns), origin)
            for field, column in before.items():
                if chosen.get(field) != column:
                    raise InputError(
                        f"{origin} has {chosen.get(field)!r} where earlier records have "
                        f"{column!r}. Use one key throughout, or choose with --column {field}=NAME."
                    )
        yield origin, matcher.cells(record, origin)


def _objects(values: _Values) -> Iterator[tuple[str, dict[str, object]]]:
    for number, (origin, value) in enumerate(values):
        if isinstance(value, str):
            yield origin, {TEXT.name: value}
        elif value in (None, {}):
            warn(f"{origin} is an empty record, and is left out.", "empty records")
        elif not isinstance(value, dict):
            raise InputError(f'{origin} is not a record. Each should look like {{"text": "..."}}.')
        # MRQA's files open with a line that names the data set.
        elif number or list(value) != ["header"] or not isinstance(value["header"], dict):
            yield origin, value


def _top_level(scanner: _Scanner) -> _Values:
    if scanner.peek() == "[":
        yield from _numbered(scanner)
        if scanner.peek():
            raise InputError(
                f"{scanner.name}, line {scanner.line} goes on after the array has ended. "
                "Use one array, or one object on each line."
            )
    while scanner.peek():
        yield f"{scanner.name}, line {scanner.line}", scanner.value()


def _numbered(scanner: _Scanner) -> _Values:
    for number, item in enumerate(scanner.items(), 1):
        yield f"{scanner.name}, item {number}", item


def _under(scanner: _Scanner, wanted: str) -> _Values:
    for key in scanner.member_names():
        if key == wanted:
            yield from _numbered(scanner)
            return
        _skim(scanner)


def _skim(scanner: _Scanner) -> list[str]:
    """Pass over a value. If it is an array of objects, return the keys of the first few."""
    if scanner.peek() != "[":
        scanner.value()
        return []
    columns: dict[str, None] = {}
    for index, item in enumerate(scanner.items()):
        if index < _COLUMN_SAMPLE and isinstance(item, dict):
            columns |= dict.fromkeys(item)
    return list(columns)


def _wrapped_key(scanner: _Scanner, matcher: ColumnMatcher, split: str | None) -> str | None:
    """The key that holds the records, when the file is a single object wrapped round them."""
    if scanner.peek() != "{":
        return None
    members = {key: _skim(scanner) for key in scanner.member_names()}
    arrays = [key for key, columns in members.items() if columns]
    if scanner.peek() or not arrays:
        return None
    if split in arrays:
        return split
    fitting = [key for key in arrays if matcher.recognised(members[key])]
    is_record = matcher.recognised([key for key in members if key not in arrays])
    if split is not None or len(fitting) + bool(is_record) > 1:
        raise InputError(
            f"{scanner.name} holds records under {', '.join(map(repr, arrays))}. Choose with "
            "--split NAME" + (", or name it .jsonl to read it as one record." if is_record else ".")
        )
    if is_record:
        return None
    key = (fitting or arrays)[0]
    if others := [repr(other) for other in arrays if other != key]:
        warn(
            f"{scanner.name}: the records under {key!r} are read, and not those under "
            f"{', '.join(others)}.",
            "files with records that are not read",
        )
    return key
