"""Stable hashes, and randomness that belongs to the item rather than to the batch or worker."""

import hashlib
import json
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Of each hash, as many bits as a float64 can hold with a half added.
BITS = 52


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


def keyed_uniform(
    seeds: Sequence[int], steps: Sequence[int], keys: NDArray[np.int64], purpose: str
) -> NDArray[np.float64]:
    """Numbers in (0, 1) that depend only on (purpose, the row's seed, its step, the key).

    `keys` has one row per seed, or one row for all.
    """
    bits = keyed_bits(keyed_states(seeds, steps, [purpose])[0], keys.astype(np.int64))
    return np.asarray((bits + 0.5) / 2.0**BITS)


def keyed_states(
    seeds: Sequence[int], steps: Sequence[int], purposes: Sequence[str]
) -> NDArray[np.int64]:
    """The part of `keyed_uniform` that needs no keys, of shape [purposes, seeds, 1]."""
    salts = np.array([[_salt(purpose)] for purpose in purposes], np.int64)
    state = _scramble(np.array(seeds, np.uint64).view(np.int64) ^ salts)
    return np.asarray(_scramble(state ^ np.array(steps, np.int64)))[:, :, None]


def keyed_bits(states: Any, keys: Any) -> Any:
    """The rest of `keyed_uniform`, as integers of `BITS` bits, in NumPy's int64 or in torch's."""
    return _shifted(_scramble(states ^ _scramble(keys)), 64 - BITS)


@cache
def _salt(purpose: str) -> int:
    return derive_seed(purpose)


def _scramble(values: Any) -> Any:
    """The SplitMix64 output function, with its constants as signed numbers."""
    values = values + (0x9E3779B97F4A7C15 - 2**64)
    values ^= _shifted(values, 30)
    values *= 0xBF58476D1CE4E5B9 - 2**64
    values ^= _shifted(values, 27)
    values *= 0x94D049BB133111EB - 2**64
    values ^= _shifted(values, 31)
    return values


def _shifted(values: Any, bits: int) -> Any:
    """Shifted to the right as unsigned numbers are."""
    if isinstance(values, np.ndarray):
        return (values.view(np.uint64) >> bits).view(np.int64)
    return (values >> bits) & (2 ** (64 - bits) - 1)
