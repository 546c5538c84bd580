"""The rows that changed most between two runs, with a look at their outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from rapidfuzz.distance import Prefix

from evalray.report.pairing import Alignment, Contender
from evalray.report.run import Run
from evalray.suites.analysis import Metric

_ROWS = 5
_EXCERPT = 140
_LEAD_IN = 30


@dataclass(frozen=True)
class ChangedRow:
    id: str
    group_a: str
    group_b: str
    metric: str
    value_a: float
    value_b: float
    # Excerpts that start just before the outputs part.
    output_a: str | None = None
    output_b: str | None = None


def most_changed(
    pairs: Sequence[tuple[Contender, Contender]], alignments: Sequence[Alignment], metric: Metric
) -> list[ChangedRow]:
    """All pairs come from the same two runs."""
    found = []
    for (a, b), aligned in zip(pairs, alignments, strict=True):
        before, after = (frame[metric.name] for frame in aligned.frames)
        sizes = (after - before).abs()
        for row in sizes[sizes > 0].nlargest(_ROWS).index:
            found.append((row, a.group, b.group, float(before[row]), float(after[row])))
    found = sorted(found, key=lambda row: -abs(row[4] - row[3]))[:_ROWS]
    if not found or not (column := pairs[0][0].run.analysis.shown_column):
        return [ChangedRow(row, a, b, metric.name, x, y) for row, a, b, x, y in found]
    texts_a, texts_b = (_texts(side.run, column, [row[0] for row in found]) for side in pairs[0])
    changed = []
    for row, group_a, group_b, value_a, value_b in found:
        # A row that sums up several samples has no text.
        text_a, text_b = texts_a.get((row, group_a)), texts_b.get((row, group_b))
        excerpts = (None, None) if text_a is None or text_b is None else _excerpts(text_a, text_b)
        changed.append(ChangedRow(row, group_a, group_b, metric.name, value_a, value_b, *excerpts))
    return changed


def _texts(run: Run, column: str, ids: Sequence[str]) -> dict[tuple[str, str], str]:
    wanted = pa.array(ids)
    return {
        (sample["id"], sample["group"]): sample[column] or ""
        for shard in run.folder.shards(["id", "group", column])
        for sample in shard.filter(pc.is_in(shard["id"], wanted)).to_pylist()
    }


def _excerpts(a: str, b: str) -> tuple[str, str]:
    a, b = " ".join(a.split()), " ".join(b.split())
    shared = 0 if a == b else Prefix.similarity(a, b)
    start = shared - _LEAD_IN if shared > _EXCERPT - _LEAD_IN else 0

    def cut(text: str) -> str:
        end = start + _EXCERPT
        return ("..." if start else "") + text[start:end] + ("..." if len(text) > end else "")

    return cut(a), cut(b)
