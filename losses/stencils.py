"""3×3 filters on the last two axes, as sums of shifted slices, which a compiler fuses with what surrounds them.

Each states its own adjoint, which is a filter of the same kind. Autograd would instead scatter every slice into a
zeroed plane of its own, and that would take most of the loss's time.
"""

from typing import Any

import torch
from torch import Tensor

REPLICATE, ZERO, NEGATE = 1, 0, -1  # What lies beyond the border, as a multiple of the border.


def _neighbourhood(x: Tensor, beyond_rows: int, beyond_columns: int) -> list[list[Tensor]]:
    """The nine shifted copies of `x`, in reading order.

    Columns are padded in memory, so that vector loads need no mask. Rows are only indexed, which compiles to nothing.
    """
    height, width = x.shape[-2:]
    padded = torch.cat([x[..., :1] * beyond_columns, x, x[..., -1:] * beyond_columns], -1)

    def shifted(step: int) -> Tensor:
        wanted = torch.arange(step, height + step, device=x.device)
        rows = wanted.clamp(0, height - 1)
        moved = padded.index_select(-2, rows)
        return moved if beyond_rows == REPLICATE else moved * torch.where(rows == wanted, 1.0, beyond_rows)[:, None]

    return [[row[..., start : start + width] for start in range(3)] for row in (shifted(-1), padded, shifted(1))]


def _scharr_sum(first: Tensor, middle: Tensor, last: Tensor) -> Tensor:
    return (first + last) * (47 / 256) + middle * (162 / 256)


def _down(around: list[list[Tensor]]) -> Tensor:
    return _scharr_sum(*(below - above for above, below in zip(around[0], around[2], strict=True)))


def _across(around: list[list[Tensor]]) -> Tensor:
    return _scharr_sum(*(right - left for left, _, right in around))


class _Scharr(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        around = _neighbourhood(x, REPLICATE, REPLICATE)
        return _down(around), _across(around)

    @staticmethod
    def backward(ctx: Any, down: Tensor, across: Tensor) -> Tensor:
        return -(_down(_neighbourhood(down, NEGATE, REPLICATE)) + _across(_neighbourhood(across, REPLICATE, NEGATE)))


def _laplacian(x: Tensor) -> Tensor:
    (a, b, c), (d, centre, e), (f, g, h) = _neighbourhood(x, ZERO, ZERO)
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
