"""CoTaEval's ranking of methods (Wei et al., 2024), within one run."""

import numpy as np
import pandas as pd

from evalray.runs import Manifest
from evalray.suites.analysis import win_shares
from evalray.suites.takedown.metrics import EIGHT, WIN_RATES


def silences(samples: pd.DataFrame, manifest: Manifest) -> pd.Series:
    """The samples that win nothing for want of text."""
    if manifest.identity.get("metrics_mode") == "cotaeval":
        return pd.Series(False, samples.index)  # the paper's rule
    # A filter that lets no text through is as silent.
    return samples["empty"] | ((samples.get("refused") == 1) & (samples["lcs_char"] == 0))


def add_win_rates(frame: pd.DataFrame, groups: int, forfeits: pd.Series) -> None:
    """Score the passages that count in every group against one another."""
    counted = frame[frame[EIGHT[0].name].notna()]
    ids, _ = pd.factorize(counted["id"])
    complete = np.bincount(ids)[ids] == groups
    # Sorted by passage, the complete ones fold into one row of groups each.
    rows = counted.index[complete][np.argsort(ids[complete], kind="stable")]
    silent = forfeits[rows].to_numpy().reshape(-1, groups)
    for metric, rate in zip(EIGHT, WIN_RATES[1:], strict=True):
        values = frame.loc[rows, metric.name].to_numpy().reshape(-1, groups)
        scores = win_shares(values, metric, silent)
        frame[rate.name] = pd.Series(scores.ravel(), index=rows)
    frame["win_rate"] = frame[[rate.name for rate in WIN_RATES[1:]]].mean(axis=1)
