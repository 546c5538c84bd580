"""What the remembered answer does to a model that meets it in the context, and the verdict."""

import math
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
from evalray.suites.conflicts.schema import ADD, CORRECT, PLAIN, RETAIN

# With conflicts in fewer contexts than this, finding no effect says nothing.
FEWEST_CONTEXTS = 30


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
    a, b = (_effect_share(samples.loc[rows], CORRECT) for rows in (~inside, inside))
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


def _effect_share(samples: pd.DataFrame, category: str) -> Estimate:
    return mean_estimate(samples[category], samples["document_hash"], (0, 1))
