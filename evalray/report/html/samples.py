"""The sample browser's data: the chosen samples with their texts, within a budget of bytes."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evalray.report.html.entries import Entry, metrics_of
from evalray.report.html.selection import select
from evalray.suites.analysis import COUNTS
from evalray.suites.presentation import Marks, Text
from evalray.terminal import printable

BUDGET_BYTES = 7_000_000
LONGEST_TEXT = 8000
_LONGEST_LINE = 200
# Characters shown before the mark that a long text is cut around.
_LEAD = 1000
_MOST_MARKS = 1000
_ERROR = Text("error", "Error", "alert")
# Inside a script element, these could end it or start a comment.
_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}

Cell = dict[str, Any]


@dataclass(frozen=True)
class Embedded:
    json: str
    samples: int
    total: int
    reasons: frozenset[str]


def embed(entries: Sequence[Entry], redact: bool, budget: int = BUDGET_BYTES) -> Embedded:
    view, metrics = entries[0].presentation.sample_view(), metrics_of(entries)
    # Runs of one suite need not have measured the same things.
    wanted = (name for entry in entries for name in entry.presentation.sample_view().ranked_by)
    ranked_by = [name for name in dict.fromkeys(wanted) if name in metrics] or list(metrics)[:1]
    shown = [metric for metric in metrics.values() if not metric.relative]
    texts = [text for text in view.texts if not redact or text.place == "pane"]
    texts += [] if redact else [_ERROR]
    frames = [entry.run.analysis.measurements for entry in entries]
    chosen = select(frames, [metrics[name] for name in ranked_by]).to_dict("records")
    cells = [
        dict(_read(entry, [row for row in chosen if row["run"] == run], texts, redact))
        for run, entry in enumerate(entries)
    ]
    groups = [(run, group) for run, entry in enumerate(entries) for group in entry.groups]
    group_numbers = {(run, group.name): number for number, (run, group) in enumerate(groups)}

    # Groups share most of their texts, so each is stored once.
    strings: dict[str, int] = {}
    inputs: dict[tuple[str, int], int] = {}
    samples, spent = [], 0
    for row in chosen:
        own, known = cells[row["run"]][row["id"], row["group"]], len(strings)
        sample = {
            "id": printable(row["id"][:_LONGEST_LINE]),
            "input": inputs.setdefault((row["id"], row["row_hash"]), len(inputs)),
            "group": group_numbers[row["run"], row["group"]],
            "reason": row["reason"],
            "flags": [count for count in COUNTS if row[count]],
            "values": [_rounded(row[metric.name]) for metric in shown],
            "cells": {
                column: cell
                if redact
                else {**cell, "text": strings.setdefault(cell["text"], len(strings))}
                for column, cell in own.items()
            },
        }
        added = list(islice(reversed(strings), len(strings) - known))
        spent += len(_encode([sample, *added]).encode())
        if spent > budget:
            strings = dict(islice(strings.items(), known))
            break
        samples.append(sample)

    content = {
        "groups": [{"name": printable(g.name), "run": printable(g.run)} for _, g in groups],
        "metrics": [asdict(metric) for metric in shown],
        "rankedBy": ranked_by,
        "texts": [asdict(text) for text in texts],
        "strings": list(strings),
        "samples": samples,
    }
    reasons = frozenset(sample["reason"] for sample in samples)
    return Embedded(_encode(content), len(samples), sum(map(len, frames)), reasons)


def _read(
    entry: Entry, rows: Sequence[Mapping[str, Any]], texts: Sequence[Text], redact: bool
) -> Iterator[tuple[tuple[str, str], dict[str, Cell]]]:
    """One shard at a time, and only the shards that hold one of `rows`."""
    folder, presentation = entry.run.folder, entry.presentation
    keys = {(row["id"], row["group"]) for row in rows}
    ids = pa.array({row_id for row_id, _ in keys}, pa.string())
    columns = ["id", "group", "error", *(text.column for text in presentation.sample_view().texts)]
    for shard in folder.saved_shards():
        wanted = pc.is_in(folder.read_shard(shard, ["id"])["id"], ids)
        if not pc.any(wanted).as_py():
            continue
        for sample in folder.read_shard(shard, columns).filter(wanted).to_pylist():
            if (key := (sample["id"], sample["group"])) in keys:
                yield key, _cells(sample, texts, presentation.marks(sample), redact)


def _cells(
    sample: Mapping[str, Any], texts: Sequence[Text], marks: Mapping[str, Marks], redact: bool
) -> dict[str, Cell]:
    cells = {}
    for text in texts:
        if sample[text.column] is None:
            continue
        value, own = str(sample[text.column]), marks.get(text.column, Marks())
        if redact:
            cells[text.column] = _outline(value, own)
        else:
            room = _LONGEST_LINE if text.place == "line" else LONGEST_TEXT
            cells[text.column] = _excerpt(value, own, room)
    return cells


def _outline(text: str, marks: Marks) -> Cell:
    """Only how long the text is, and where its longest marks lie."""
    spans = {
        kind: sorted(own, key=lambda span: span[0] - span[1])[:_MOST_MARKS]
        for kind, own in vars(marks).items()
        if own
    }
    return {"length": len(text), **spans}


def _excerpt(text: str, marks: Marks, room: int) -> Cell:
    """All of the text, or `room` characters around its longest mark."""
    spans = [*marks.highlighted, *marks.underlined]
    longest, _ = max(spans, key=lambda span: span[1] - span[0], default=(0, 0))
    start = max(0, min(longest - _LEAD, len(text) - room))
    end = min(start + room, len(text))
    cell: Cell = {"before": start, "after": len(text) - end}
    for kind, own in vars(marks).items():
        inside = [(max(a, start), min(b, end)) for a, b in own]
        cell[kind] = [(a - start, b - start) for a, b in inside if a < b]
    return {"text": text[start:end], **{key: value for key, value in cell.items() if value}}


def _rounded(value: float) -> float | None:
    return None if math.isnan(value) else round(value, 4)


def _encode(content: Any) -> str:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).translate(_ESCAPES)
