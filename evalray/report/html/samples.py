"""The samples and documents that a page embeds: which ones, and their texts within a budget."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, chain, islice, pairwise, zip_longest
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evalray._util.terminal import printable
from evalray.hashing import digest
from evalray.report.entries import RunEntry, metrics_of
from evalray.suites.analysis import COUNTS, Metric
from evalray.suites.presentation import (
    LOSSES,
    DocumentKey,
    DocumentPresentation,
    DocumentSpan,
    DocumentView,
    Heat,
    Marks,
    Shade,
    Text,
)
from evalray.text.folding import foldings

T = TypeVar("T")


LONGEST_TEXT = 8000
_LONGEST_LINE = 200
# Characters shown before the mark that a long text is cut around.
_LEAD = 1000
_MOST_MARKS = 1000

Cell = dict[str, Any]

MOST_SAMPLES = 2500
_WORST_PER_GROUP = 25
_PROBLEMS_PER_GROUP = 5
_SEED = 0

BUDGET_BYTES = 7_000_000
_ERROR = Text("error", "Error", "alert")
# Inside a script element, these could end it or start a comment.
_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}

MOST_DOCUMENTS = 100
_BUDGET_CHARS = 400_000
_WIDTH = 1000


def _cells_of(
    item: Mapping[str, Any], texts: Sequence[Text], marks: Mapping[str, Marks], redact: bool
) -> dict[str, Cell]:
    """Each text of a sample with its marks, cut to size or redacted, as texts.js reads it."""
    cells = {}
    for text in texts:
        if item.get(text.column) is None:
            continue
        value, own = str(item[text.column]), marks.get(text.column, Marks())
        if redact:
            cells[text.column] = _outline(value, own)
        else:
            room = _LONGEST_LINE if text.place == "line" else LONGEST_TEXT
            cells[text.column] = _excerpt(value, own, room)
    return cells


def _interned(cell: Cell, strings: dict[str, int]) -> Cell:
    """With each text as its number among `strings`, which gains those that it lacks."""
    if "text" not in cell:
        return cell
    own = {**cell, "text": strings.setdefault(cell["text"], len(strings))}
    if "shaded" in cell:
        own["shaded"] = [
            {**shade, "detail": _interned(shade["detail"], strings)} if "detail" in shade else shade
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


def select(frames: Sequence[pd.DataFrame], ranked_by: Sequence[Metric]) -> pd.DataFrame:
    """Choose the samples to embed, in the order in which they get room.

    Each group's very worst samples lead. Then come whole ids, so that each can be read under
    every group: those of the leaders, and then a worst case, a problem and a random one in turn.
    The result has rows of the runs' measurements, with `run` (an index), `reason` and `siblings`
    (how many samples the row has in all) added.
    """
    worst = [
        _worst(frame, metric).assign(run=run)
        for run, frame in enumerate(frames)
        for metric in ranked_by
        if metric.name in frame
    ]
    unranked = frames[0][["id"]].iloc[:0].assign(place=0, run=0)
    ranked = pd.concat(worst or [unranked]).sort_values("place", kind="stable")
    problems = _in_turn(
        frame.loc[frame[problem], ["id", "group"]].groupby("group").head(_PROBLEMS_PER_GROUP)["id"]
        for frame in frames
        for problem in LOSSES
    )
    streams = {"worst": ranked["id"], "problem": problems, "random": _random_ids(frames)}
    reasons = dict.fromkeys(ranked.loc[ranked["place"] == 0, "id"], "worst")
    for row_id, reason in _in_turn(_tagged(ids, reason) for reason, ids in streams.items()):
        reasons.setdefault(row_id, reason)
    reasons |= dict.fromkeys(ranked["id"], "worst")

    chosen = pd.concat(
        [frame[frame["id"].isin(reasons)].assign(run=run) for run, frame in enumerate(frames)]
    )
    rows = chosen.groupby(["id", "row_hash"], dropna=False)
    chosen["siblings"] = rows["id"].transform("size").to_numpy()
    order = chosen["id"].map({row_id: place for place, row_id in enumerate(reasons)})
    leaders = ranked[ranked["place"] == 0].set_index("run", append=True).index
    order[chosen.set_index("run", append=True).index.isin(leaders)] = -1
    chosen = chosen.iloc[np.argsort(order.to_numpy(), kind="stable")[:MOST_SAMPLES]]
    return chosen.assign(reason=chosen["id"].map(reasons))


def _worst(frame: pd.DataFrame, metric: Metric) -> pd.DataFrame:
    counted = frame[["id", "group", metric.name]].dropna()
    ordered = counted.sort_values(metric.name, ascending=metric.better == "higher", kind="stable")
    worst = ordered.groupby("group").head(_WORST_PER_GROUP)
    return worst[["id"]].assign(place=worst.groupby("group").cumcount())


def _random_ids(frames: Sequence[pd.DataFrame]) -> Iterable[str]:
    ids = pd.concat([frame["id"] for frame in frames]).unique()
    drawn = np.random.default_rng(_SEED).choice(len(ids), min(len(ids), MOST_SAMPLES), False)
    return list(ids[drawn])


def _tagged(ids: Iterable[str], reason: str) -> Iterator[tuple[str, str]]:
    return ((row_id, reason) for row_id in ids)


def _in_turn(streams: Iterable[Iterable[T]]) -> Iterator[T]:
    return (item for item in chain.from_iterable(zip_longest(*streams)) if item is not None)


@dataclass(frozen=True)
class EmbeddedSamples:
    json: str
    samples: int
    total: int
    reasons: frozenset[str]


def embed(entries: Sequence[RunEntry], redact: bool, budget: int = BUDGET_BYTES) -> EmbeddedSamples:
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
        return EmbeddedSamples("", 0, 0, frozenset())
    chosen = select(frames, [metrics[name] for name in ranked_by]).to_dict("records")
    cells = [
        dict(read_cells(entry, [row for row in chosen if row["run"] == run], texts, redact))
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
            "id": printable(_short_id(row["id"])),
            "input": inputs.setdefault((row["id"], row["row_hash"]), len(inputs)),
            "group": group_numbers[row["run"], row["group"]],
            "reason": row["reason"],
            "siblings": int(row["siblings"]),
            "flags": [count for count in COUNTS if row[count]],
            "values": [_rounded(row.get(metric.name)) for metric in shown],
            "cells": {column: _interned(cell, strings) for column, cell in own.items()},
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
    return EmbeddedSamples(_encode(content), len(samples), sum(map(len, frames)), reasons)


def _items(entry: RunEntry, metrics: Sequence[str]) -> pd.DataFrame:
    """A row for each item. A derived group has no samples to show."""
    frame, key = entry.presentation.shown(), entry.presentation.sample_view().joined_by
    if not (saved := frame["group"].isin(entry.manifest.groups)).all():
        frame = frame[saved]
    if key == "id" or key not in frame:
        return frame
    rules = {name: "mean" for name in metrics if name in frame} | dict.fromkeys(COUNTS, "any")
    joined = frame.groupby([key, "group"], sort=False).agg({"row_hash": "first", **rules})
    return joined.rename_axis(["id", "group"]).reset_index()


def read_cells(
    entry: RunEntry, rows: Sequence[Mapping[str, Any]], texts: Sequence[Text], redact: bool
) -> Iterator[tuple[tuple[str, str], dict[str, Cell]]]:
    """One shard at a time, and only the shards that hold one of `rows`.

    The samples of an item come from one row of the input, and so lie in one shard.
    """
    folder, presentation = entry.analysis.folder, entry.presentation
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
            yield key, _cells_of(item, texts, presentation.marks(item), redact)


def _short_id(name: str) -> str:
    """Links go by the id, so two long ones must not become the same."""
    if len(name) <= _LONGEST_LINE:
        return name
    half = _LONGEST_LINE // 2
    return f"{name[:half]}…{digest(name)[:6]}…{name[-half:]}"


def _rounded(value: float | None) -> float | None:
    return round(float(value), 6) if value is not None and math.isfinite(value) else None


def _encode(content: Any) -> str:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).translate(_ESCAPES)


@dataclass(frozen=True)
class Quoted:
    start: int
    end: int
    # (kind of mark or "", text). A redacted report has none.
    pieces: Sequence[tuple[str, str]]
    is_cut: bool


@dataclass(frozen=True)
class DocumentStrip:
    """One document in one run."""

    run: str
    view: DocumentView
    # The outline of each heat, as an SVG path.
    paths: dict[Heat, str]
    quoted: Sequence[Quoted]


@dataclass(frozen=True)
class DocumentList:
    documents: Sequence[Sequence[DocumentStrip]]
    total: int
    legend: dict[Heat, str]
    width: int = _WIDTH


def list_documents(entries: Sequence[RunEntry], redact: bool) -> DocumentList | None:
    """Runs over the same document have their strips one under another."""
    runs = [(e.label, p) for e in entries if isinstance(p := e.presentation, DocumentPresentation)]
    if not runs:
        return None
    ranked = list(dict.fromkeys(_in_turn(own.ranked_documents() for _, own in runs)))
    views: dict[DocumentKey, list[tuple[str, DocumentView]]] = {
        key: [] for key in ranked[:MOST_DOCUMENTS]
    }
    for label, own in runs:
        for view in own.documents(views.keys()):
            views[view.key].append((label, view))
    quoting = sum(bool(view.passages) for own in views.values() for _, view in own)
    room = _BUDGET_CHARS // max(1, quoting)
    documents = [
        [
            DocumentStrip(label, view, _paths(view), _quote(view, room, redact))
            for label, view in own
        ]
        for own in views.values()
    ]
    legend = {heat: text for _, own in runs for heat, text in own.legend().items()}
    return DocumentList(documents, len(ranked), legend)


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
