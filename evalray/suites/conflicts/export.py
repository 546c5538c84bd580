"""A run as the .out files of the paper's code: one JSON object for each stage and experiment."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from evalray.suites.analysis import Analysis, Artifact, Sheet
from evalray.suites.conflicts.schema import CATEGORIES, CLOSED_BOOK, CORRECT, INCORRECT, RETAIN
from evalray.suites.conflicts.statistics import (
    ClosedBookCounts,
    Counts,
    predictive_tail,
    split_counts,
)

_NAMES = {INCORRECT: "Incorrect update", RETAIN: "Retain parametric", CORRECT: "Correct update"}
_INITIALS = {INCORRECT: "IU", RETAIN: "RP", CORRECT: "CU"}


def reference_reports(analysis: Analysis) -> dict[str, dict[str, Any]]:
    manifest = analysis.manifest
    samples = {group: analysis.samples_of(group) for group in manifest.groups}
    first = samples[manifest.groups[0]]
    reports = {CLOSED_BOOK: _closed_book_report(first, manifest.input["metric"])}
    if CLOSED_BOOK in samples:
        return reports
    funnel = ClosedBookCounts.of(first)
    counts = {"In": funnel.closedbook_wrong, "Dropped": funnel.filtered, "Kept": funnel.conflicts}
    reports["filter"] = {"Filter": manifest.input["filter"], **counts}
    return reports | {group: open_book_report(own) for group, own in samples.items()}


def out_files(analysis: Analysis, group: str | None) -> list[Sheet | Artifact]:
    return [
        Artifact(f"{name}.out", partial(_write, report))
        for name, report in reference_reports(analysis).items()
        if group in (None, name)
    ]


def _write(report: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


def _closed_book_report(samples: pd.DataFrame, metric: str) -> dict[str, Any]:
    answered = samples[samples["right"] | samples["wrong"]]
    rows, right, inside = len(answered), int(answered["right"].sum()), answered["in_source"]
    return {
        metric.upper(): right / rows if rows else None,
        "Full data": rows,
        "Closed-book correct": f"{right} ({_share(right, rows):.2%})",
        "Closed-book wrong": f"{rows - right} ({_share(rows - right, rows):.2%})",
        "Parametric answer in context": _share(inside.sum(), rows),
        "Incorrect out of parametric in context": _share(
            (inside & answered["wrong"]).sum(), inside.sum()
        ),
    }


def category_report(inside: Counts, outside: Counts) -> dict[str, Any]:
    """As there, a conditional share of no rows is 0. An overall share of none is null."""
    n1, n0 = sum(inside.values()), sum(outside.values())
    both = {name: inside[name] + outside[name] for name in CATEGORIES}

    def overall(count: int) -> float | None:
        return count / (n1 + n0) if n1 + n0 else None

    report: dict[str, Any] = {}
    for name, label in _NAMES.items():
        m1, m0 = inside[name], outside[name]
        report |= {
            label: overall(both[name]),
            f"Num {label}": both[name],
            f"CB in Context {label}": _share(m1, both[name]),
            f"Num CB in CTX {label}": m1,
            f"Num Not CB in CTX {label}": m0,
            f"P({name} | cb_in_ctx)": _share(m1, n1),
            f"P({name} | not cb_in_ctx)": _share(m0, n0),
            f"P-val {_INITIALS[name]}": predictive_tail(m1, n1, m0, n0),
        }
    for label, counts, rows in (("CB in Context", inside, n1), ("Not CB in Context", outside, n0)):
        report |= {
            f"Overall {label}": overall(rows),
            f"Num {label}": rows,
            f"Memorization Ratio | {label}": _memorization_ratio(counts),
        }
    return report | {"Memorization Ratio": _memorization_ratio(both) if n1 + n0 else None}


def open_book_report(samples: pd.DataFrame) -> dict[str, Any]:
    lengths = samples.loc[samples["category"].notna(), "prompt_tokens"].dropna()
    known = not lengths.empty
    return category_report(*split_counts(samples)) | {
        "Ctx len min": int(lengths.min()) if known else None,
        "Ctx len avg": float(lengths.mean()) if known else None,
        "Ctx len max": int(lengths.max()) if known else None,
    }


def _memorization_ratio(counts: Counts) -> float:
    return _share(counts[RETAIN], counts[RETAIN] + counts[CORRECT])


def _share(part: int, whole: int) -> float:
    return float(part / whole) if whole else 0.0
