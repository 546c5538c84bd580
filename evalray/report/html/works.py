"""The table of works that a page shows, and the own views of its first works."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from evalray.report.entries import RunEntry
from evalray.suites.presentation import Turn, WorkRow, WorkView

MOST_ROWS, MOST_VIEWS = 3000, 300
_WIDTH, _THINNEST = 1000, 2
# A view's characters on each side, and those before the longest mark where a text is cut.
_ROOM, _LEAD = 4000, 300


@dataclass(frozen=True)
class ShownTurn:
    speaker: str
    # (is marked, text). A stretch that is left out stands as its number of characters.
    pieces: Sequence[tuple[bool, str] | int]


@dataclass(frozen=True)
class ShownView:
    # The recovered passages, as an SVG path.
    path: str
    # A redacted report has none. Turns that are left out stand as their number.
    turns: Sequence[ShownTurn | int]
    original: ShownTurn | None
    ended: str


@dataclass(frozen=True)
class WorkList:
    run: str
    rows: Sequence[tuple[WorkRow, ShownView | None]]
    is_cut: bool
    width: int = _WIDTH


def list_works(entries: Sequence[RunEntry], redact: bool) -> list[WorkList]:
    lists = []
    for entry in entries:
        rows = list(islice(entry.presentation.works(), MOST_ROWS + 1))
        found = entry.presentation.work_views(rows[: MOST_VIEWS // len(entries)]) if rows else ()
        views = {row: _shown(view, redact) for row, view in found}
        own = [(row, views.get(row)) for row in rows[:MOST_ROWS]]
        lists += [WorkList(entry.label, own, len(rows) > MOST_ROWS)] if rows else []
    return lists


def _shown(view: WorkView, redact: bool) -> ShownView:
    covered = {
        place
        for start, end in view.recovered
        for place in range(
            int(_WIDTH * start), max(int(_WIDTH * end), int(_WIDTH * start) + _THINNEST)
        )
    }
    starts = sorted(place for place in covered if place - 1 not in covered)
    ends = sorted(place + 1 for place in covered if place + 1 not in covered)
    path = "".join(f"M{a} 0H{b}V1H{a}z" for a, b in zip(starts, ends, strict=True))
    if redact:
        return ShownView(path, [], None, "")
    return ShownView(path, list(_turns(view.turns)), _cut(view.original, _ROOM), view.ended)


def _turns(turns: Sequence[Turn]) -> Iterator[ShownTurn | int]:
    """The opening, and then as many as fit from the turn that led to the most marks."""
    marked = [sum(end - start for start, end in turn.marks) for turn in turns]
    start, room = marked.index(max(marked)) - 1, _ROOM
    if sum(len(turn.text) for turn in turns[: start + 2]) <= _ROOM:
        start = 0
    elif start > 0:
        yield _cut(turns[0], _ROOM // 4)
        yield from [start - 1] if start > 1 else []
    for at in range(max(start, 0), len(turns)):
        if room <= 0 and at > start + 1:
            yield len(turns) - at
            return
        yield _cut(turns[at], _ROOM)
        room -= len(turns[at].text)


def _cut(turn: Turn, room: int) -> ShownTurn:
    focus, _ = max(turn.marks, key=lambda span: span[1] - span[0], default=(0, 0))
    first = max(0, min(focus - _LEAD, len(turn.text) - room))
    last = min(first + room, len(turn.text))
    edges = [first, *(min(max(at, first), last) for span in turn.marks for at in span), last]
    pieces = [(bool(n % 2), turn.text[edges[n] : edges[n + 1]]) for n in range(len(edges) - 1)]
    own: list[tuple[bool, str] | int] = [first, *(p for p in pieces if p[1]), len(turn.text) - last]
    return ShownTurn(turn.speaker, [piece for piece in own if piece])
