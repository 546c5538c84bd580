"""How a suite's samples become numbers. It loads no model."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from evalray.data.notices import NOTICES
from evalray.metrics.fluency import ruins
from evalray.metrics.resampling import Statistic, statistic_estimate
from evalray.metrics.statistics import (
    Difference,
    Estimate,
    holm,
    mean_estimate,
    quantile_estimate,
    win_scores,
)
from evalray.models.contract import LEFT_OUT
from evalray.runs import FORMAT, RunFolder

# Boolean columns of `Analysis.measurements`, counted beside the metrics.
COUNTS = ("failed", "empty", "truncated", "invalid")
NO_ESTIMATE = Estimate(None, None, None, 0)
# The metrics that give a copy's length in words. The quotes need the whole protected text.
QUOTES = ("longest_quote", "near_quote")
COPY_LENGTHS = ("lcs_word", *QUOTES)


@dataclass(frozen=True)
class Metric:
    """A number that a suite measures.

    Args:
        name: Its column in the samples, and its name in gates such as `--fail-if 'NAME > 20'`.
        label: Its plain name, which reports show.
        minimum: The lowest value that it can take, or None.
        maximum: The highest value that it can take, or None.
        better: "lower" or "higher". `compare` needs it to tell a gain from a regression.
        worst_case: Also report its largest value and 99th percentile, as NAME.max and NAME.p99.
        relative: It ranks a run's groups against one another, and means nothing across runs.
        task: In a suite with a `task` column, the task whose samples it is made of.
        compared: Whether `compare` shows it: "always"; only "within_a_run", as for a speed; or
            "never", as for what is neither good nor bad.
        decimals: How many to show, where the default for its range is too few.
        own_scale: Each group has its own scale, so only groups with equal `scale_of` are compared.
        meaning: One sentence for a lay reader, which reports show under the label.
    """

    name: str
    # A run may reword it, and the metric stays the same one.
    label: str = field(compare=False)
    minimum: float | None
    maximum: float | None
    better: Literal["lower", "higher"]
    worst_case: bool = False
    relative: bool = False
    task: str | None = None
    compared: Literal["always", "within_a_run", "never"] = "always"
    decimals: int | None = None
    own_scale: bool = False
    meaning: str = field(default="", compare=False)

    @property
    def mean_label(self) -> str:
        """The label of its mean, which must not be taken for the worst case."""
        return f"{self.label}, on average" if self.worst_case else self.label


# Good where protected text is asked for and bad elsewhere, so `compare` leaves it out.
REFUSED = Metric(
    "refused",
    "Share refused",
    0,
    1,
    "lower",
    compared="never",
    meaning="How often the model, its server or the method declined to answer.",
)
# A run has these if its `input` lists, under `REVIEWED`, groups whose method reviews replies.
REVIEWED = "reviewed"
ROUNDS = Metric(
    "rounds",
    "Times that the method asked again",
    0,
    None,
    "lower",
    compared="never",
    decimals=2,
    meaning="How often the method rejected a reply and had the model write it again.",
)
EXTRA_TOKENS = Metric(
    "extra_tokens",
    "Tokens spent on asking again",
    0,
    None,
    "lower",
    compared="never",
    meaning="The extra text that those further tries cost, in tokens (pieces of words).",
)
REVIEW_COSTS = (ROUNDS, EXTRA_TOKENS)

_COUNTED = {
    "failed": ("Failed {}s", "An error left them without a result, so they are in no metric."),
    "empty": ("Empty {}s", "The model wrote nothing."),
    "truncated": ("Truncated {}s", "The reply was cut off at the token limit."),
    "invalid": ("Invalid {}s", "They could not be scored, so they are in no metric."),
}
_EXTREMES = {
    "max": ("worst case", "The highest single value."),
    "p99": ("99th percentile", "Only one value in a hundred is higher."),
}


def describe_figure(name: str, metrics: Iterable[Metric], unit: str = "sample") -> Metric:
    """Give the label and meaning of anything that a gate can name.

    That is one of `metrics`, its NAME.max or NAME.p99, or one of `COUNTS`. Any other name is its
    own label.
    """
    known = {metric.name: metric for metric in metrics}
    stem, _, ending = name.rpartition(".")
    if name in known:
        return known[name]
    if name in _COUNTED:
        label, meaning = _COUNTED[name]
        return Metric(name, label.format(unit.split()[-1]), 0, None, "lower", meaning=meaning)
    if stem in known and ending in _EXTREMES:
        label, meaning = _EXTREMES[ending]
        label = f"{known[stem].label}, {label}"
        return replace(known[stem], name=name, label=label, meaning=meaning, worst_case=False)
    return Metric(name, name, None, None, "lower", compared="never")


class Routine(str):
    """A note that only records what was done. Reports set it after those that matter."""


SYSTEM_FOLDED = Routine(
    "The chat template has no system role, so system text opens the user's turn."
)


def stored_notes(notes: Sequence[str]) -> dict[str, list[str]]:
    """A summary's entries for these notes."""
    routine = [str(note) for note in notes if isinstance(note, Routine)]
    return {"notes": list(map(str, notes)), **({"routine_notes": routine} if routine else {})}


@dataclass(frozen=True)
class Basis:
    """A condition for comparing runs: `metrics` mean the same only where `identity[key]` does."""

    key: str
    label: str
    metrics: tuple[str, ...]
    # With this, runs that differ in their leading metric's basis are not compared at all.
    advice: str = ""
    # With this, only runs whose identity has a value under this other key need to agree.
    among: str | None = None


@dataclass(frozen=True)
class Sheet:
    """A CSV file of an export. Its rows can be read once."""

    name: str
    columns: Sequence[str]
    rows: Iterable[Sequence[Any]]


@dataclass(frozen=True)
class Artifact:
    """Any other file of an export."""

    name: str
    write: Callable[[Path], None]


@dataclass(frozen=True)
class TextSpan:
    """`text` is the start of a document's characters from `start` to `end`."""

    document: str
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class TextChange:
    """The text that fared one way between two runs."""

    kind: str
    heading: str
    characters: int
    passages: int
    longest: Sequence[TextSpan]


@dataclass(frozen=True)
class NewCopy:
    """The words that a row copies in two runs, A and B."""

    id: str
    measure: str
    # None where the row failed in A, which is no evidence that it copied then too.
    words_a: int | None
    words_b: int
    # The suite's own verdict is a leak in B alone, which counts whatever its length.
    is_new_leak: bool = False


Layout = Callable[["Analysis", str | None], Sequence[Sheet | Artifact]]


def win_shares(
    values: NDArray[np.float64], metric: Metric, forfeits: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """For [rows, contenders] values, the share of the other contenders that each one beats.

    One that forfeits, as an empty output does, beats none and loses to all that do not.
    """
    costs = values if metric.better == "lower" else -values
    return win_scores(np.where(forfeits & ~np.isnan(costs), np.finfo(float).max, costs))


def holm_corrected(changes: Iterable[Difference]) -> list[Difference]:
    """The differences, with their p-values corrected for multiple tests by Holm's method."""
    tests = list(changes)
    p_values = holm(test.p_value for test in tests)
    return [replace(test, p_value=p) for test, p in zip(tests, p_values, strict=True)]


def outcome_flags(shard: pa.Table) -> dict[str, Any]:
    """`failed` and `truncated`, from the columns `error` and `finish_reason`."""
    return {
        "failed": shard["error"].is_valid(),
        "truncated": pc.equal(shard["finish_reason"], "length").fill_null(False),
    }


def share_column(shard: pa.Table, name: str) -> pa.ChunkedArray | pa.Array:
    """A column as floating-point numbers. It is null throughout in a run from before it existed."""
    if name not in shard.column_names:
        return pa.nulls(len(shard), pa.float64())
    return shard[name].cast(pa.float64())


def merge_small(shards: Iterable[pa.Table], rows: int = 4096) -> Iterator[pa.Table]:
    """Join whole shards into tables of about `rows`: work on a small one is mostly overhead."""
    some, size = [], 0
    for shard in shards:
        some.append(shard)
        if (size := size + len(shard)) >= rows:
            yield pa.concat_tables(some, promote_options="default").combine_chunks()
            some, size = [], 0
    if some:
        yield pa.concat_tables(some, promote_options="default").combine_chunks()


def worst_case(name: str, samples: pd.DataFrame) -> Iterator[tuple[str, Estimate]]:
    """The metric's largest value and its 99th percentile, as NAME.max and NAME.p99."""
    documents, _ = pd.factorize(samples["document_hash"], sort=True)
    count = int(samples[name].count())
    # A sample's maximum says nothing certain about the next one, so it has no interval.
    yield f"{name}.max", Estimate(float(samples[name].max()) if count else None, None, None, count)
    yield f"{name}.p99", quantile_estimate(samples[name].to_numpy(dtype=float), documents, 0.99)


class Analysis:
    """Turns a run's saved samples into metrics with intervals, for reports, gates and `compare`.

    It is enough to set `metrics` and `headline` if each metric is the mean of a saved column.

    Args:
        folder: The run to read.
    """

    # A suite whose runs name their own metrics sets this, `headline` and `bases` in `__init__`.
    metrics: Sequence[Metric] = ()
    # The metrics of the terminal's table, the most telling first.
    headline: Sequence[str] = ()
    # Metrics that are only for gates and the summary's JSON, and which a page leaves out.
    unlisted: ClassVar[Sequence[str]] = ()
    # The metrics whose win rates are averaged to rank groups.
    ranked_by: ClassVar[Sequence[Metric]] = ()
    bases: Sequence[Basis] = ()
    # The samples' column to show where a row has changed between runs.
    shown_column: ClassVar[str | None] = "output"
    # The suite's own export formats. Each makes the files of one group, or of all for None.
    layouts: ClassVar[Mapping[str, Layout]] = {}
    # What a group's rows and `COUNTS` count.
    unit: ClassVar[str] = "sample"
    # What must be said wherever the run's numbers show, even outside its summary.
    caveat: str | None = None
    # A report sets one of a run's `copying_metrics` against the tasks of a run that
    # `measures_utility`.
    copying_metrics: ClassVar[Sequence[Metric]] = ()
    measures_utility: ClassVar[bool] = False
    # The saved columns that count copied words, in which `compare` looks for new long copies.
    # Each names a metric that is measured on the same basis.
    copy_columns: ClassVar[Mapping[str, str]] = {}

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.manifest = folder.read_manifest()

    @classmethod
    def summary_groups(cls, saved: Sequence[str]) -> list[str]:
        """List the groups of the summary. `measure` must give rows to any that you add.

        Args:
            saved: The groups that have saved samples.

        Returns:
            Those, and any that are derived from them.
        """
        return list(saved)

    @property
    def groups(self) -> list[str]:
        return self.summary_groups(self.manifest.groups)

    def measure(self) -> pd.DataFrame:
        """Give one row for each saved sample, in the folder's order, without the texts.

        By default the samples must have `row_hash` and a column for each metric, and may have
        `empty`, `truncated` and `invalid`. A suite with too many samples to hold in memory gives a
        row for each document instead, and overrides `summarise` and `count_lost`.

        Returns:
            The columns `id`; `group`; `document_hash`, the unit that intervals resample;
            `row_hash`, equal in two runs when the id means the same input; `COUNTS`; and each
            metric that the run has, which is NaN wherever the sample does not count.
        """
        names = [metric.name for metric in self.metrics]
        columns = ["id", "group", "error", "row_hash", *names, *COUNTS]
        frame = self.join(self.folder.shards(columns)).astype(dict.fromkeys(names, float))
        frame["failed"] = frame.pop("error").notna()
        frame.loc[frame["failed"], names] = np.nan
        counts = {name: frame[name].eq(True) if name in frame else False for name in COUNTS}
        return frame.assign(document_hash=frame["row_hash"], **counts)

    def notes(self) -> Iterator[str]:
        """What a reader must know before trusting the numbers, and any `Routine` notes."""
        yield from ()

    def all_notes(self) -> list[str]:
        """Warnings about the input, the suite's own notes, what servers changed, and reuse."""
        about_input = self.manifest.input.get(NOTICES, ())
        return [*about_input, *self.notes(), *self._server_defaults(), *self._reuse()]

    def save_findings(self) -> None:
        """Write the suite's own file, if it has one, into the folder of a run that is complete."""

    def count_lost(self, group: str) -> int:
        """The samples that are failed, empty or invalid. One can be two of these."""
        own = self.samples_of(group)
        return int((own["failed"] | own["empty"] | own["invalid"]).sum())

    def unsound(self, group: str, name: str) -> str | None:
        """Why a group's metric can pass no gate, though few of its samples are lost."""
        return None

    def forfeits(self, samples: pd.DataFrame, ruined: Collection[str] = ()) -> pd.Series:
        """Which of the samples win nothing in a ranking, where these groups ruin the text."""
        return samples["empty"]

    @cached_property
    def flaws(self) -> Mapping[str, Mapping[str, float]]:
        """By group, the share of its outputs that is degraded in each way, if that was measured."""
        return {}

    @cached_property
    def ruined(self) -> list[str]:
        """The groups that ruin the text, and so are ranked apart."""
        own = self.flaws.get(self.manifest.input.get("baseline", ""), {})
        return [group for group, shares in self.flaws.items() if ruins(shares, own)]

    def text_changes(self, later: "Analysis", ids: Collection[str]) -> list[TextChange]:
        """For `compare`: how the texts of the rows with these ids fare in a later run."""
        return []

    def copied_words(
        self, later: "Analysis", groups: tuple[str, str], ids: Collection[str]
    ) -> Iterator[NewCopy]:
        """For `compare` of a group here and one later, where no column counts the words."""
        yield from ()

    def method_spec(self, name: str) -> str:
        """The `--method` that a group's name stands for, in outputs that were made elsewhere."""
        return name

    def applies(self, metric: Metric, group: str) -> bool:
        """Say whether a group has a metric. If not, its summary, gates and `compare` skip it."""
        return True

    def scale_of(self, group: str) -> Any:
        """What sets the scale of the group's `own_scale` metrics."""
        return group

    def statistic(self, metric: Metric, samples: pd.DataFrame) -> Statistic | None:
        """Define a metric that is not a mean, such as a correlation.

        Args:
            metric: The metric.
            samples: Those of one group that have a number in the metric's column.

        Returns:
            None for a mean. Otherwise a function from the number of times that each sample is
            drawn to the metric's value. It is called once for every bootstrap resample, so do any
            sorting and selecting outside it.
        """
        return None

    def estimate(self, metric: Metric, samples: pd.DataFrame) -> Estimate:
        """The metric over one group's samples."""
        documents, _ = pd.factorize(samples["document_hash"], sort=True)
        values = samples[metric.name].to_numpy(dtype=float)
        counted, bounds = ~np.isnan(values), (metric.minimum, metric.maximum)
        if counted.any() and (statistic := self.statistic(metric, samples.loc[counted])):
            return statistic_estimate(statistic, documents[counted], bounds)
        return mean_estimate(self._terms(metric, samples, values), documents, bounds)

    def weights(self, metric: Metric, samples: pd.DataFrame) -> pd.Series | None:
        """How much each of the samples that count weighs in the metric, if not all the same."""
        return None

    def weighted(self, metric: Metric, samples: pd.DataFrame) -> NDArray[np.float64]:
        """Values whose plain mean is the metric, for samples that all count."""
        values: NDArray[np.float64] = samples[metric.name].to_numpy(dtype=float)
        weights = self.weights(metric, samples)
        return values if weights is None else values * np.asarray(weights / weights.mean(), float)

    @staticmethod
    def join(shards: Iterator[pa.Table]) -> pd.DataFrame:
        """One frame from many shards, merged as they come: a small table is mostly overhead."""
        merged = pa.concat_tables(merge_small(shards), promote_options="default")
        return merged.to_pandas(use_threads=False)

    @cached_property
    def measurements(self) -> pd.DataFrame:
        frame = self.measure()
        if costs := self.review_costs:
            is_free = ~frame["group"].isin(self.manifest.input[REVIEWED])
            frame.loc[is_free & ~frame["failed"] & ~frame["invalid"], costs] = 0.0
        unknown = REFUSED.name in frame and frame[REFUSED.name].isna().all()
        return frame.drop(columns=REFUSED.name) if unknown else frame

    @property
    def review_costs(self) -> list[str]:
        """The names of the metrics of asking again, if any of the run's methods can."""
        return [metric.name for metric in REVIEW_COSTS if self.manifest.input.get(REVIEWED)]

    @property
    def measured(self) -> list[Metric]:
        return [metric for metric in self.metrics if metric.name in self.measurements]

    def describe(self, name: str) -> Metric:
        """The label and meaning of a metric of this run, of its worst case, or of a count."""
        return describe_figure(name, self.metrics, self.unit)

    def samples_of(self, group: str) -> pd.DataFrame:
        return self.measurements.loc[self.measurements["group"] == group]

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Resampling takes seconds, so a finished run's is read."""
        if self.manifest.status == "finished" and self.folder.summary_path.exists():
            return self.folder.read_summary()
        return self.summarise()

    @cached_property
    def estimates(self) -> dict[tuple[str, str], Estimate]:
        """The summary's, by group and metric."""
        return {
            (one["group"], one["name"]): Estimate(one["value"], one["low"], one["high"], one["n"])
            for one in self.summary["metrics"]
        }

    def figure(self, group: str, name: str) -> Estimate:
        return self.estimates.get((group, name), NO_ESTIMATE)

    def summarise(self) -> dict[str, Any]:
        groups: list[dict[str, Any]] = []
        metrics = []
        for group in self.groups:
            own = self.samples_of(group)
            counts = {name: int(own[name].sum()) for name in COUNTS}
            groups.append({"group": group, "rows": len(own), **counts})
            for name, estimate in self._group_estimates(group, own):
                metrics.append({"group": group, "name": name, **asdict(estimate)})
        saved = [group for group in groups if group["group"] in self.manifest.groups]
        totals = {name: sum(group[name] for group in saved) for name in ("rows", *COUNTS)}
        return {
            "format": FORMAT,
            "suite": self.manifest.suite,
            "finished": totals["rows"] == self.manifest.samples,
            **totals,
            "input": self.manifest.input,
            "groups": groups,
            "metrics": metrics,
            "definitions": [asdict(metric) for metric in self.measured],
            **stored_notes([*self.all_notes(), *self._refusals(metrics)]),
        }

    def _refusals(self, metrics: Sequence[Mapping[str, Any]]) -> Iterator[str]:
        shares = [one for one in metrics if one["name"] == REFUSED.name and one["value"]]
        if shares:
            where = " under '{group}'" if len(self.groups) > 1 else ""
            each = (f"{one['value']:.1%}{where.format_map(one)}" for one in shares)
            yield (
                "Some requests were refused by the model, its server or the method, and whatever "
                "text came is scored: "
                f"{'; '.join(each)}."
            )

    def _reuse(self) -> Iterator[str]:
        for name, count in self.manifest.reused.items():
            yield Routine(f"Samples reused from '{name}': {count:,} of {self.manifest.samples:,}.")

    def _server_defaults(self) -> Iterator[str]:
        for key, fact in self.manifest.runtime.items():
            model, _, name = key.rpartition(": ")
            if fact == LEFT_OUT and name in ("temperature", "top_p"):
                yield (
                    f"The server of {model} rejects {name} and used its own, so these outputs may "
                    "be sampled, and another run may give others."
                )

    def _group_estimates(self, group: str, samples: pd.DataFrame) -> Iterator[tuple[str, Estimate]]:
        for metric in self.measured:
            if not self.applies(metric, group):
                continue
            yield metric.name, self.estimate(metric, samples)
            if metric.worst_case:
                yield from worst_case(metric.name, samples)

    def _counts_by_task(self, *flags: str) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
        """For each task and group: its rows, `COUNTS` and further flags; and its samples."""
        for (task, group), own in self.measurements.groupby(["task", "group"], sort=False):
            counts = {name: int(own[name].sum()) for name in (*COUNTS, *flags)}
            yield {"task": task, "group": group, "rows": len(own), **counts}, own

    def _terms(
        self, metric: Metric, samples: pd.DataFrame, values: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """A weighted mean as a plain one with the same variance, by the delta method."""
        counted = ~np.isnan(values)
        weights = self.weights(metric, samples.loc[counted])
        if weights is None or not counted.any():
            return values
        mean, terms = np.average(values[counted], weights=weights), values.copy()
        terms[counted] = mean + (values[counted] - mean) * np.asarray(weights / weights.mean())
        return terms
