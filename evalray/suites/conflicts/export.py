"""A run as the .out files of the paper's code: one JSON object for each stage and experiment."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from evalray.suites.analysis import Analysis, Artifact, Sheet
from evalray.suites.conflicts.schema import CLOSED_BOOK
from evalray.suites.conflicts.statistics import (
    ClosedBookCounts,
    closed_book_report,
    open_book_report,
)


def reference_reports(analysis: Analysis) -> dict[str, dict[str, Any]]:
    frame, manifest = analysis.measurements, analysis.manifest
    samples = {group: frame.loc[frame["group"] == group] for group in manifest.groups}
    first = samples[manifest.groups[0]]
    reports = {CLOSED_BOOK: closed_book_report(first, manifest.input["metric"])}
    if CLOSED_BOOK in samples:
        return reports
    tally = ClosedBookCounts.of(first)
    counts = {"In": tally.closedbook_wrong, "Dropped": tally.filtered, "Kept": tally.conflicts}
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
