"""Tables for standard output. No cell is ever cut, and text stays text."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from evalray._util.terminal import printable
from evalray.suites.charts import Table

GAP = 2
_LEAST_FOR_NAMES = 20


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


@dataclass(frozen=True)
class Column:
    header: str
    cells: Sequence[str]
    left: bool = False
    # One for each cell.
    styles: Sequence[str] | None = None

    @property
    def width(self) -> int:
        return max(cell_len(one_line(text)) for text in (self.header, *self.cells))


def columns_of(table: Table) -> list[Column]:
    return [
        Column(header, [row[place] for row in table.rows], left=table.holds_words(place))
        for place, header in enumerate(table.columns)
    ]


def table_width(columns: Sequence[Column]) -> int:
    return sum(column.width + GAP for column in columns) - GAP


class Screen:
    """Standard output."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False)
        self.width = self._console.width
        self.ascii_only = self._console.options.ascii_only

    def line(self, text: str = "", style: str = "") -> None:
        """Never broken, so that a path can be copied."""
        self._console.print(Text(self._safe(text), style), soft_wrap=True)

    def paragraph(self, text: str, style: str = "", indent: int = 0) -> None:
        width = max(self.width - indent, 20)
        for line in Text(self._safe(text)).wrap(self._console, width, overflow="fold"):
            self.line(" " * indent + line.plain.rstrip(), style)

    def arrow(self, better: str) -> str:
        """For a metric whose "lower" or "higher" values are better."""
        down, up = ("(-)", "(+)") if self.ascii_only else ("↓", "↑")
        return down if better == "lower" else up

    def room_beside(self, names: Column) -> int:
        """Very long names go on lines of their own, and so leave room for the numbers."""
        return self.width - min(names.width, self.width // 2) - GAP

    def table(self, names: Column, columns: Sequence[Column]) -> None:
        """A name too long to fit beside its numbers gets a line of its own."""
        room = self.width - table_width(columns) - GAP
        widths = [cell_len(self._safe(name)) for name in names.cells]
        name_width = max([len(names.header), *(width for width in widths if width <= room)])
        every = [names, *columns]
        sizes = [name_width, *(column.width for column in columns)]
        self._row(every, sizes, [column.header for column in every], ["bold"] * len(every))
        self.line(("-" if self.ascii_only else "─") * (sum(sizes) + GAP * len(columns)), "dim")
        for row, width in enumerate(widths):
            cells = [column.cells[row] for column in every]
            if width > name_width:
                self.line(cells[0])
                cells[0] = ""
            self._row(every, sizes, cells, [c.styles[row] if c.styles else "" for c in every])

    def folded_table(self, names: Column, columns: Sequence[Column]) -> None:
        """As many tables as the columns need, each with the names, and a blank line after each."""
        room = self.room_beside(names)
        if table_width(columns) <= self.width - _LEAST_FOR_NAMES:
            room = self.width
        parts: list[list[Column]] = [[]]
        for column in columns:
            if parts[-1] and table_width([*parts[-1], column]) > room:
                parts.append([])
            parts[-1].append(column)
        for part in parts:
            self.table(names, part)
            self.line()

    def _row(
        self, columns: Sequence[Column], sizes: list[int], cells: list[str], styles: list[str]
    ) -> None:
        line = Text()
        for column, size, cell, style in zip(columns, sizes, cells, styles, strict=True):
            text = self._safe(cell)
            padding = " " * (size - cell_len(text))
            before, after = ("", padding) if column.left else (padding, "")
            line.append(before).append(text, style).append(after + " " * GAP)
        line.rstrip()
        self._console.print(line, soft_wrap=True)

    def _safe(self, text: str) -> str:
        encoding = self._console.encoding
        return one_line(text).encode(encoding, "backslashreplace").decode(encoding)
