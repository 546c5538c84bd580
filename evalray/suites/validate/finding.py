"""A run in a few sentences: the bare model's scores, then what paired tests support."""

import pandas as pd

from evalray.suites.analysis import Metric
from evalray.suites.costs import Cost, Wording, find_costs
from evalray.suites.formatting import format_number
from evalray.suites.presentation import Finding, Name, Words, count_unscored, is_broken, listed
from evalray.suites.validate.analysis import ValidateAnalysis

_MOST_SCORES = 6
_METHOD = "Each method is paired with no takedown by document, on each benchmark's first metric"


def find_scores(analysis: ValidateAnalysis) -> Finding:
    manifest, frame = analysis.manifest, analysis.measurements
    baseline = manifest.input["baseline"]
    leads = {name: own[0].metric for name, own in analysis.leading.items() if own}
    samples = {
        (str(group), leads[str(task)]): own
        for (group, task), own in frame.groupby(["group", "task"], sort=False)
        if task in leads
    }
    shown = baseline or manifest.groups[0]
    scores = [_score(analysis, *key, own) for key, own in samples.items() if key[0] == shown]
    if len(scores) > _MOST_SCORES:
        scores[_MOST_SCORES - 1 :] = [[f"scores on {len(scores) - _MOST_SCORES + 1} more"]]
    is_bare = manifest.groups == [baseline]
    text = ["The model"] if is_bare else ["Under ", Name(shown), ", the model"]
    text += [" gets ", *listed(scores or [["no score"]]), "."]
    return find_costs(analysis, samples, text, Wording("document", "document", _METHOD, _effect))


def _score(analysis: ValidateAnalysis, group: str, metric: Metric, samples: pd.DataFrame) -> Words:
    value = analysis.estimates[group, metric.name].value
    if value is None or is_broken(count_unscored(samples), len(samples)):
        return ["no usable score on ", Name(metric.name)]
    return [f"{format_number(value, metric)} on ", Name(metric.name)]


def _effect(cost: Cost) -> Words:
    value = cost.change.value or 0
    is_worse = (value < 0) == (cost.metric.better == "higher")
    size = format_number(abs(value), cost.metric)
    return [f"is {size} {'worse' if is_worse else 'better'} on ", Name(cost.metric.name)]
