"""Metrics that a task aggregates with its own code, which only its run may execute."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from evalray.errors import InputError, describe
from evalray.runs import RunFolder
from evalray.runs.places import writing
from evalray.suites.validate.aggregations import OWN_CODE
from evalray.suites.validate.schema import AGGREGATES_FILE, metric_name
from evalray.suites.validate.tally import scores_of

logger = logging.getLogger(__name__)

# By group and by the name of a subtask's metric.
Aggregates = Mapping[str, Mapping[str, float | None]]


def save_aggregates(folder: RunFolder, tasks: Mapping[str, Any], run: Mapping[str, Any]) -> None:
    """`run` is the suite's `input`."""
    wanted = {
        (name, metric)
        for benchmark in run["benchmarks"].values()
        for name, subtask in benchmark["subtasks"].items()
        for metric, rule in subtask["metrics"].items()
        if rule["aggregation"] == OWN_CODE
    }
    if not wanted:
        return
    items: dict[tuple[str, str, str, str], list[Any]] = defaultdict(list)
    for shard in folder.shards(["group", "subtask", "scores", "derived_from"]):
        for sample in shard.to_pylist():
            group, subtask = sample["group"], sample["subtask"]
            for key, source, item in scores_of(sample):
                if (subtask, source) in wanted:
                    items[group, subtask, source, metric_name(subtask, *key)].append(item)
    found: dict[str, dict[str, float | None]] = defaultdict(dict)
    for (group, subtask, source, name), own in items.items():
        try:
            value = float(tasks[subtask].aggregation()[source](own))
        except Exception as error:
            logger.warning("The task's own aggregation of %s failed: %s", name, describe(error))
            value = math.nan
        found[group][name] = value if math.isfinite(value) else None
    with writing(folder.path / AGGREGATES_FILE) as draft:
        draft.write_text(json.dumps(found, indent=2) + "\n", "utf-8")


def read_aggregates(folder: RunFolder) -> Aggregates:
    path = folder.path / AGGREGATES_FILE
    try:
        found: Aggregates = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        raise InputError(f"{path} is damaged. Run the command again to write it anew.") from None
    return found
