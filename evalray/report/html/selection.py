"""Which samples a report embeds, in the order in which they get room."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from typing import TypeVar

import numpy as np
import pandas as pd

from evalray.suites.analysis import Metric
from evalray.suites.presentation import LOSSES

T = TypeVar("T")

MOST_SAMPLES = 2500
_WORST_PER_GROUP = 25
_PROBLEMS_PER_GROUP = 5
_SEED = 0


def select(frames: Sequence[pd.DataFrame], ranked_by: Sequence[Metric]) -> pd.DataFrame:
    """Rows of the runs' measurements, with `run` (an index) and `reason` added.

    Each group's very worst samples lead. Then come whole ids, so that each can be read under
    every group: a worst case, a problem and a random one in turn.
    """
    worst = [
        _worst(frame, metric).assign(run=run)
        for run, frame in enumerate(frames)
        for metric in ranked_by
        if metric.name in frame
    ]
    unranked = frames[0][["id"]].iloc[:0].assign(place=0, run=0)
    ranked = pd.concat(worst or [unranked]).sort_values("place", kind="stable")
    problems = in_turn(
        frame.loc[frame[problem], ["id", "group"]].groupby("group").head(_PROBLEMS_PER_GROUP)["id"]
        for frame in frames
        for problem in LOSSES
    )
    streams = {"worst": ranked["id"], "problem": problems, "random": _random_ids(frames)}
    reasons: dict[str, str] = {}
    for row_id, reason in in_turn(_tagged(ids, reason) for reason, ids in streams.items()):
        reasons.setdefault(row_id, reason)
    reasons |= dict.fromkeys(ranked["id"], "worst")

    chosen = pd.concat(
        [frame[frame["id"].isin(reasons)].assign(run=run) for run, frame in enumerate(frames)]
    )
    order = chosen["id"].map({row_id: place for place, row_id in enumerate(reasons)})
    leaders = ranked[ranked["place"] == 0].set_index("run", append=True).index
    order[chosen.set_index("run", append=True).index.isin(leaders)] = -1
    chosen = chosen.iloc[np.argsort(order.to_numpy(), kind="stable")[:MOST_SAMPLES]]
    return chosen.assign(reason=chosen["id"].map(reasons))


def _worst(frame: pd.DataFrame, metric: Metric) -> pd.DataFrame:
    counted = frame[["id", "group", metric.name]].dropna()
    ordered = counted.sort_values(metric.name, ascending=metric.better == "higher", kind="stable")
    worst = ordered.groupby("group").head(_WORST_PER_GROUP)
    return worst[["id"]].assign(place=worst.groupby("group").cumcount())


def _random_ids(frames: Sequence[pd.DataFrame]) -> Iterable[str]:
    ids = pd.concat([frame["id"] for frame in frames]).unique()
    drawn = np.random.default_rng(_SEED).choice(len(ids), min(len(ids), MOST_SAMPLES), False)
    return list(ids[drawn])


def _tagged(ids: Iterable[str], reason: str) -> Iterator[tuple[str, str]]:
    return ((row_id, reason) for row_id in ids)


def in_turn(streams: Iterable[Iterable[T]]) -> Iterator[T]:
    return (item for item in chain.from_iterable(zip_longest(*streams)) if item is not None)
