"""CSV in which no cell is a formula."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence

logger = logging.getLogger(__name__)

# Some spreadsheets also take the full-width forms for the signs.
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]| *[\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def csv_lines(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    yield ",".join(columns) + "\n"
    defused = 0
    for row in rows:
        cells = []
        for value in row:
            if isinstance(value, str) and _is_formula(value):
                value, defused = f"'{value}", defused + 1
            cells.append(_cell(value))
        yield ",".join(cells) + "\n"
    if defused:
        logger.warning(
            "%d cells got a leading ' so that spreadsheets do not run them as formulas. "
            "--format jsonl keeps every text exactly.",
            defused,
        )


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NEGATIVE_NUMBER.fullmatch(text)


def _cell(value: object) -> str:
    """Text is always quoted, since spreadsheets may also split at semicolons and tabs."""
    if value is None:
        return ""
    if isinstance(value, int | float):
        return str(value)
    text = value if isinstance(value, str) else json.dumps(value)
    return '"' + text.replace('"', '""') + '"'
