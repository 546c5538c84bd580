"""The sample browser's data: the chosen samples with their texts, within a budget of bytes."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, islice
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evalray.report.html.cells import LONGEST_LINE, Cell, cells_of, interned
from evalray.report.html.entries import RunEntry, metrics_of
from evalray.report.html.selection import select
from evalray.suites.analysis import COUNTS
from evalray.suites.presentation import Text
from evalray.terminal import printable
from evalray.text.folding import foldings

BUDGET_BYTES = 7_000_000
_ERROR = Text("error", "Error", "alert")
# Inside a script element, these could end it or start a comment.
_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}


@dataclass(frozen=True)
class Embedded:
    json: str
    samples: int
    total: int
    reasons: frozenset[str]


def embed(entries: Sequence[RunEntry], redact: bool, budget: int = BUDGET_BYTES) -> Embedded:
    views = [entry.presentation.sample_view() for entry in entries]
    metrics = {metric.name: metric for view in views for metric in view.values}
    metrics = metrics or metrics_of(entries)
    # Runs of one suite need not have measured the same things.
    wanted = (name for view in views for name in view.ranked_by)
    ranked_by = [name for name in dict.fromkeys(wanted) if name in metrics] or list(metrics)[:1]
    shown = [metric for metric in metrics.values() if not metric.relative]
    by_column = {text.column: text for view in views for text in view.texts}
    texts = [text for text in by_column.values() if not redact or text.place == "pane"]
    texts += [] if redact else [_ERROR]
    frames = [_items(entry, list(metrics)) for entry in entries]
    if not any(map(len, frames)):
        return Embedded("", 0, 0, frozenset())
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
            "id": printable(row["id"][:LONGEST_LINE]),
            "input": inputs.setdefault((row["id"], row["row_hash"]), len(inputs)),
            "group": group_numbers[row["run"], row["group"]],
            "reason": row["reason"],
            "flags": [count for count in COUNTS if row[count]],
            "values": [_rounded(row.get(metric.name)) for metric in shown],
            "cells": {column: interned(cell, strings) for column, cell in own.items()},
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
        "foldings": foldings({*chain(*strings, *(sample["id"] for sample in samples))}),
    }
    reasons = frozenset(sample["reason"] for sample in samples)
    return Embedded(_encode(content), len(samples), sum(map(len, frames)), reasons)


def _items(entry: RunEntry, metrics: Sequence[str]) -> pd.DataFrame:
    """A row for each item. A derived group has no samples to show."""
    frame, key = entry.presentation.shown(), entry.presentation.sample_view().joined_by
    if not (saved := frame["group"].isin(entry.run.manifest.groups)).all():
        frame = frame[saved]
    if key == "id" or key not in frame:
        return frame
    rules = {name: "mean" for name in metrics if name in frame} | dict.fromkeys(COUNTS, "any")
    joined = frame.groupby([key, "group"], sort=False).agg({"row_hash": "first", **rules})
    return joined.rename_axis(["id", "group"]).reset_index()


def _read(
    entry: RunEntry, rows: Sequence[Mapping[str, Any]], texts: Sequence[Text], redact: bool
) -> Iterator[tuple[tuple[str, str], dict[str, Cell]]]:
    """One shard at a time, and only the shards that hold one of `rows`.

    The samples of an item come from one row of the input, and so lie in one shard.
    """
    folder, presentation = entry.run.folder, entry.presentation
    view = presentation.sample_view()
    keys = {(row["id"], row["group"]) for row in rows}
    ids = pa.array({row_id for row_id, _ in keys}, pa.string())
    own = view.columns or [text.column for text in view.texts]
    columns = list(dict.fromkeys(["id", "group", "error", view.joined_by, *own]))
    for shard in folder.saved_shards():
        wanted = pc.is_in(folder.read_shard(shard, [view.joined_by])[view.joined_by], ids)
        if not pc.any(wanted).as_py():
            continue
        table = folder.read_shard(shard, columns).filter(wanted)
        places: dict[tuple[str, str], list[int]] = {}
        pairs = zip(table[view.joined_by].to_pylist(), table["group"].to_pylist(), strict=True)
        for place, key in enumerate(pairs):
            if key in keys:
                places.setdefault(key, []).append(place)
        for key, some in places.items():
            samples = table.take(some).to_pylist()
            error = next(filter(None, (sample["error"] for sample in samples)), None)
            item = {"error": error, **presentation.item(samples)}
            yield key, cells_of(item, texts, presentation.marks(item), redact)


def _rounded(value: float | None) -> float | None:
    return round(float(value), 6) if value is not None and math.isfinite(value) else None


def _encode(content: Any) -> str:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).translate(_ESCAPES)
