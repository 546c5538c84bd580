"""The metrics that a run has: those of its tasks, and those that its groups make of them."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from evalray.metrics.bootstrap import Floats
from evalray.suites.analysis import Metric
from evalray.suites.validate.aggregations import AGGREGATIONS, OWN_CODE, Aggregation
from evalray.suites.validate.schema import NO_FILTER, is_accuracy, metric_name

# A metric's name in lm-eval, and its filter's.
Key = tuple[str, str]
_SHARE = re.compile(r"acc|exact_match|\bem\b|\bf1\b|pass@")


@dataclass(frozen=True)
class MetricRule:
    aggregation: str = "mean"
    better: Literal["lower", "higher"] = "higher"
    # It is a share by its name, and none of its values says otherwise.
    is_share: bool = False


# By subtask, in the order of its filters and metrics.
Rules = Mapping[str, Mapping[Key, MetricRule]]


@dataclass(frozen=True, eq=False)
class _Metric(Metric):
    """Its range may follow its values, and it is the same metric in another run regardless."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Metric) and (self.name, self.better) == (other.name, other.better)

    def __hash__(self) -> int:
        return hash((self.name, self.better))


@dataclass(frozen=True)
class Measure:
    """A metric, and how it comes from the samples."""

    metric: Metric
    # The task or group that it scores: the benchmark, or a part of that.
    owner: str
    key: Key
    # By subtask. None where the task's own code aggregates.
    aggregations: Mapping[str, Aggregation | None]
    # Larger subtasks weigh more.
    by_size: bool

    @property
    def name(self) -> str:
        return self.metric.name

    @property
    def needs_task(self) -> bool:
        return None in self.aggregations.values()

    @property
    def is_mean(self) -> bool:
        return all(one and one.is_mean for one in self.aggregations.values())

    @property
    def is_share(self) -> bool:
        return self.is_mean and (self.metric.minimum, self.metric.maximum) == (0, 1)

    def over(self, samples: pd.DataFrame) -> Callable[[Floats], float]:
        """The metric, from how many times each of the samples counts. All must have its parts."""
        subtasks = []
        for subtask, places in samples.groupby("subtask").indices.items():
            rows = [own[self.key] for own in samples["parts"].to_numpy()[places]]
            table = np.zeros((len(rows), max(map(len, rows))))
            for at, row in enumerate(rows):
                table[at, : len(row)] = row
            if aggregation := self.aggregations[str(subtask)]:
                subtasks.append((aggregation.of_sums, places, table))

        def value(counts: Floats) -> float:
            drawn = [(f, own, table) for f, at, table in subtasks if (own := counts[at]).any()]
            values = [f(own @ table) for f, own, table in drawn]
            sizes = [own.sum() if self.by_size else 1 for _, own, _ in drawn]
            return float(np.average(values, weights=sizes)) if drawn else math.nan

        return value


def is_share_name(metric: str) -> bool:
    return bool(_SHARE.search(metric))


def declared_rules(subtask: Mapping[str, Any]) -> dict[Key, MetricRule]:
    """From the manifest's description of a task."""
    return {
        (metric, name): MetricRule(**rule, is_share=is_share_name(metric))
        for name in subtask["filters"]
        for metric, rule in subtask["metrics"].items()
    }


def measures_of(name: str, benchmark: Mapping[str, Any], rules: Rules) -> list[Measure]:
    """Those of the benchmark itself come first, and the most telling first among them."""
    found: list[Measure] = []
    for group, described in benchmark["aggregates"].items():
        found += _led(list(_of_group(name, group, described, rules)))
    for subtask in benchmark["subtasks"]:
        own = rules[subtask].items()
        found += _led([_measure(name, subtask, key, {subtask: rule}) for key, rule in own])
    return list({measure.name: measure for measure in found}.values())


def _led(measures: Sequence[Measure]) -> list[Measure]:
    return sorted(measures, key=lambda measure: not is_accuracy(measure.key[0]))


def _of_group(
    benchmark: str, group: str, described: Mapping[str, Any], rules: Rules
) -> Iterator[Measure]:
    subtasks = described["subtasks"]
    for asked in described["metrics"]:
        for key in dict.fromkeys(key for subtask in subtasks for key in rules[subtask]):
            if key[0] == asked["metric"] and key[1] in (asked["filters"] or [key[1]]):
                having = {one: rules[one][key] for one in subtasks if key in rules[one]}
                yield _measure(benchmark, group, key, having, asked["by_size"])


def _measure(
    benchmark: str, owner: str, key: Key, rules: Mapping[str, MetricRule], by_size: bool = True
) -> Measure:
    aggregations = {name: AGGREGATIONS.get(rule.aggregation) for name, rule in rules.items()}
    ranges = {
        (0, 1) if rule.is_share else (one.minimum, one.maximum) if one else (None, None)
        for rule, one in zip(rules.values(), aggregations.values(), strict=True)
    }
    minimum, maximum = ranges.pop() if len(ranges) == 1 else (None, None)
    needs_task = any(rule.aggregation == OWN_CODE for rule in rules.values())
    metric = _Metric(
        metric_name(owner, *key),
        f"{owner}: {key[0]}" + (f" ({key[1]})" if key[1] != NO_FILTER else ""),
        minimum,
        maximum,
        next(iter(rules.values())).better,
        task=benchmark,
        compared="never" if needs_task else "always",
        decimals=2 if maximum == 100 or minimum == 1 else 3,
    )
    return Measure(metric, owner, key, aggregations, by_size)
