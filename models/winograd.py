"""3×3 convolutions in a quarter of the multiplications: Winograd's F(4×4, 3×3) (Lavin and Gray, 2016).

A convolution is a product of polynomials, and a product is cheap on their values at a few points. So each 6×6 tile and
each kernel becomes 36 values, channels are mixed by one matrix product for each of the 36, and the results turn back
into 4×4 pixels. GPUs' libraries do this by themselves; on the CPU, torch doesn't.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_POINTS = 0, 2 / 3, -2 / 3, 3 / 2, -3 / 2  # And infinity. These round less than the usual 0, ±1, ±2.
_PIECE = 2**18  # Values of a map that a thread takes at a time, so that the steps between stay in the cache.
Piece = tuple[slice, slice, slice]  # Samples, channels and rows.


def pays(maps: Tensor, weight: Tensor, backward: bool) -> bool:
    """Whether the saving outweighs the transforms. It is larger in the backward pass, whose gradients share one."""
    (count, _, height, width), channels = maps.shape, min(weight.shape[:2])
    # AVX-512 speeds up a direct convolution more than it does the transforms.
    narrowest = (32 if backward else 64) * (1 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 4)
    filled = height * width / ((height + -height % 4) * (width + -width % 4))  # The share of the tiles' area.
    is_large = filled * channels >= narrowest and count * height * width >= max(512, 2**17 / channels)
    return is_large and filled >= 0.75 and torch.backends.mkl.is_available()


def convolve(maps: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.conv2d(maps, weight, bias, padding=1)`."""
    return _Convolution.apply(maps.contiguous(memory_format=torch.channels_last), weight, bias)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(maps, weight)  # No more than the usual convolution keeps.
        if not pays(maps, weight, backward=False):
            return F.conv2d(maps, weight, bias, padding=1)
        kernels, result = _kernel_values(weight).mT, _empty(maps, len(weight))
        for piece in _pieces(maps, result):
            _write(_tile_values(maps, piece) @ kernels, result[piece])
        return result if bias is None else result.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Both gradients follow from the same tiles: the maps' is a convolution with the kernels turned round."""
        maps, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        if torch.is_grad_enabled():  # For a gradient of the gradient.
            return torch.ops.aten.convolution_backward(
                gradient, maps, weight, [len(weight)], [1, 1], [1, 1], [1, 1], False, [0, 0], 1, wanted
            )
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        kernels = _kernel_values(weight, turned=True)
        for_maps, for_kernels = _empty(maps, maps.shape[1]), None
        with torch.autocast("cpu", enabled=False):
            for piece in _pieces(gradient, maps):
                tiles = _tile_values(gradient, piece)
                if wanted[0]:
                    _write(tiles @ kernels, for_maps[piece])
                if wanted[1]:
                    pair = tiles.mT, _apply(_evaluation(4, maps.dtype), _tiles(maps, piece, 4))
                    for_kernels = torch.bmm(*pair) if for_kernels is None else for_kernels.baddbmm_(*pair)
            if for_kernels is not None:
                taps = _evaluation(3, weight.dtype).flip(1).T.expand(len(weight), 9, 36) @ for_kernels.transpose(0, 1)
                for_kernels = taps.unflatten(1, (3, 3)).permute(0, 3, 1, 2)
        return for_maps if wanted[0] else None, for_kernels, gradient.sum((0, 2, 3)) if wanted[2] else None


@cache
def _evaluation(side: int, dtype: torch.dtype) -> Tensor:
    """36×side²: from a square of coefficients to the polynomial's values."""
    powers = torch.tensor([[point**n for n in range(side)] for point in _POINTS], dtype=torch.float64)
    powers = torch.cat([powers, torch.eye(side)[-1:]])
    return torch.kron(powers, powers).to(dtype)


@cache
def _interpolation(dtype: torch.dtype) -> Tensor:
    return _evaluation(6, torch.float64).inverse().T.to(dtype)


def _kernel_values(weight: Tensor, turned: bool = False) -> Tensor:
    """36×outputs×inputs."""
    matrix = _evaluation(3, weight.dtype)
    taps = weight.permute(0, 2, 3, 1).flatten(1, 2)
    return torch.bmm((matrix.flip(1) if turned else matrix).expand(len(taps), 36, 9), taps).transpose(0, 1)


def _tile_values(maps: Tensor, piece: Piece) -> Tensor:
    """36×tiles×channels."""
    return _apply(_interpolation(maps.dtype), _tiles(maps, piece, 6))


def _tiles(maps: Tensor, piece: Piece, side: int) -> Tensor:
    """side²×tiles×channels: a square around each 4×4 pixels, with zeros beyond the edges."""
    (samples, _, rows), (height, width), margin = piece, maps.shape[2:], (side - 4) // 2
    top, bottom = rows.start - margin, rows.stop + -rows.stop % 4 + margin
    maps = maps[samples, :, max(top, 0) : bottom]
    if any(padding := (margin, margin + -width % 4, max(-top, 0), max(bottom - height, 0))):
        maps = F.pad(maps, padding)
    return maps.unfold(2, side, 4).unfold(3, side, 4).permute(4, 5, 0, 2, 3, 1).reshape(side**2, -1, maps.shape[1])


def _write(values: Tensor, maps: Tensor) -> None:
    """Turn 36×tiles×channels back into pixels."""
    count, channels, height, width = maps.shape
    rows, columns = math.ceil(height / 4), math.ceil(width / 4)
    tiles = _apply(_evaluation(4, maps.dtype).T, values).view(4, 4, count, rows, columns, channels)
    tiles = tiles.permute(2, 3, 0, 4, 1, 5)
    pixels = maps.permute(0, 2, 3, 1)
    if height % 4 or width % 4:
        pixels.copy_(tiles.reshape(count, 4 * rows, 4 * columns, channels)[:, :height, :width])
    else:
        pixels.view(tiles.shape).copy_(tiles)


def _apply(matrix: Tensor, values: Tensor) -> Tensor:
    return (matrix @ values.flatten(1)).unflatten(1, values.shape[1:])


def _empty(like: Tensor, channels: int) -> Tensor:
    return torch.empty(len(like), channels, *like.shape[2:], dtype=like.dtype, memory_format=torch.channels_last)


def _pieces(*batches: Tensor) -> list[Piece]:
    """A few samples or rows at a time, but enough tiles that reading the kernels again costs little."""
    count, _, height, width = batches[0].shape
    pixels = max(_PIECE * torch.get_num_threads() // max(batch.shape[1] for batch in batches), 4096)
    samples, rows = max(pixels // (height * width), 1), 4 * math.ceil(pixels / width / 4)
    return [
        (slice(first, first + samples), slice(None), slice(top, min(top + rows, height)))
        for first in range(0, count, samples)
        for top in range(0, height, rows)
    ]
