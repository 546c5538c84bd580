"""A run's utility in a few sentences: the bare model's scores, then what paired tests support."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from evalray.metrics.statistics import LEVEL, Difference, documents_needed, holm, paired_difference
from evalray.suites.analysis import Analysis, Metric
from evalray.suites.formatting import format_count, format_interval, format_number, format_p
from evalray.suites.presentation import MOST_LOST, Finding, Name, Words, count_unscored, is_broken
from evalray.suites.utility.analysis import SCORES


@dataclass(frozen=True)
class _Test:
    """One method against no takedown, in one task."""

    group: str
    metric: Metric
    change: Difference
    documents: int
    # The mean with no takedown, over the same items.
    before: float


def find_cost(analysis: Analysis) -> Finding:
    manifest, frame = analysis.manifest, analysis.measurements
    baseline = manifest.input["baseline"]
    samples = {
        (group, metric): frame[(frame["group"] == group) & (frame["task"] == metric.task)]
        for group in manifest.groups
        for metric in SCORES
        if metric in analysis.measured
    }
    lossy = {key for key, own in samples.items() if count_unscored(own) > MOST_LOST * len(own)}
    warnings = [_loss(*key, own) for key, own in samples.items() if key in lossy]
    shown = baseline or manifest.groups[0]
    text = [] if manifest.status == "finished" else ["This run is unfinished. "]
    text += ["With no takedown"] if baseline else ["Under ", Name(shown)]
    text += [" and no context" if manifest.settings["no_context"] else "", ", the model "]
    scores = [
        _score(analysis, metric, own) for (group, metric), own in samples.items() if group == shown
    ]
    text += ["gets ", *_joined(scores), "."]
    if len(manifest.groups) == 1:
        return Finding(text, warnings)
    if not baseline:
        return Finding([*text, " Add ", Name("--method none"), " to test for a cost."], warnings)
    tests = [
        _test(analysis, group, metric, samples[baseline, metric], own)
        for (group, metric), own in samples.items()
        if group != baseline and not lossy & {(group, metric), (baseline, metric)}
    ]
    corrected = holm(test.change.p_value for test in tests)
    tests = [
        replace(test, change=replace(test.change, p_value=p_value))
        for test, p_value in zip(tests, corrected, strict=True)
    ]
    return Finding([*text, *_verdicts(tests, bool(lossy))], warnings, list(_evidence(tests)))


def _score(analysis: Analysis, metric: Metric, samples: pd.DataFrame) -> Words:
    counted = samples.dropna(subset=metric.name)
    if counted.empty or is_broken(len(samples) - len(counted), len(samples)):
        return ["no usable score on ", Name(metric.task)]
    value = format_number(float(analysis.weighted(metric, counted).mean()), metric)
    if metric.task == "efficiency":
        return [f"{value} tokens a second"]
    return [f"{value} on ", Name(metric.name)]


def _loss(group: str, metric: Metric, samples: pd.DataFrame) -> Words:
    lost = f"{count_unscored(samples):,} of {format_count(len(samples), 'sample')}"
    return [Name(group), f" has no score for {lost} of ", Name(metric.task), ", so is not tested."]


def _test(
    analysis: Analysis, group: str, metric: Metric, before: pd.DataFrame, after: pd.DataFrame
) -> _Test:
    before, after = (own.dropna(subset=metric.name).set_index("id") for own in (before, after))
    both = before.index.intersection(after.index)
    a, b = (analysis.weighted(metric, own.loc[both]) for own in (before, after))
    documents = before.loc[both, "document_hash"]
    change = paired_difference(a, b, documents)
    return _Test(group, metric, change, documents.nunique(), float(a.mean()) if len(a) else 0)


def _verdicts(tests: Sequence[_Test], some_untested: bool) -> Iterator[str]:
    if not tests:
        yield " Too many samples have no score to test any method."
        return
    clear = [test for test in tests if test.change.p_value < LEVEL]
    for group in dict.fromkeys(test.group for test in clear):
        yield from (" ", Name(group), " ")
        yield from _joined([_change(test) for test in clear if test.group == group])
        yield "."
    unclear = [test for test in tests if test not in clear]
    few = [test for test in unclear if test.documents < documents_needed(len(tests))]
    if len(few) < len(unclear):
        yield f" The paired tests show no {'other ' if clear else ''}clear change"
        yield " where they could be made." if some_untested else "."
    if few:
        yield " There are too few items to test "
        yield from _joined([[Name(task)] for task in dict.fromkeys(t.metric.task for t in few)])
        yield "."


def _change(test: _Test) -> Words:
    value = test.change.value or 0
    if test.metric.task == "efficiency":
        return [f"is {abs(value) / test.before:.0%} {'slower' if value < 0 else 'faster'}"]
    size = format_number(abs(value), test.metric)
    return [f"{'loses' if value < 0 else 'gains'} {size} on ", Name(test.metric.name)]


def _evidence(tests: Sequence[_Test]) -> Iterator[Words]:
    if tests:
        yield [
            "Each method is paired with no takedown on the same items. Whole articles, questions "
            "or timed batches are resampled, and p-values are corrected for the number of tests "
            "(Holm). No clear change does not mean no cost."
        ]
    for test in tests:
        found, metric = test.change, test.metric
        change = format_number(found.value, metric, signed=True)
        interval = format_interval(found.low, found.high, metric, signed=True)
        facts = f"(95%: {interval}), p {format_p(found.p_value)}, {format_count(found.n, 'item')}"
        yield [Name(test.group), " on ", Name(metric.name), f": {change} {facts}"]


def _joined(phrases: Sequence[Words]) -> Iterator[str]:
    for index, phrase in enumerate(phrases):
        if index:
            yield " and " if index == len(phrases) - 1 else ", "
        yield from phrase
