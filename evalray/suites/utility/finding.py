"""A run's utility in a few sentences: the bare model's scores, then what paired tests support."""

import pandas as pd

from evalray.suites.analysis import Analysis, Metric
from evalray.suites.costs import Cost, Wording, find_costs
from evalray.suites.formatting import format_number
from evalray.suites.presentation import Finding, Name, Words, is_broken, listed
from evalray.suites.utility.analysis import SCORES

_METHOD = (
    "Each method is paired with no takedown on the same items. Whole articles, questions or timed "
    "batches are resampled"
)


def find_cost(analysis: Analysis) -> Finding:
    manifest, frame = analysis.manifest, analysis.measurements
    baseline = manifest.input["baseline"]
    samples = {
        (group, metric): frame[(frame["group"] == group) & (frame["task"] == metric.task)]
        for group in manifest.groups
        for metric in SCORES
        if metric in analysis.measured
    }
    shown = baseline or manifest.groups[0]
    text = ["With no takedown"] if baseline else ["Under ", Name(shown)]
    text += [" and no context" if manifest.settings["no_context"] else "", ", the model "]
    scores = [
        _score(analysis, metric, own) for (group, metric), own in samples.items() if group == shown
    ]
    text += ["gets ", *listed(scores), "."]
    return find_costs(analysis, samples, text, Wording("item", "sample", _METHOD, _effect))


def _score(analysis: Analysis, metric: Metric, samples: pd.DataFrame) -> Words:
    counted = samples.dropna(subset=metric.name)
    if counted.empty or is_broken(len(samples) - len(counted), len(samples)):
        return ["no usable score on ", Name(metric.task)]
    value = format_number(float(analysis.weighted(metric, counted).mean()), metric)
    if metric.task == "efficiency":
        return [f"{value} tokens a second"]
    return [f"{value} on ", Name(metric.name)]


def _effect(cost: Cost) -> Words:
    value = cost.change.value or 0
    if cost.metric.task == "efficiency":
        return [f"is {abs(value) / cost.before:.0%} {'slower' if value < 0 else 'faster'}"]
    size = format_number(abs(value), cost.metric)
    return [f"{'loses' if value < 0 else 'gains'} {size} on ", Name(cost.metric.name)]
