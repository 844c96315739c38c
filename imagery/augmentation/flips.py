"""Flips in place on the CPU, in one pass over memory where torch needs two."""

import numpy as np

from ..drawing import compiled


@compiled
def _copy_row(source: np.ndarray, target: np.ndarray, backward: bool) -> None:
    last = np.uint64(len(source) - 1)  # Unsigned indices need no test for negative ones, so the loops vectorise.
    if backward:
        for col in range(len(source)):
            target[col] = source[last - np.uint64(col)]
    else:
        for col in range(len(source)):
            target[col] = source[col]


@compiled
def flip_in_place(planes: np.ndarray, rows: bool, columns: bool) -> None:
    count, height, width = planes.shape
    spare = np.empty(width, planes.dtype)
    for plane in range(count):
        for row in range((height + 1) // 2 if rows else height):
            other = height - 1 - row if rows else row
            _copy_row(planes[plane, row], spare, False)
            if other != row:
                _copy_row(planes[plane, other], planes[plane, row], columns)
            _copy_row(spare, planes[plane, other], columns)
