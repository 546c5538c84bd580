"""Reading the samples' scores into numbers that can be summed."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from evalray.runs import Manifest, RunFolder
from evalray.suites.validate.aggregations import AGGREGATIONS
from evalray.suites.validate.measures import Key, MetricRule, declared_rules, is_share_name

_KEPT = ["id", "group", "task", "subtask", "document_hash", "row_hash"]
_FLAGS = ["empty", "shortened", "unreadable"]
_SHARES = ["applied", "refused"]


def scores_of(sample: Mapping[str, Any]) -> Iterator[tuple[Key, str, Any]]:
    """Each score, after the declared metric whose aggregation it takes."""
    derived = json.loads(sample["derived_from"] or "{}")
    for filter_name, scores in json.loads(sample["scores"] or "{}").items():
        for metric, item in scores.items():
            yield (metric, filter_name), derived.get(metric, metric), item


class ScoreSums:
    """`frame` has a row for each sample, whose `parts` hold its numbers by key."""

    def __init__(self, folder: RunFolder, manifest: Manifest) -> None:
        benchmarks = manifest.input["benchmarks"].values()
        self._tasks = {name: one for own in benchmarks for name, one in own["subtasks"].items()}
        self._seen: dict[str, dict[Key, MetricRule]] = defaultdict(dict)
        # The (group, subtask, key) where a document's value is no finite number of its kind.
        # Leaving that document out would flatter the rest, so they have no value at all.
        self.spoilt: set[tuple[str, str, Key]] = set()
        columns = [*_KEPT, *_FLAGS, *_SHARES, "error", "finish_reason", "scores", "derived_from"]
        rows = (self._row(one) for shard in folder.shards(columns) for one in shard.to_pylist())
        self.frame = pd.DataFrame(rows)
        self.rules = {name: self._rules(name) for name in self._tasks}

    def _row(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        return {
            **{name: sample[name] for name in _KEPT},
            **{name: bool(sample[name]) for name in _FLAGS},
            **{n: math.nan if sample.get(n) is None else float(sample[n]) for n in _SHARES},
            "failed": sample["error"] is not None,
            "invalid": bool(sample["unreadable"]),
            "truncated": sample["finish_reason"] == "length",
            "parts": dict(self._parts(sample)),
        }

    def _parts(self, sample: Mapping[str, Any]) -> Iterator[tuple[Key, tuple[float, ...]]]:
        subtask = sample["subtask"]
        seen = self._seen[subtask]
        for key, source, item in scores_of(sample):
            if key not in seen:
                declared = self._tasks[subtask]["metrics"].get(source, {})
                rule = MetricRule(**declared)
                is_mean = rule.aggregation.endswith("mean")
                seen[key] = replace(rule, is_share=is_mean and is_share_name(key[0]))
            rule = seen[key]
            if (aggregation := AGGREGATIONS.get(rule.aggregation)) is None:
                yield key, ()
                continue
            try:
                parts = tuple(map(float, aggregation.parts(item)))
            except (IndexError, TypeError, ValueError):
                parts = (math.inf,)
            if all(map(math.isfinite, parts)):
                if rule.is_share and not 0 <= parts[0] <= 1:
                    seen[key] = replace(rule, is_share=False)
                yield key, parts
            elif not (rule.aggregation == "nanmean" and math.isnan(parts[0])):
                self.spoilt.add((sample["group"], subtask, key))

    def _rules(self, subtask: str) -> dict[Key, MetricRule]:
        """In the order of the task's file. With nothing scored yet, what that declares."""
        declared, seen = declared_rules(self._tasks[subtask]), self._seen[subtask]
        return {key: seen[key] for key in (*declared, *seen) if key in seen} or declared
