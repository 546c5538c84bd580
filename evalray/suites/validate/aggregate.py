"""From each document's scores to the metrics of tasks and of their groups.

Each of lm-eval's aggregations is written as a function of sums over documents, so that it can be
resampled. A task may aggregate with its own code instead. Only its run may execute that, so the
values are saved in the run folder.
"""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np
import pandas as pd

from evalray._util.extras import require
from evalray.data.filesystem import writing
from evalray.errors import InputError, describe
from evalray.metrics.statistics import Floats
from evalray.runs import Manifest, RunFolder
from evalray.suites.analysis import Metric
from evalray.suites.validate.schema import AGGREGATES_FILE, NO_FILTER, is_accuracy, metric_name

logger = logging.getLogger(__name__)

# Any other aggregation. Only the task can compute it, from all of its documents at once.
OWN_CODE = "own_code"
# The squares of larger numbers, which an interval needs, would overflow.
_LARGEST_EXPONENT = 300
# A metric's name in lm-eval, and its filter's.
Key = tuple[str, str]
_SHARE = re.compile(r"acc|exact_match|\bem\b|\bf1\b|pass@")
_SURPRISE = "How surprised the model is by the text"
_TRANSLATION = "How closely the model's text matches the reference, out of 100."
# The plain label and the meaning of the usual metrics, by their names in lm-eval.
_WORDING = {
    "acc": ("accuracy", "The share of questions that the model gets right."),
    "acc_norm": (
        "accuracy, adjusted for length",
        "The share that it gets right when long choices are not at a disadvantage.",
    ),
    "exact_match": ("exact answers", "The share of answers that are exactly the expected one."),
    "f1": ("F1", "A balance of how much it finds and how much of that is right; 1 is perfect."),
    "mcc": ("Matthews correlation", "How well its answers agree with the truth; 0 is chance."),
    "brier_score": ("Brier score", "How far its confidence is from the truth; 0 is perfect."),
    "perplexity": ("perplexity", f"{_SURPRISE}; 1 is not at all."),
    "word_perplexity": ("perplexity of words", f"{_SURPRISE}, for each word."),
    "byte_perplexity": ("perplexity of bytes", f"{_SURPRISE}, for each byte."),
    "bits_per_byte": ("bits per byte", f"{_SURPRISE}; 0 is not at all."),
    "bleu": ("BLEU", _TRANSLATION),
    "chrf": ("chrF", _TRANSLATION),
    "ter": ("TER", "How much editing would turn the model's text into the reference."),
}
_KEPT = ["id", "group", "task", "subtask", "document_hash", "row_hash"]
_FLAGS = ["empty", "shortened", "unreadable"]
_SHARES = ["applied", "refused"]
# By group and by the name of a subtask's metric.
Aggregates = Mapping[str, Mapping[str, float | None]]


@dataclass(frozen=True)
class Aggregation:
    # From what `process_results` gave for a document, the numbers that are summed.
    parts: Callable[[Any], Sequence[float]]
    of_sums: Callable[[Floats], float]
    minimum: float | None = None
    maximum: float | None = None
    # What stands for one document, if not the metric of that document alone.
    alone: Callable[[Floats], float] | None = None
    is_mean: bool = False
    # Its interval is taken of its logarithm.
    is_exponential: bool = False


def _ratio(sums: Floats) -> float:
    return float(sums[0] / sums[1]) if sums[1] else math.nan


def _perplexity(sums: Floats) -> float:
    return math.exp(nats) if (nats := -_ratio(sums)) < _LARGEST_EXPONENT else math.nan


def _perplexity_alone(parts: Floats) -> float:
    """A text with no spaces is one word, with a perplexity that no float holds."""
    return math.exp(min(-parts[0] / max(parts[1], 1), _LARGEST_EXPONENT))


def _brier(item: Any) -> tuple[float, int]:
    right, chances = item
    return float(np.square(np.eye(len(chances))[right] - chances).sum()), 1


def _confusion(item: Any) -> list[float]:
    """Whether it is right, and then for each class whether that is the truth and the prediction."""
    truth, prediction = map(int, item)
    if min(truth, prediction) < 0:
        raise ValueError("A class has a negative number.")
    classes = range(max(truth, prediction, 1) + 1)
    return [truth == prediction, *(one == own for one in classes for own in (truth, prediction))]


def _binary(item: Any) -> tuple[float, float, float]:
    truth, prediction = item
    if not {truth, prediction} <= {0, 1}:
        raise ValueError("F1 takes two classes.")
    return 2 * truth * prediction, truth + prediction, truth == prediction


def _matthews(sums: Floats) -> float:
    truths, predictions = sums[1::2], sums[2::2]
    rows = truths.sum()
    spread = (rows**2 - truths @ truths) * (rows**2 - predictions @ predictions)
    return float((sums[0] * rows - truths @ predictions) / math.sqrt(spread)) if spread else 0.0


@cache
def _sacrebleu(kind: str, **options: Any) -> Any:
    require("validate", "sacrebleu")
    import sacrebleu

    return getattr(sacrebleu, kind)(**options)


def _translation(kind: str, maximum: float | None, **options: Any) -> Aggregation:
    """With the statistics that sacreBLEU's own significance tests resample."""

    def parts(item: Any) -> Sequence[float]:
        references, (output,) = ([one] if isinstance(one, str) else one for one in item)
        metric = _sacrebleu(kind, **options)
        return list(metric._extract_corpus_statistics([output], [[r] for r in references])[0])

    def scorer(**more: Any) -> Callable[[Floats], float]:
        return lambda sums: float(
            _sacrebleu(kind, **options, **more)._compute_score_from_stats(sums.tolist()).score
        )

    # Else any sentence of under four words has a BLEU of 0.
    alone = scorer(effective_order=True) if kind == "BLEU" else None
    return Aggregation(parts, scorer(), 0, maximum, alone)


_MEAN = Aggregation(lambda item: (item, 1), _ratio, is_mean=True)
AGGREGATIONS = {
    "mean": _MEAN,
    "nanmean": _MEAN,
    "brier_score": Aggregation(_brier, _ratio, 0, 2, is_mean=True),
    "perplexity": Aggregation(
        lambda item: (item, 1), _perplexity, 1, alone=_perplexity_alone, is_exponential=True
    ),
    "weighted_perplexity": Aggregation(
        tuple, _perplexity, 1, alone=_perplexity_alone, is_exponential=True
    ),
    "bits_per_byte": Aggregation(
        lambda item: (-item[0] / math.log(2), item[1]),
        _ratio,
        0,
        alone=lambda parts: parts[0] / max(parts[1], 1),
    ),
    "f1": Aggregation(_binary, lambda sums: _ratio(sums) if sums[1] else 0, 0, 1, lambda p: p[2]),
    "matthews_corrcoef": Aggregation(_confusion, _matthews, -1, 1, lambda parts: parts[0]),
    "bleu": _translation("BLEU", 100),
    "chrf": _translation("CHRF", 100),
    "chrf++": _translation("CHRF", 100, word_order=2),
    "ter": _translation("TER", None),
}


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


def _is_share_name(metric: str) -> bool:
    return bool(_SHARE.search(metric))


def declared_rules(subtask: Mapping[str, Any]) -> dict[Key, MetricRule]:
    """From the manifest's description of a task."""
    return {
        (metric, name): MetricRule(**rule, is_share=_is_share_name(metric))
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
    label, meaning = _WORDING.get(key[0], (key[0], "The benchmark's own task defines this score."))
    metric = _Metric(
        metric_name(owner, *key),
        f"{owner}: {label}" + (f" ({key[1]})" if key[1] != NO_FILTER else ""),
        minimum,
        maximum,
        next(iter(rules.values())).better,
        task=benchmark,
        compared="never" if needs_task else "always",
        decimals=2 if maximum == 100 or minimum == 1 else 3,
        meaning=meaning,
    )
    return Measure(metric, owner, key, aggregations, by_size)


def _scores_of(sample: Mapping[str, Any]) -> Iterator[tuple[Key, str, Any]]:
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
        for key, source, item in _scores_of(sample):
            if key not in seen:
                declared = self._tasks[subtask]["metrics"].get(source, {})
                rule = MetricRule(**declared)
                is_mean = rule.aggregation.endswith("mean")
                seen[key] = replace(rule, is_share=is_mean and _is_share_name(key[0]))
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
            for key, source, item in _scores_of(sample):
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
