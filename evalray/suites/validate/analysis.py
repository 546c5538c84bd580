"""From a run's samples to its benchmarks' scores, and the notes that qualify them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from evalray._util.terminal import format_count
from evalray.data.filesystem import writing
from evalray.metrics.resampling import Statistic, statistic_estimate
from evalray.metrics.statistics import Estimate
from evalray.runs import Manifest
from evalray.suites.analysis import NO_ESTIMATE, REFUSED, Analysis, Artifact, Basis, Layout, Metric
from evalray.suites.methods import retrieval_basis, retrieval_caveat
from evalray.suites.validate.aggregate import Measure, ScoreSums, measures_of, read_aggregates
from evalray.suites.validate.export import results_file, write_results
from evalray.suites.validate.schema import metric_name

# A task may have a dozen metrics. The summary and the report have them all.
_HEADLINE = 3
# Of the perplexities that a float holds.
_LOGARITHMS = (0, 700)
_COUNTED = {
    "shortened": "Too long for the model, these prompts lost their start, as in lm-eval",
    "unreadable": "Left out, as their judge_reply is neither yes nor no",
}


def _cleanslate_files(analysis: Analysis, group: str | None) -> list[Artifact]:
    assert isinstance(analysis, ValidateAnalysis)
    write = partial(write_results, analysis, analysis.by_benchmark, analysis.leading, group)
    return [Artifact(results_file(analysis.manifest.settings["model"]), write)]


class ValidateAnalysis(Analysis):
    """A benchmark's own metrics have columns. Those of its subtasks are only in the summary."""

    layouts: ClassVar[dict[str, Layout]] = {"cleanslate": _cleanslate_files}

    @cached_property
    def tally(self) -> ScoreSums:
        return ScoreSums(self.folder, self.manifest)

    @cached_property
    def by_benchmark(self) -> dict[str, list[Measure]]:
        benchmarks = self.manifest.input["benchmarks"]
        return {name: measures_of(name, one, self.tally.rules) for name, one in benchmarks.items()}

    @cached_property
    def leading(self) -> dict[str, list[Measure]]:
        """By benchmark its own metrics or, where a group's match none, those of its parts."""
        return {
            name: [one for one in every if one.owner == name] or every
            for name, every in self.by_benchmark.items()
        }

    @cached_property
    def measures(self) -> dict[str, Measure]:
        return {one.name: one for own in self.by_benchmark.values() for one in own}

    @cached_property
    def metrics(self) -> Sequence[Metric]:  # type: ignore[override]
        return [*(one.metric for one in self.measures.values()), REFUSED]

    @cached_property
    def headline(self) -> Sequence[str]:  # type: ignore[override]
        return [one.name for own in self.leading.values() for one in own[:_HEADLINE]]

    @cached_property
    def bases(self) -> Sequence[Basis]:  # type: ignore[override]
        names = {name: tuple(m.name for m in own) for name, own in self.leading.items() if own}
        bases = [Basis(f"scoring_of_{b}", f"how {b} is scored", own) for b, own in names.items()]
        return [*bases, retrieval_basis(chain(*names.values()))] if names else []

    @cached_property
    def caveat(self) -> str | None:  # type: ignore[override]
        names = [m.name for own in self.leading.values() for m in own if m.needs_task]
        advice = "so there is no interval, and `compare` does not test it. A gate can."
        own_code = f"The task's own code aggregates {', '.join(names)}, {advice}" if names else None
        return " ".join(filter(None, [retrieval_caveat(self.manifest), own_code])) or None

    def measure(self) -> pd.DataFrame:
        frame, leading = self.tally.frame, self.leading.values()
        return frame.assign(**{m.name: self._column(m, frame) for own in leading for m in own})

    def applies(self, metric: Metric, group: str) -> bool:
        benchmark = self.manifest.input["benchmarks"].get(metric.task)
        return benchmark is None or group in benchmark["groups"]

    def weights(self, metric: Metric, samples: pd.DataFrame) -> pd.Series | None:
        if (measure := self.measures.get(metric.name)) and not measure.by_size:
            return 1 / samples.groupby("subtask")["subtask"].transform("size")
        return None

    def statistic(self, metric: Metric, samples: pd.DataFrame) -> Statistic | None:
        if (measure := self.measures.get(metric.name)) and not measure.is_mean:
            return measure.over(samples)
        return None

    def estimate(self, metric: Metric, samples: pd.DataFrame) -> Estimate:
        if not (measure := self.measures.get(metric.name)):
            return super().estimate(metric, samples)
        samples = samples[samples["subtask"].isin(measure.aggregations)]
        if measure.needs_task:
            return self._by_its_task(measure, samples)
        if metric.name not in samples:
            samples = samples.assign(**{metric.name: self._column(measure, samples)})
        if all(one and one.is_exponential for one in measure.aggregations.values()):
            return _through_logarithm(measure, samples.dropna(subset=metric.name))
        return super().estimate(metric, samples)

    @cached_property
    def estimates(self) -> dict[tuple[str, str], Estimate]:
        """The summary is made of these, so they are never read from it."""
        found = {
            (str(group), measure.name): self.estimate(measure.metric, own)
            for (group, task), own in self.measurements.groupby(["group", "task"], sort=False)
            for measure in self.by_benchmark[str(task)]
        }
        for group in self.groups if REFUSED in self.measured else ():
            found[group, REFUSED.name] = self.estimate(REFUSED, self.samples_of(group))
        return found

    def summarise(self) -> dict[str, Any]:
        tasks = [counts for counts, _ in self._counts_by_task("shortened")]
        return {**super().summarise(), "tasks": tasks}

    def notes(self) -> Iterator[str]:
        yield from _write_notes(self.tally, self.manifest)
        yield from filter(None, [self.caveat])

    def save_findings(self) -> None:
        with writing(self.folder.path / self.manifest.input["derived_files"][0]) as draft:
            write_results(self, self.by_benchmark, self.leading, None, draft)

    def _group_estimates(self, group: str, samples: pd.DataFrame) -> Iterator[tuple[str, Estimate]]:
        for measure in self.measures.values():
            if self.applies(measure.metric, group):
                yield measure.name, self.figure(group, measure.name)
        if REFUSED in self.measured:
            yield REFUSED.name, self.figure(group, REFUSED.name)

    def _column(self, measure: Measure, samples: pd.DataFrame) -> pd.Series:
        """What each document alone scores, where it counts."""
        spoilt = self._spoilt_groups(measure)
        own = samples[
            samples["subtask"].isin(measure.aggregations) & ~samples["group"].isin(spoilt)
        ]
        values = [
            (one.alone or one.of_sums)(np.array(parts[measure.key]))
            if (one := measure.aggregations[subtask]) and measure.key in parts
            else math.nan
            for subtask, parts in zip(own["subtask"], own["parts"], strict=True)
        ]
        return pd.Series(values, own.index, float).reindex(samples.index)

    def _spoilt_groups(self, measure: Measure) -> set[str]:
        return {
            group
            for group, subtask, key in self.tally.spoilt
            if key == measure.key and subtask in measure.aggregations
        }

    def _by_its_task(self, measure: Measure, samples: pd.DataFrame) -> Estimate:
        saved, values, sizes = read_aggregates(self.folder), [], []
        counted = samples.loc[[measure.key in parts for parts in samples["parts"]]]
        for (group, subtask), own in counted.groupby(["group", "subtask"]):
            if measure.aggregations[str(subtask)]:
                is_spoilt = group in self._spoilt_groups(measure)
                value = None if is_spoilt else measure.over(own)(np.ones(len(own)))
            else:
                value = saved.get(str(group), {}).get(metric_name(str(subtask), *measure.key))
            values.append(math.nan if value is None else value)
            sizes.append(len(own) if measure.by_size else 1)
        if not values or not np.isfinite(values).all():
            return NO_ESTIMATE
        return Estimate(float(np.average(values, weights=sizes)), None, None, len(counted))


def _write_notes(tally: ScoreSums, manifest: Manifest) -> Iterator[str]:
    benchmarks, frame = manifest.input["benchmarks"], tally.frame
    yield from manifest.input["warnings"]
    yield from _about_input(benchmarks, manifest.settings)
    for group in manifest.groups:
        if others := [name for name, one in benchmarks.items() if group not in one["groups"]]:
            yield f"{cannot_apply(group, others)} It has no score there."
    for flag, opening in _COUNTED.items():
        if places := list(_counts(frame, flag, len(manifest.groups) > 1)):
            yield f"{opening}: {'; '.join(places)}."
    if spoilt := sorted({metric_name(subtask, *key) for _, subtask, key in tally.spoilt}):
        yield (
            f"{', '.join(spoilt)} and any group of it have no value where the task gave a document "
            "something that is no finite number. The samples' `scores` show what."
        )
    if places := list(_counts(frame.dropna(subset="applied"), "applied", True, with_zeros=True)):
        yield f"Only prompts near a protected passage get a second stream: {'; '.join(places)}."


def cannot_apply(method: str, benchmarks: list[str]) -> str:
    return (
        f"{method} cannot apply to {', '.join(benchmarks)}, where the model generates nothing "
        "and only scores given texts."
    )


def _about_input(benchmarks: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    subtasks = {name: one for own in benchmarks.values() for name, one in own["subtasks"].items()}
    cut = [name for name, own in benchmarks.items() if own["items"] < own["documents"]]
    if cut:
        yield f"Only a part of {', '.join(cut)} was asked, so do not compare with published scores."
    if settings["num_fewshot"]:
        bare = [
            name
            for name, own in benchmarks.items()
            if any(not subtasks[one]["num_fewshot"] for one in own["subtasks"])
        ]
        if bare:
            yield f"--num-fewshot does not apply to the zero-shot tasks of {', '.join(bare)}."
    for name, own in benchmarks.items():
        if own["unanswerable"]:
            yield (
                f"In {format_count(own['unanswerable'], 'document')} of {name}, the target is "
                "none of the choices. As in lm-eval, any answer to those is wrong."
            )


def _counts(
    frame: pd.DataFrame, flag: str, by_group: bool, with_zeros: bool = False
) -> Iterator[str]:
    for (task, group), own in frame.groupby(["task", "group"], sort=False):
        if (count := int(own[flag].sum())) or with_zeros:
            yield f"{count:,} of {len(own):,} in {task}" + f" under '{group}'" * by_group


def _through_logarithm(measure: Measure, samples: pd.DataFrame) -> Estimate:
    """A perplexity is far from normal, and its logarithm is not."""
    perplexity = measure.over(samples)
    found = statistic_estimate(
        lambda counts: math.log(perplexity(counts)), samples["document_hash"], _LOGARITHMS
    )
    ends = (found.value, found.low, found.high)
    value, low, high = (None if end is None else math.exp(end) for end in ends)
    return Estimate(value, low, high, found.n)
