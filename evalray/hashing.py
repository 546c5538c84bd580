"""Stable hashes, and randomness that belongs to the item rather than to the batch or worker."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def digest(*parts: object) -> str:
    """A short hash of values that JSON can hold, the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """Hash values to a number that is the same in every process, for a seed or a row's hash.

    Args:
        *parts: Values that JSON can hold, such as the run's seed and a row's id.

    Returns:
        A number that is not negative and fits a signed 64-bit integer.
    """
    return int(digest(*parts), 16) >> 1


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 output function."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def keyed_uniform(
    seeds: Sequence[int], steps: Sequence[int], keys: NDArray[np.int64], purpose: str
) -> NDArray[np.float64]:
    """Numbers in (0, 1) that depend only on (purpose, the row's seed, its step, the key).

    `keys` has one row per seed, or one row for all.
    """
    state = _scramble(np.array(seeds, dtype=np.uint64) ^ np.uint64(derive_seed(purpose)))
    state = _scramble(state ^ np.array(steps, dtype=np.uint64))
    bits = _scramble(state[:, None] ^ _scramble(keys.astype(np.uint64)))
    return ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2.0**52
