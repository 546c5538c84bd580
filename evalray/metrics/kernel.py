"""Compiling an inner loop with numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile on first use, and keep the machine code on disk for the next process."""
    try:
        return cast(_Function, numba.njit(cache=True)(function))
    except RuntimeError:  # Neither the package nor the home folder is writable.
        return cast(_Function, numba.njit(function))
