"""How this package compiles its loops."""

from collections.abc import Callable
from typing import TypeVar

import numba

Function = TypeVar("Function", bound=Callable)


def jit(function: Function) -> Function:
    """Compile once for all runs, and let other threads, such as a network's, work meanwhile."""
    return numba.njit(cache=True, nogil=True, error_model="numpy")(function)
