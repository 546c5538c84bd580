"""A run in a few sentences: the bare model's scores, then what paired tests support."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from evalray.metrics.resampling import statistic_difference
from evalray.metrics.statistics import LEVEL, Difference, documents_needed, holm, paired_difference
from evalray.suites.analysis import Metric
from evalray.suites.formatting import format_count, format_interval, format_number, format_p
from evalray.suites.presentation import MOST_LOST, Finding, Name, Words, count_unscored, is_broken
from evalray.suites.validate.analysis import ValidateAnalysis

_MOST_SCORES = 6


@dataclass(frozen=True)
class _Test:
    """One method against no takedown, in one benchmark."""

    group: str
    metric: Metric
    change: Difference


def find_scores(analysis: ValidateAnalysis) -> Finding:
    manifest, frame = analysis.manifest, analysis.measurements
    baseline = manifest.input["baseline"]
    leads = {name: own[0].metric for name, own in analysis.leading.items() if own}
    samples = {
        (str(group), leads[str(task)]): own
        for (group, task), own in frame.groupby(["group", "task"], sort=False)
        if task in leads
    }
    lossy = {key for key, own in samples.items() if count_unscored(own) > MOST_LOST * len(own)}
    warnings = [_loss(*key, own) for key, own in samples.items() if key in lossy]
    shown = baseline or manifest.groups[0]
    scores = [_score(analysis, *key, own) for key, own in samples.items() if key[0] == shown]
    if len(scores) > _MOST_SCORES:
        scores[_MOST_SCORES - 1 :] = [[f"scores on {len(scores) - _MOST_SCORES + 1} more"]]
    text = [] if manifest.status == "finished" else ["This run is unfinished. "]
    is_bare = manifest.groups == [baseline]
    text += ["The model"] if is_bare else ["Under ", Name(shown), ", the model"]
    text += [" gets ", *_listed(scores or [["no score"]]), "."]
    if len(manifest.groups) == 1:
        return Finding(text, warnings)
    if not baseline:
        return Finding([*text, " Add ", Name("--method none"), " to test for a cost."], warnings)
    tests = [
        _Test(group, metric, _change(analysis, metric, samples[baseline, metric], own))
        for (group, metric), own in samples.items()
        if group != baseline
        and metric.compared != "never"
        and not lossy & {(group, metric), (baseline, metric)}
    ]
    p_values = holm(test.change.p_value for test in tests)
    is_partial = len(tests) < sum(group != baseline for group, _ in samples)
    text += _verdicts(tests, p_values, is_partial)
    return Finding(text, warnings, list(_evidence(tests, p_values)))


def _score(analysis: ValidateAnalysis, group: str, metric: Metric, samples: pd.DataFrame) -> Words:
    value = analysis.estimates[group, metric.name].value
    if value is None or is_broken(count_unscored(samples), len(samples)):
        return ["no usable score on ", Name(metric.name)]
    return [f"{format_number(value, metric)} on ", Name(metric.name)]


def _loss(group: str, metric: Metric, samples: pd.DataFrame) -> Words:
    lost = f"{count_unscored(samples):,} of {format_count(len(samples), 'document')}"
    return [Name(group), f" has no score for {lost} of ", Name(metric.task), "."]


def _change(
    analysis: ValidateAnalysis, metric: Metric, before: pd.DataFrame, after: pd.DataFrame
) -> Difference:
    before, after = (own.dropna(subset=metric.name).set_index("id") for own in (before, after))
    both = before.index.intersection(after.index)
    before, after = before.loc[both], after.loc[both]
    documents = before["document_hash"]
    first, second = (analysis.statistic(metric, own) for own in (before, after))
    if first and second:
        changed = documents[before[metric.name] != after[metric.name]].nunique()
        return statistic_difference(first, second, documents, changed)
    a, b = (analysis.weighted(metric, own) for own in (before, after))
    return paired_difference(a, b, documents)


def _verdicts(tests: Sequence[_Test], p_values: Sequence[float], is_partial: bool) -> Iterator[str]:
    if not tests:
        yield " No method could be tested against it."
        return
    clear = [test for test, p_value in zip(tests, p_values, strict=True) if p_value < LEVEL]
    for group in dict.fromkeys(test.group for test in clear):
        yield from (" ", Name(group), " ")
        yield from _listed([_effect(test) for test in clear if test.group == group])
        yield "."
    unclear = [test for test in tests if test not in clear]
    few = [test for test in unclear if test.change.n < documents_needed(len(tests))]
    if len(few) < len(unclear):
        yield f" The paired tests show no {'other ' if clear else ''}clear change"
        yield " where they could be made." if is_partial else "."
    if few:
        yield " There are too few documents to test "
        yield from _listed([[Name(task)] for task in dict.fromkeys(t.metric.task for t in few)])
        yield "."


def _effect(test: _Test) -> Words:
    value = test.change.value or 0
    is_worse = (value < 0) == (test.metric.better == "higher")
    size = format_number(abs(value), test.metric)
    return [f"is {size} {'worse' if is_worse else 'better'} on ", Name(test.metric.name)]


def _evidence(tests: Sequence[_Test], p_values: Sequence[float]) -> Iterator[Words]:
    if tests:
        yield [
            "Each method is paired with no takedown on the same documents, and p-values are "
            "corrected for the number of tests (Holm). No clear change does not mean no cost."
        ]
    for test, p_value in zip(tests, p_values, strict=True):
        found, metric = test.change, test.metric
        change = format_number(found.value, metric, signed=True)
        interval = format_interval(found.low, found.high, metric, signed=True)
        facts = f"(95%: {interval}), p {format_p(p_value)}, {format_count(found.n, 'document')}"
        yield [Name(test.group), " on ", Name(metric.name), f": {change} {facts}"]


def _listed(phrases: Sequence[Words]) -> Iterator[str]:
    for index, phrase in enumerate(phrases):
        if index:
            yield " and " if index == len(phrases) - 1 else ", "
        yield from phrase
