"""3×3 filters on the last two axes, as sums of shifted slices, which a compiler fuses with what surrounds them.

Each states its own adjoint, which is a filter of the same kind. Autograd would instead scatter every slice into a
zeroed plane of its own, and that would take most of the loss's time.
"""

from typing import Any

import torch
from torch import Tensor

ROWS, COLUMNS = -2, -1
REPLICATE, ZERO, NEGATE = 1, 0, -1  # What lies beyond the border, as a multiple of the border.


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    for axis, factor in ((COLUMNS, columns), (ROWS, rows)):
        before, after = x.narrow(axis, 0, 1), x.narrow(axis, x.shape[axis] - 1, 1)
        x = torch.cat([before * factor, x, after * factor], axis)
    return x


def _neighbours(padded: Tensor, axis: int) -> list[Tensor]:
    return [padded.narrow(axis, start, padded.shape[axis] - 2) for start in range(3)]


def _derivative(padded: Tensor, along: int, across: int) -> Tensor:
    # Slicing before any arithmetic leaves no intermediate plane for the compiler to store.
    lines = [_neighbours(line, along) for line in _neighbours(padded, across)]
    left, middle, right = (following - previous for previous, _, following in lines)
    return (left + right) * (47 / 256) + middle * (162 / 256)


class _Scharr(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        padded = _padded(x, REPLICATE, REPLICATE)
        return _derivative(padded, ROWS, COLUMNS), _derivative(padded, COLUMNS, ROWS)

    @staticmethod
    def backward(ctx: Any, by_row: Tensor, by_column: Tensor) -> Tensor:
        down = _derivative(_padded(by_row, NEGATE, REPLICATE), ROWS, COLUMNS)
        right = _derivative(_padded(by_column, REPLICATE, NEGATE), COLUMNS, ROWS)
        return -(down + right)


def _laplacian(x: Tensor) -> Tensor:
    rows = _neighbours(_padded(x, ZERO, ZERO), ROWS)
    (a, b, c), (d, centre, e), (f, g, h) = (_neighbours(row, COLUMNS) for row in rows)
    return ((a + c + f + h) * 0.5 + (b + d + e + g) - centre * 6) * (1 / 12)


class _Laplacian(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _laplacian(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _laplacian(gradient)


def scharr(x: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient's row and column components, next pixel minus previous, with the border replicated."""
    return _Scharr.apply(x)


def laplacian(x: Tensor) -> Tensor:
    """[[.5, 1, .5], [1, −6, 1], [.5, 1, .5]] / 12, with zeros beyond the border."""
    return _Laplacian.apply(x)
