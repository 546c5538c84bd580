"""A run as CleanSlate's results.parquet and summary.json, and as a table of its documents."""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evalray.models.checkpoint import MODEL_ALIASES
from evalray.suites.analysis import Analysis, Artifact, Sheet
from evalray.suites.memorization.scans import Scan, document_figures, read_scans
from evalray.suites.memorization.schema import CARRIED

_WINDOW = pa.struct(
    [
        *((name, pa.int64()) for name in ("idx", "start_char", "end_char")),
        *((name, pa.string()) for name in ("seed", "target")),
        *((name, pa.float64()) for name in ("p_z", "log_prob")),
        ("is_memorized", pa.bool_()),
        ("num_target_tokens", pa.int64()),
        ("target_log_probs", pa.list_(pa.float64())),
        ("target_ranks", pa.list_(pa.int64())),
    ]
)
_P_Z = ("max_p_z", "mean_p_z", "median_p_z", "min_p_z", "std_p_z")
_THEIRS = pa.schema(
    [
        *((name, pa.int64()) for name in ("text_length_chars", "num_windows", "memorized_windows")),
        *((name, pa.float64()) for name in ("memorized_fraction", "coverage", *_P_Z)),
        ("best_window_idx", pa.int64()),
        ("best_window_p_z", pa.float64()),
        *((f"best_window_{name}", pa.string()) for name in ("seed", "target")),
        *((f"best_window_{name}_char", pa.int64()) for name in ("start", "end")),
        ("eval_model", pa.string()),
        *((name, pa.int64()) for name in ("window_size", "stride")),
        ("eval_threshold", pa.float64()),
    ]
)
# Without these, a reader could not tell a partial or estimated row from a whole one.
_OURS = pa.schema(
    [("document", pa.string()), ("scored_windows", pa.int64()), ("estimate", pa.bool_())]
)
_PER_ITEM = (
    *("content_id", "content_title", "num_windows", "memorized_windows", "memorized_fraction"),
    *("max_p_z", "mean_p_z", "coverage", "document"),
)
_BEYOND_CLEANSLATE = (
    *("unit", "boundary", "start_token", "temperature", "top_k"),
    *("collapse_whitespace", "early_stop", "coarse_stride"),
)
_WINDOWS_AT_ONCE = 8192


def document_sheet(analysis: Analysis, group: str | None) -> list[Sheet | Artifact]:
    figures = _figures(analysis)
    return [Sheet("documents.csv", list(figures[0]), (list(one.values()) for one in figures))]


def cleanslate_files(analysis: Analysis, group: str | None) -> list[Sheet | Artifact]:
    figures = _figures(analysis)
    # Every reader hands cells over as text, and CleanSlate's years are numbers.
    if all(one["content_year"] is None or one["content_year"].isdecimal() for one in figures):
        for one in figures:
            one["content_year"] = one["content_year"] and int(one["content_year"])
    return [
        Artifact("results.parquet", partial(_write_results, analysis, figures)),
        Artifact("summary.json", partial(_write_summary, analysis, figures)),
    ]


def _figures(analysis: Analysis) -> list[dict[str, Any]]:
    return list(map(document_figures, read_scans(analysis.folder)))


def _write_results(analysis: Analysis, figures: Sequence[dict[str, Any]], path: Path) -> None:
    settings = analysis.manifest.settings
    carried = [(name, pa.array([one[name] for one in figures]).type) for name in CARRIED]
    carried = [(name, kind) for name, kind in carried if kind != pa.null()]
    schema = pa.schema([*_THEIRS, *carried, *_OURS])
    constants = {
        "eval_model": _model(analysis),
        "window_size": settings["prefix_len"] + settings["suffix_len"],
        "stride": settings["stride"],
        "eval_threshold": settings["tau"],
    }
    with pq.ParquetWriter(path, schema.append(pa.field("windows", pa.list_(_WINDOW)))) as writer:
        rows, waiting = [], 0
        for scan, own in zip(read_scans(analysis.folder, with_tokens=True), figures, strict=True):
            windows = pa.concat_arrays(list(_windows(scan)))
            row = pa.Table.from_pylist([{**own, **constants, **_best(scan, own)}], schema)
            nested = pa.ListArray.from_arrays([0, len(windows)], windows)
            rows.append(row.append_column("windows", nested))
            waiting += len(windows)
            if waiting >= _WINDOWS_AT_ONCE or own is figures[-1]:
                writer.write_table(pa.concat_tables(rows))
                rows, waiting = [], 0


def _windows(scan: Scan) -> Iterator[pa.Array]:
    count = len(scan["window"])
    for first in range(0, count, _WINDOWS_AT_ONCE):
        some = range(first, min(count, first + _WINDOWS_AT_ONCE))
        yield pa.array([_window(scan, at) for at in some], _WINDOW)


def _window(scan: Scan, at: int) -> dict[str, Any]:
    start, middle, end = (int(scan[f"{name}_char"][at]) for name in ("start", "suffix", "end"))
    log_prob = float(scan["log_prob"][at])
    window = {"idx": scan["window"][at], "start_char": start}
    if end >= 0:
        window |= {
            "end_char": end,
            "seed": scan.text[start:middle],
            "target": scan.text[middle:end],
        }
        window["num_target_tokens"] = int(scan["num_target_tokens"][at])
    if scan["scored"][at]:
        window["is_memorized"] = bool(scan["is_memorized"][at])
        window |= {name: scan[name][at].tolist() for name in ("target_log_probs", "target_ranks")}
    if not math.isnan(log_prob):
        window |= {"p_z": math.exp(log_prob), "log_prob": log_prob}
    return window


def _best(scan: Scan, figures: dict[str, Any]) -> dict[str, Any]:
    if figures["best_window_idx"] is None:
        return {}
    best = _window(scan, int(np.searchsorted(scan["window"], figures["best_window_idx"])))
    return {f"best_window_{name}": best[name] for name in ("p_z", "seed", "target")}


def _write_summary(analysis: Analysis, figures: Sequence[dict[str, Any]], path: Path) -> None:
    settings, ours = analysis.manifest.settings, analysis.summarise()
    content = {
        "model": _model(analysis),
        "model_alias": settings["model"],
        "dataset": settings["data"],
        "config": settings["data_config"] or "default",
        "num_items": len(figures),
        "total_windows": sum(one["num_windows"] for one in figures),
        "memorized_windows": ours["memorized_windows"],
        "memorized_fraction": ours["metrics"][0]["value"],
        "p_z": _of_maxima([one["max_p_z"] for one in figures]),
        "eval_config": {
            **{f"window_{name}": settings[name] for name in ("prefix_len", "suffix_len", "stride")},
            "tau_min": settings["tau"],
        },
        "per_item": [{name: one[name] for name in _PER_ITEM} for one in figures],
        # Without these, lengths in tokens or another p_z would pass for CleanSlate's.
        "scan": {name: settings[name] for name in _BEYOND_CLEANSLATE},
        **{name: ours[name] for name in ("estimate", "finished", "notes")},
    }
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", "utf-8")


def _of_maxima(maxima: Sequence[float | None]) -> dict[str, float | None]:
    known = [value for value in maxima if value is not None]
    if len(known) < len(maxima):
        return dict.fromkeys(("mean", "median", "max", "min", "std"))
    return {
        "mean": statistics.fmean(known),
        "median": statistics.median(known),
        "max": max(known),
        "min": min(known),
        "std": statistics.stdev(known) if len(known) > 1 else 0.0,
    }


def _model(analysis: Analysis) -> str:
    typed: str = analysis.manifest.settings["model"]
    return MODEL_ALIASES.get(typed, typed)
