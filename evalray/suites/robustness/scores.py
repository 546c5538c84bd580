"""Worst performance and the final scores, from each example's accuracy at each degree."""

import numpy as np
from numpy.typing import NDArray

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
