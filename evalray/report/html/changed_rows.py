"""The rows of a comparison that changed most, with A's text beside B's."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from evalray.report.html.samples import read_cells
from evalray.report.redaction import RedactedRun
from evalray.report.run import Run
from evalray.report.verdicts import Comparison
from evalray.suites.analysis import Metric

_MOST_COPIES = 3
# A change under this share of the largest is not worth a reader's time.
_TRIFLING = 0.1
# The characters shown of a text, and those of them before its longest mark.
_ROOM, _LEAD = 1200, 200

# A row's id and its group.
Key = tuple[str, str]


@dataclass(frozen=True)
class Pane:
    label: str
    # Each with whether it is marked.
    pieces: Sequence[tuple[bool, str]]
    is_cut_before: bool
    is_cut_after: bool

    @property
    def is_brief(self) -> bool:
        """Such as a question, which needs no fold."""
        is_cut = self.is_cut_before or self.is_cut_after
        return not is_cut and 0 < sum(len(text) for _, text in self.pieces) <= _LEAD


@dataclass(frozen=True)
class RowPair:
    id: str
    group: str
    metric: Metric
    # None where the row failed in A.
    value_a: float | None
    value_b: float
    is_new_copy: bool
    # Whether a smaller copy in B, or a higher score, may be called better.
    earns_credit: bool
    a: Sequence[Pane]
    b: Sequence[Pane]
    # What is the same on both sides, such as the protected text.
    shared: Sequence[Pane]

    @property
    def size(self) -> float:
        return abs(self.value_b - (self.value_a or 0))

    @property
    def is_worse(self) -> bool:
        rose = self.value_a is None or self.value_b > self.value_a
        return self.is_new_copy or rose == (self.metric.better == "lower")


def row_pairs(comparison: Comparison) -> list[RowPair]:
    """The longest new copies, by any measure, and then the largest changes."""
    rows = comparison.changed_rows
    least = _TRIFLING * max((abs(row.value_b - row.value_a) for row in rows), default=0)
    chosen: dict[tuple[str, str, str], tuple[str, float | None, float]] = {
        (row.id, row.group_a, row.group_b): (row.metric, row.value_a, row.value_b)
        for row in rows
        if abs(row.value_b - row.value_a) >= least
    }
    excerpts = {
        (row.id, row.group_a, row.group_b): (row.output_a, row.output_b)
        for row in rows
        if row.output_a is not None and row.output_b is not None
    }
    credited = {group.b.group for group in comparison.groups if group.earns_credit}
    copies = {
        (copy.id, group.a.group, group.b.group): copy
        for group in comparison.groups
        for copy in group.new_copies
    }
    longest = sorted(copies, key=lambda key: -copies[key].words_b)[:_MOST_COPIES]
    for key in dict.fromkeys([*(key for key in chosen if key in copies), *longest]):
        chosen[key] = (copies[key].measure, copies[key].words_a, copies[key].words_b)
    run_a, run_b = comparison.runs
    texts_a = dict(_panes(run_a, {(name, group) for name, group, _ in chosen}))
    texts_b = dict(_panes(run_b, {(name, group) for name, _, group in chosen}))
    pairs = []
    for key, (measure, before, after) in chosen.items():
        name, group_a, group_b = key
        a, b = texts_a.get((name, group_a), []), texts_b.get((name, group_b), [])
        if not (a or b) and key in excerpts:
            a, b = ([(_pane("Excerpt", text, ()), text)] for text in excerpts[key])
        shared = [pane for pane, whole in b if (pane.label, whole) in _wholes(a)]
        labels = {pane.label for pane in shared}
        own_a, own_b = ([pane for pane, _ in one if pane.label not in labels] for one in (a, b))
        metric = run_a.analysis.describe(measure)
        if key in copies and metric.label == measure:
            metric = Metric(measure, "Words copied at length", 0, None, "lower")
        group = group_b if len(comparison.groups) > 1 else ""
        flags = (key in copies, group_b in credited)
        pairs.append(RowPair(name, group, metric, before, after, *flags, own_a, own_b, shared))
    return sorted(pairs, key=lambda pair: (not pair.is_new_copy, not pair.is_worse, -pair.size))


def _wholes(panes: Sequence[tuple[Pane, str]]) -> set[tuple[str, str]]:
    return {(pane.label, whole) for pane, whole in panes}


def _panes(run: Run, keys: Collection[Key]) -> Iterator[tuple[Key, list[tuple[Pane, str]]]]:
    """Each text to show, and all of it that was read."""
    if isinstance(run, RedactedRun) or not keys:
        return
    presentation = run.entry.presentation
    # In a suite that answers for each work, a row is a work, and its worst conversation shows.
    if works := [row for row in presentation.works() if (row.document, row.group) in keys]:
        for row, view in presentation.work_views(works):
            turn = max(view.turns[::-1], key=lambda one: _longest(one.marks)[0], default=None)
            shown = [(turn.speaker, turn)] if turn else []
            shown.append(("The work", view.original))
            panes = [(_pane(label, one.text, one.marks), one.text) for label, one in shown]
            yield (row.document, row.group), panes
        return
    every = presentation.sample_view().texts
    # Where the model's answer is a line, so is the question that it answers.
    places = {"pane", *(text.place for text in every if text.column == run.analysis.shown_column)}
    texts = [text for text in every if text.place in places]
    rows = [{"id": name, "group": group} for name, group in keys]
    for key, cells in read_cells(run.entry, rows, texts, False) if texts else ():
        panes = []
        for text in texts:
            if cell := cells.get(text.column):
                marks = cell.get("highlighted") or cell.get("underlined", ())
                cuts = ("before" in cell, "after" in cell)
                panes.append((_pane(text.label, cell["text"], marks, cuts), cell["text"]))
        yield key, panes


def _longest(marks: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """Its length and its start."""
    return max(((end - start, start) for start, end in marks), default=(0, 0))


def _pane(
    label: str,
    text: str,
    marks: Sequence[tuple[int, int]],
    cuts: tuple[bool, bool] = (False, False),
) -> Pane:
    first = at = max(0, min(_longest(marks)[1] - _LEAD, len(text) - _ROOM))
    last, pieces = min(first + _ROOM, len(text)), []
    for start, end in sorted(marks):
        if (start := max(start, at)) < (end := min(end, last)):
            pieces += [(False, text[at:start]), (True, text[start:end])]
            at = end
    pieces.append((False, text[at:last]))
    shown = [piece for piece in pieces if piece[1]]
    return Pane(label, shown, cuts[0] or first > 0, cuts[1] or last < len(text))
