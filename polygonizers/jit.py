"""How this package compiles its loops."""

import re
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numba

Record = Any
"""A row of a structured array. Compiled code reads its fields as attributes."""
Function = TypeVar("Function", bound=Callable)


def jit(function: Function) -> Function:
    """Compile once for all runs, and let other threads, such as a network's, work meanwhile."""
    # Numba's cache goes by this name, and by itself would miss a change to a function or constant of another file.
    function.__qualname__ += f"_{_checksum(Path(function.__code__.co_filename)):x}"
    njit = partial(numba.njit, function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    try:
        compiled = njit(cache=True)
    except RuntimeError:  # Neither the install nor the user's cache can be written, as in some containers.
        compiled = njit()
    # Numba would compile it anew, and all that it calls, for each constant that another loop gives it.
    typed_call = compiled.get_call_template
    compiled.get_call_template = lambda kinds, named: typed_call([*map(numba.types.unliteral, kinds)], named)
    return compiled


@cache
def _checksum(file: Path) -> int:
    """Of a module and the sibling modules that it imports."""
    source = file.read_bytes()
    siblings = (file.with_stem(name.decode()) for name in re.findall(rb"^from \.(\w+) import", source, re.MULTILINE))
    return zlib.crc32(source) ^ sum(map(_checksum, siblings))
