"""How this package compiles its loops."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba

Record = Any
"""A row of a structured array. Compiled code reads its fields as attributes."""
Function = TypeVar("Function", bound=Callable)
_SOURCES = zlib.crc32(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))


def jit(function: Function) -> Function:
    """Compile once for all runs, and let other threads, such as a network's, work meanwhile."""
    # Numba only notices changes to a function's own file, not to those that it calls; its cache goes by this name.
    function.__qualname__ += f"_{_SOURCES:x}"
    return numba.njit(cache=True, nogil=True, error_model="numpy")(function)
