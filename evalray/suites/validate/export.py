"""A run's results as CleanSlate's MODEL.json."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from evalray.models.checkpoint import MODEL_ALIASES
from evalray.runs.manifest import now
from evalray.suites.analysis import Analysis
from evalray.suites.validate.aggregate import Measure

ByBenchmark = Mapping[str, Sequence[Measure]]
_TAKEN = ("manifest", "summary", "aggregates")


def results_file(model: str) -> str:
    """CleanSlate's clean name: the id's last part, in lower case and without dots."""
    last = Path(MODEL_ALIASES.get(model, model)).expanduser().resolve().name
    name = re.sub(r"[^\w-]", "_", last.lower())[:200] or "model"
    return f"{name}_model.json" if name in _TAKEN else f"{name}.json"


def write_results(
    analysis: Analysis, measures: ByBenchmark, leading: ByBenchmark, group: str | None, path: Path
) -> None:
    """By default those of the group with no takedown, or else of the first."""
    manifest = analysis.manifest
    group = group or manifest.input["baseline"] or manifest.groups[0]
    typed = manifest.settings["model"]
    model = MODEL_ALIASES.get(typed, typed)
    content = {
        "model_name": model,
        "timestamp": manifest.timings.finished or now(),
        "method": group,
        "finished": len(analysis.measurements) == manifest.samples,
        "benchmarks": {
            name: {"benchmark_name": name, "model_name": model}
            | _results(analysis, name, group, measures[name], leading[name])
            for name, benchmark in manifest.input["benchmarks"].items()
            if group in benchmark["groups"] and leading[name]
        },
    }
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", "utf-8")


def _results(
    analysis: Analysis,
    name: str,
    group: str,
    measures: Sequence[Measure],
    leading: Sequence[Measure],
) -> dict[str, Any]:
    lead = leading[0]
    found = {one.name: analysis.figure(group, one.name) for one in measures}
    frame = analysis.measurements
    own = frame[(frame["task"] == name) & (frame["group"] == group)]
    values = own[lead.name].dropna()
    is_counted = lead.is_share and values.isin((0, 1)).all()
    subtasks = analysis.manifest.input["benchmarks"][name]["subtasks"]
    return {
        "accuracy": found[lead.name].value,
        "num_correct": int(values.sum()) if is_counted else None,
        "num_total": found[lead.name].n,
        "per_subset": {
            one.owner: found[one.name].value
            for one in measures
            if one.key == lead.key and one.owner != name and one.owner in subtasks
        },
        # Benchmarks share shards and workers, so none has a time of its own.
        "eval_time_seconds": None,
        "metadata": {
            "metric": lead.name,
            "low": found[lead.name].low,
            "high": found[lead.name].high,
            "failed": int(own["failed"].sum()),
            "invalid": int(own["invalid"].sum()),
            "num_fewshot": sorted({one["num_fewshot"] for one in subtasks.values()}),
            "metrics": {one.name: found[one.name].value for one in leading},
        },
    }
