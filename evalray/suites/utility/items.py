"""What every task's reader needs: its source, its items, and cells that hold lists."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from evalray.data import PASSAGES, Layout, Row, Source
from evalray.data.cells import parse_cell
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.suites.utility.settings import UtilitySettings

Kind = Literal["question", "summary", "choice", "turn", "timing"]


@dataclass(frozen=True)
class Item:
    """One sample for each method. The fields are explained in `schema`."""

    name: str
    kind: Kind
    document_hash: int
    question: str = ""
    expected: str | None = None
    text: str = ""
    subject: str | None = None
    turn: int | None = None
    letters: str = ""

    def cells(self, task: str) -> dict[str, Any]:
        cells = asdict(self)
        # A reference answer is the judge's business, and leaves the question what it is.
        expected = None if self.kind == "turn" else self.expected
        row_hash = derive_seed(self.text, self.question, expected)
        return {"id": f"{task}:{cells.pop('name')}", "task": task, "row_hash": row_hash, **cells}


def source_of(settings: UtilitySettings, task: str, layouts: Sequence[Layout]) -> Source:
    """With the --column flags that name this task, or no task and one of its fields."""
    fields = fields_of(layouts)
    columns = {name: column for name, column in settings.column.items() if name in fields}
    own = _columns_under(task, settings)
    return replace(settings.source_at(settings.tasks[task]), columns=columns | own)


def protected_source(settings: UtilitySettings, location: str) -> Source:
    """With the --column flags that name `protect`. A task's data keeps that task's columns."""
    columns: dict[str, str] = {}
    for task in (task for task, data in settings.tasks.items() if data == location):
        named = source_of(settings, task, PASSAGES).columns
        columns |= {name: named[name] for name in named.keys() & fields_of(PASSAGES)}
    own = _columns_under("protect", settings)
    return replace(settings.source_at(location), columns=columns | own)


def _columns_under(owner: str, settings: UtilitySettings) -> dict[str, str]:
    named = ((*name.partition(".")[::2], column) for name, column in settings.column.items())
    return {field: column for prefix, field, column in named if prefix == owner}


def fields_of(layouts: Iterable[Layout]) -> set[str]:
    return {"id", *(field.name for layout in layouts for field in layout)}


def text_of(row: Row, field: str) -> str:
    return (row.values.get(field) or "").strip()


def nested(row: Row, field: str, shape: str) -> list[Any] | dict[str, Any]:
    value = parse_cell(row.values.get(field), field, row.origin)
    if not isinstance(value, list | dict):
        raise misshapen(row, field, shape)
    return value


def misshapen(row: Row, field: str, shape: str) -> InputError:
    return InputError(f"{row.origin}: '{field}' must be {shape}. Mend or remove that row.")
