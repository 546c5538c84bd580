"""A run's samples, a row for each variant, boiled down to a row for each example and group."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from evalray.runs import RunFolder
from evalray.suites.analysis import share_column

_COLUMNS = (
    *("id", "group", "example", "row_hash", "number", "degree_reached", "changed", "source"),
    *("queries", "rejected", "rewritable", "label", "prediction", "clean_prediction", "correct"),
    *("truncated", "refused", "error"),
)


@dataclass
class ExampleCounts:
    cells: pd.DataFrame = field(default_factory=pd.DataFrame)
    # Samples by (group, predicted class), and by (group, source, whether they were right).
    predictions: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    sources: Counter[tuple[str, str, bool]] = field(default_factory=Counter)

    @classmethod
    def of(cls, folder: RunFolder, measures: list[str]) -> "ExampleCounts":
        tally, parts = cls(), []
        for shard in folder.shards([*_COLUMNS, *measures]):
            parts.append(_cells(shard, measures))
            judged = shard.filter(shard["error"].is_null())
            tally.predictions.update(_count(judged, ["group", "prediction"]))
            sourced = judged.filter(judged["source"].is_valid())
            tally.sources.update(_count(sourced, ["group", "source", "correct"]))
        tally.cells = pa.concat_tables(parts).to_pandas(use_threads=False)
        return tally


def _count(samples: pa.Table, keys: list[str]) -> dict[Any, int]:
    counted = samples.group_by(keys, use_threads=False).aggregate([([], "count_all")])
    return {tuple(row[key] for key in keys): row["count_all"] for row in counted.to_pylist()}


def _cells(shard: pa.Table, measures: list[str]) -> pa.Table:
    """An example's samples in a group lie together, from number 0."""
    starts = np.flatnonzero(shard["number"].to_numpy() == 0)
    first = shard.take(starts)

    def numbers(name: str) -> NDArray[np.float64]:
        values: NDArray[np.float64] = np.asarray(share_column(shard, name))
        return values

    def total(values: NDArray[Any]) -> NDArray[np.float64]:
        return np.add.reduceat(np.nan_to_num(values.astype(float)), starts)

    def mean(values: NDArray[np.float64]) -> NDArray[np.float64]:
        counts = total(~np.isnan(values))
        return total(values) / np.where(counts > 0, counts, np.nan)

    correct, reached = numbers("correct"), numbers("degree_reached")
    sizes = np.diff(starts, append=shard.num_rows)
    has_variant = total(~np.isnan(reached)) > 0
    # Within each cell, the wrong variant that is nearest to the original comes first.
    distances = np.where((correct == 0) & (numbers("changed") == 1), reached, np.inf)
    nearest = np.lexsort((distances, np.repeat(starts, sizes)))[starts]
    failed = np.isnan(correct)
    return pa.table(
        {
            "id": first["example"],
            **{name: first[name] for name in ("group", "row_hash", "label", "clean_prediction")},
            "samples": sizes,
            "failed_samples": total(failed).astype(np.int64),
            "truncated_samples": total(numbers("truncated")).astype(np.int64),
            "average": mean(correct),
            "refused": mean(numbers("refused")),
            "degree_reached": mean(reached),
            "unchanged": np.where(has_variant, total(numbers("changed")) == 0, np.nan),
            "variants": np.where(has_variant, total(~np.isnan(reached)), np.nan),
            "queries": total(numbers("queries")) + total(~np.isnan(reached)),
            "rejected": total(numbers("rejected")),
            "rewritable": numbers("rewritable")[starts],
            **{name: mean(numbers(name)) for name in measures},
            "nearest_wrong": shard["id"].take(nearest),
            "nearest_degree": np.where(np.isinf(distances), np.nan, distances)[nearest],
            "first_failed": shard["id"].take(
                np.lexsort((~failed, np.repeat(starts, sizes)))[starts]
            ),
        }
    )


# Worst performance and the final scores, from each example's accuracy at each degree.

Floats = NDArray[np.float64]


def survivals(accuracies: Floats) -> Floats:
    """For [examples, rising degrees]: 1 while every variant so far was right. NaN carries on."""
    return np.minimum.accumulate(np.where(np.isnan(accuracies), np.nan, accuracies == 1), axis=-1)


def reference_score(values: Floats) -> Floats:
    """RobTest's sum over the rising degrees above 0, whose weights add up to less than 1."""
    total: Floats = values @ 0.5 ** np.arange(1, values.shape[-1] + 1)
    return total


def final_score(values: Floats) -> Floats:
    """The same moving average, started at the highest degree's value and not at 0."""
    total: Floats = reference_score(values) + values[..., -1] * 0.5 ** values.shape[-1]
    return total
