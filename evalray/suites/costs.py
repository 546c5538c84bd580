"""Testing each takedown method against no takedown on the same items, and wording the result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from evalray._util.terminal import format_count
from evalray.metrics.resampling import statistic_difference
from evalray.metrics.statistics import LEVEL, Difference, documents_needed, paired_difference
from evalray.suites.analysis import Analysis, Metric, holm_corrected
from evalray.suites.formatting import format_interval, format_number, format_p
from evalray.suites.presentation import (
    MOST_LOST,
    Finding,
    Name,
    Words,
    count_unscored,
    if_unfinished,
    listed,
)

# By group and by the metric that leads their task.
Samples = Mapping[tuple[str, Metric], pd.DataFrame]


@dataclass(frozen=True)
class Cost:
    """One method against no takedown, in one task."""

    group: str
    metric: Metric
    change: Difference
    documents: int
    # The mean with no takedown, over the same items.
    before: float


@dataclass(frozen=True)
class Wording:
    # What is paired, and what is scored.
    item: str
    sample: str
    # How the tests are made.
    method: str
    # What a method does, after its name.
    effect: Callable[[Cost], Words]


def find_costs(analysis: Analysis, samples: Samples, scores: Words, wording: Wording) -> Finding:
    """`scores` is the opening sentence."""
    manifest = analysis.manifest
    baseline = manifest.input["baseline"]
    lossy = [key for key, own in samples.items() if count_unscored(own) > MOST_LOST * len(own)]
    is_tested = len(manifest.groups) > 1
    warnings = [_loss(*key, samples[key], wording.sample, is_tested) for key in lossy]
    text = [*if_unfinished(analysis), *scores]
    if not is_tested:
        return Finding(text, warnings)
    if not baseline:
        return Finding([*text, " Add ", Name("--method none"), " to test for a cost."], warnings)
    costs = [
        _cost(analysis, group, metric, samples[baseline, metric], own)
        for (group, metric), own in samples.items()
        if group != baseline
        and metric.compared != "never"
        and {(group, metric), (baseline, metric)}.isdisjoint(lossy)
    ]
    changes = holm_corrected(cost.change for cost in costs)
    costs = [replace(cost, change=change) for cost, change in zip(costs, changes, strict=True)]
    is_partial = len(costs) < sum(group != baseline for group, _ in samples)
    text += _verdicts(costs, is_partial, wording)
    return Finding(text, warnings, list(_evidence(costs, wording)))


def _loss(group: str, metric: Metric, samples: pd.DataFrame, noun: str, is_tested: bool) -> Words:
    lost = f"{count_unscored(samples):,} of {format_count(len(samples), noun)}"
    ending = ", so is not tested." if is_tested else "."
    return ["The method ", Name(group), f" has no score for {lost} of ", Name(metric.task), ending]


def _cost(
    analysis: Analysis, group: str, metric: Metric, before: pd.DataFrame, after: pd.DataFrame
) -> Cost:
    before, after = (own.dropna(subset=metric.name).set_index("id") for own in (before, after))
    both = before.index.intersection(after.index)
    before, after = before.loc[both], after.loc[both]
    documents = before["document_hash"]
    a, b = (analysis.weighted(metric, own) for own in (before, after))
    first, second = (analysis.statistic(metric, own) for own in (before, after))
    if first and second:
        changed = documents[before[metric.name] != after[metric.name]].nunique()
        change = statistic_difference(first, second, documents, changed)
    else:
        change = paired_difference(a, b, documents)
    return Cost(group, metric, change, documents.nunique(), float(a.mean()) if len(a) else 0)


def _verdicts(costs: Sequence[Cost], is_partial: bool, wording: Wording) -> Iterator[str]:
    if not costs:
        yield " No method could be tested."
        return
    clear = [cost for cost in costs if cost.change.p_value < LEVEL]
    for group in dict.fromkeys(cost.group for cost in clear):
        yield from (" The method ", Name(group), " ")
        yield from listed([wording.effect(cost) for cost in clear if cost.group == group])
        yield "."
    unclear = [cost for cost in costs if cost not in clear]
    few = [cost for cost in unclear if cost.documents < documents_needed(len(costs))]
    tested, other = [cost for cost in unclear if cost not in few], "other " if clear else ""
    scope = " where a test could be made" if is_partial else ""
    if any(cost.change.value for cost in tested):
        yield f" The {other}differences{scope} could be chance: there are too few rows to be sure."
    elif tested:
        yield f" No {other}score changed{scope}."
    if few:
        yield f" There are too few {wording.item}s to test "
        yield from listed([[Name(task)] for task in dict.fromkeys(one.metric.task for one in few)])
        yield "."


def _evidence(costs: Sequence[Cost], wording: Wording) -> Iterator[Words]:
    if costs:
        yield [
            f"{wording.method}, and p-values are corrected for the number of tests (Holm). "
            "A difference that could be chance may still be a real cost."
        ]
    for cost in costs:
        found, metric = cost.change, cost.metric
        change = format_number(found.value, metric, signed=True)
        interval = format_interval(found.low, found.high, metric, signed=True)
        count = format_count(found.n, wording.item)
        facts = f"(95%: {interval}), p {format_p(found.p_value)}, {count}"
        yield ["The method ", Name(cost.group), " on ", Name(metric.name), f": {change} {facts}"]
