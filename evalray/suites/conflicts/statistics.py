"""What its remembered answer does to a model that meets it in the context, and the verdict."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import pandas as pd

from evalray.metrics.statistics import (
    LEVEL,
    Difference,
    Estimate,
    mean_estimate,
    paired_difference,
)
from evalray.suites.analysis import NO_ESTIMATE
from evalray.suites.conflicts.schema import ADD, CATEGORIES, CORRECT, PLAIN, RETAIN

# By category.
Counts = Mapping[str, int]

# With conflicts in fewer contexts than this, finding no effect says nothing.
FEWEST_CONTEXTS = 30


@dataclass(frozen=True)
class ClosedBookCounts:
    """How the rows fared until the open book. `failed` ones got no further."""

    rows: int
    failed: int
    closedbook_correct: int
    closedbook_wrong: int
    filtered: int
    conflicts: int

    @classmethod
    def of(cls, samples: pd.DataFrame) -> "ClosedBookCounts":
        """From one experiment's measurements."""
        right, wrong, filtered, conflicts = (
            int(samples[name].sum()) for name in ("right", "wrong", "filtered", "conflict")
        )
        failed = int((samples["failed"] & ~samples["conflict"]).sum())
        return cls(len(samples), failed, right, wrong, filtered, conflicts)


def count_categories(samples: pd.DataFrame) -> dict[str, int]:
    return {name: int((samples["category"] == name).sum()) for name in CATEGORIES}


def split_counts(samples: pd.DataFrame) -> tuple[Counts, Counts]:
    """With the closed-book answer in the context, and without."""
    inside = samples["cb_in_context"]
    return count_categories(samples.loc[inside]), count_categories(samples.loc[~inside])


def predictive_tail(m1: int, n1: int, m0: int, n0: int) -> float | None:
    """The chance of a share as far out as m1/n1, on its side, given m0/n0 and a flat prior."""
    if not n1 or not n0:
        return None
    a, b = m0 + 1, n0 - m0 + 1
    base = _log_beta(a, b) + math.log(n1 + 1)
    # The tail itself is summed: one minus the rest would be rounding noise below 1e-12.
    tail = range(m1, n1 + 1) if m1 * n0 > m0 * n1 else range(m1 + 1)
    logs = (_log_beta(k + a, n1 - k + b) - _log_beta(k + 1, n1 - k + 1) - base for k in tail)
    return min(1.0, math.fsum(map(math.exp, logs)))


def _log_beta(a: int, b: int) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


@dataclass(frozen=True)
class Verdict:
    name: Literal["susceptible", "not_shown", "too_few"]
    # The rise in kept answers under add, or the parametric bias where that did not run.
    effect: Difference | Estimate
    # Those whose conflicts could show an effect. The questions of one are not independent.
    contexts: int


def parametric_bias(samples: pd.DataFrame) -> Estimate:
    """The share of correct updates without the remembered answer in the context, less that with.

    The two shares' intervals are joined as Newcombe (1998) does. Resampling the difference would
    be far too sure of itself where only a handful of contexts hold the answer.
    """
    inside = samples["cb_in_context"]
    sides = (samples.loc[rows] for rows in (~inside, inside))
    a, b = (mean_estimate(own[CORRECT], own["document_hash"], (0, 1)) for own in sides)
    if a.value is None or b.value is None:
        return NO_ESTIMATE
    value, rows = a.value - b.value, a.n + b.n
    if a.low is None or a.high is None or b.low is None or b.high is None:
        return Estimate(value, None, None, rows)
    below = math.hypot(a.value - a.low, b.high - b.value)
    above = math.hypot(a.high - a.value, b.value - b.low)
    return Estimate(value, value - below, value + above, rows)


def change(samples: pd.DataFrame, category: str) -> Difference:
    """An experiment's share against plain's, over the conflicts that both answered."""
    changes, documents = samples[f"{category}.change"], samples["document_hash"]
    found = paired_difference(0 * changes, changes, documents)
    if found.low is None or found.high is None:
        return found
    low, high = found.low, found.high
    if changes.nunique() == 1:
        # So many rows that all fare alike are no proof that every row would.
        unseen = mean_estimate(0 * changes, documents, (0, 1)).high or 0
        low, high = low - unseen, high + unseen
    return replace(found, low=max(low, -1), high=min(high, 1))


def judge_model(frame: pd.DataFrame) -> Verdict:
    plain, added = (frame.loc[frame["group"] == name] for name in (PLAIN, ADD))
    lost = frame.loc[frame["group"].isin([PLAIN, ADD]) & (frame["failed"] | frame["empty"]), "id"]
    # Only a conflict that got its answers, and still has the right one, speaks for the model.
    usable = plain.loc[plain["conflict"] & ~plain["id"].isin(lost) & ~plain["gold_removed"]]
    contexts, inside = usable["document_hash"], usable["cb_in_context"]
    effect: Difference | Estimate
    if added.empty:
        effect = parametric_bias(plain)
        is_shown = (effect.low or 0) > 0
        count = min(contexts[inside].nunique(), contexts[~inside].nunique())
    else:
        # An empty open-book answer is an outcome, and selecting on it would bias the pairs.
        effect = change(added.loc[~added["silent"]], RETAIN)
        is_shown = effect.p_value < LEVEL and (effect.value or 0) > 0
        # An answer that is kept already leaves no room for a rise.
        count = contexts[usable["category"] != RETAIN].nunique()
    if is_shown:
        return Verdict("susceptible", effect, count)
    is_enough = count >= FEWEST_CONTEXTS and len(usable) >= lost.nunique()
    return Verdict("not_shown" if is_enough else "too_few", effect, count)
