"""Compiling an inner loop with numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable

_Function = TypeVar("_Function", bound=Callable[..., Any])
# In a kernel, `int` would leave a narrow or unsigned number as it is.
widen = cast(Callable[[Any], int], np.int64)


def kernel(function: _Function) -> _Function:
    """Compile on first use, and keep the machine code on disk for the next process."""
    try:
        return cast(_Function, numba.njit(cache=True, nogil=True)(function))
    except RuntimeError:  # Neither the package nor the home folder is writable.
        return cast(_Function, numba.njit(nogil=True)(function))


def helper(function: _Function) -> _Function:
    """A function that only kernels call, and that makes no array.

    It does not count references to its arrays, which would take longer than its work.
    """
    return register_jitable(_nrt=False, no_cfunc_wrapper=True)(function)
