"""The ranked documents of a report, with their strips and passages, within a budget of text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from evalray.report.html.entries import RunEntry
from evalray.report.html.selection import in_turn
from evalray.suites.presentation import (
    DocumentKey,
    DocumentPresentation,
    DocumentSpan,
    DocumentView,
    Heat,
)

MOST_DOCUMENTS = 100
BUDGET_CHARS = 400_000
_WIDTH = 1000


@dataclass(frozen=True)
class Quoted:
    start: int
    end: int
    # (kind of mark or "", text). A redacted report has none.
    pieces: Sequence[tuple[str, str]]
    is_cut: bool


@dataclass(frozen=True)
class Track:
    """One document in one run."""

    run: str
    view: DocumentView
    # The outline of each heat, as an SVG path.
    paths: dict[Heat, str]
    quoted: Sequence[Quoted]


@dataclass(frozen=True)
class Library:
    documents: Sequence[Sequence[Track]]
    total: int
    legend: dict[Heat, str]
    width: int = _WIDTH


def library(entries: Sequence[RunEntry], redact: bool) -> Library | None:
    """Runs over the same document have their strips one under another."""
    runs = [(e.label, p) for e in entries if isinstance(p := e.presentation, DocumentPresentation)]
    if not runs:
        return None
    ranked = list(dict.fromkeys(in_turn(own.ranked_documents() for _, own in runs)))
    views: dict[DocumentKey, list[tuple[str, DocumentView]]] = {
        key: [] for key in ranked[:MOST_DOCUMENTS]
    }
    for label, own in runs:
        for view in own.documents(views.keys()):
            views[view.key].append((label, view))
    quoting = sum(bool(view.passages) for own in views.values() for _, view in own)
    room = BUDGET_CHARS // max(1, quoting)
    documents = [
        [Track(label, view, _paths(view), _quote(view, room, redact)) for label, view in own]
        for own in views.values()
    ]
    legend = {heat: text for _, own in runs for heat, text in own.legend().items()}
    return Library(documents, len(ranked), legend)


def _paths(view: DocumentView) -> dict[Heat, str]:
    edges = [round(_WIDTH * at, 1) for at in accumulate((s for _, s in view.strip), initial=0.0)]
    paths: dict[Heat, str] = {}
    for (heat, _), (left, right) in zip(view.strip, pairwise(edges), strict=True):
        paths[heat] = paths.get(heat, "") + f"M{left:g} 0H{right:g}V1H{left:g}z"
    return paths


def _quote(view: DocumentView, room: int, redact: bool) -> list[Quoted]:
    """The first passages that fit, and always one, in the text's order."""
    totals = accumulate((len(passage.text) for passage in view.passages), initial=0)
    fitting = [one for one, before in zip(view.passages, totals, strict=False) if before < room]
    return [
        Quoted(one.start, one.end, [] if redact else list(_pieces(one)), one.is_cut)
        for one in sorted(fitting, key=lambda one: one.start)
    ]


def _pieces(passage: DocumentSpan) -> Iterator[tuple[str, str]]:
    spans = sorted((a, b, kind) for kind, own in passage.marks.spans.items() for a, b in own)
    at = 0
    for start, end, kind in spans:
        yield "", passage.text[at:start]
        yield kind, passage.text[start:end]
        at = end
    yield "", passage.text[at:]
