"""One text of a sample with its marks, cut to size or redacted, as the sample browser reads it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from evalray.suites.presentation import Marks, Shade, Text

LONGEST_TEXT = 8000
LONGEST_LINE = 200
# Characters shown before the mark that a long text is cut around.
_LEAD = 1000
_MOST_MARKS = 1000

Cell = dict[str, Any]


def cells_of(
    item: Mapping[str, Any], texts: Sequence[Text], marks: Mapping[str, Marks], redact: bool
) -> dict[str, Cell]:
    cells = {}
    for text in texts:
        if item.get(text.column) is None:
            continue
        value, own = str(item[text.column]), marks.get(text.column, Marks())
        if redact:
            cells[text.column] = _outline(value, own)
        else:
            room = LONGEST_LINE if text.place == "line" else LONGEST_TEXT
            cells[text.column] = _excerpt(value, own, room)
    return cells


def interned(cell: Cell, strings: dict[str, int]) -> Cell:
    """With each text as its number among `strings`, which gains those that it lacks."""
    if "text" not in cell:
        return cell
    own = {**cell, "text": strings.setdefault(cell["text"], len(strings))}
    if "shaded" in cell:
        own["shaded"] = [
            {**shade, "detail": interned(shade["detail"], strings)} if "detail" in shade else shade
            for shade in cell["shaded"]
        ]
    return own


def _outline(text: str, marks: Marks) -> Cell:
    """Only how long the text is, and where its longest marks lie."""
    cell: Cell = {
        kind: sorted(own, key=lambda span: span[0] - span[1])[:_MOST_MARKS]
        for kind, own in marks.spans.items()
        if own
    }
    if marks.shaded:
        cell["shaded"] = [_place(shade, 0, len(text)) for shade in marks.shaded[:_MOST_MARKS]]
    return {"length": len(text), **cell}


def _excerpt(text: str, marks: Marks, room: int) -> Cell:
    """All of the text, or `room` characters around its longest mark, or else its darkest shade."""
    darkest = max(marks.shaded, key=lambda shade: _level(shade) or 0, default=Shade(0, 0, None))
    spans = [*marks.highlighted, *marks.underlined]
    focus, _ = max(spans, key=lambda span: span[1] - span[0], default=(darkest.start, 0))
    start = max(0, min(focus - _LEAD, len(text) - room))
    end = min(start + room, len(text))
    cell: Cell = {"before": start, "after": len(text) - end}
    for kind, own in marks.spans.items():
        inside = [(max(a, start), min(b, end)) for a, b in own]
        cell[kind] = [(int(a - start), int(b - start)) for a, b in inside if a < b]
    cell["shaded"] = [
        _place(shade, start, end) | _words(shade)
        for shade in marks.shaded
        if max(shade.start, start) < min(shade.end, end)
    ]
    return {"text": text[start:end], **{key: value for key, value in cell.items() if value}}


def _place(shade: Shade, start: int, end: int) -> Cell:
    span = [int(max(shade.start, start) - start), int(min(shade.end, end) - start)]
    return {"span": span, "level": _level(shade)}


def _level(shade: Shade) -> float | None:
    if shade.level is None or math.isnan(shade.level):
        return None
    return round(min(max(float(shade.level), 0), 1), 3)


def _words(shade: Shade) -> Cell:
    detail = shade.detail and _excerpt(shade.detail, Marks(shade.highlighted), LONGEST_TEXT)
    words = {"tooltip": shade.tooltip, "note": shade.note, "detail": detail}
    return {key: value for key, value in words.items() if value}
