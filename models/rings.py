"""Rings of vertices on a square grid over each object's box. Positions are (x, y), and cell i covers i..i+1."""

import torch
from torch import Tensor

MARGIN = 0.1  # How far the grid reaches beyond each side of a box, as a share of the box.


def grown(boxes: Tensor) -> Tensor:
    margins = MARGIN * (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
    return torch.cat([boxes[:, :2] - margins, boxes[:, 2:] + margins], 1)


def to_grid(points: Tensor, frames: Tensor, side: int) -> Tensor:
    """K×V×2 pixels as positions on the grids over K frames."""
    return ((points - frames[:, None, :2]) / (frames[:, None, 2:] - frames[:, None, :2]) * side).clamp(0, side)


def to_pixels(points: Tensor, frames: Tensor, side: int) -> Tensor:
    return points / side * (frames[:, None, 2:] - frames[:, None, :2]) + frames[:, None, :2]


def cell_centres(side: int) -> Tensor:
    steps = torch.arange(side) + 0.5
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1).flatten(0, 1)


def from_any_start(rings: Tensor, counts: Tensor) -> Tensor:
    """Start each padded ring at a random vertex. It goes round again where it was padded, so it ends closed."""
    starts = (torch.rand(len(rings), device=rings.device) * counts).long()
    order = (starts[:, None] + torch.arange(rings.shape[1] + 1, device=rings.device)) % counts[:, None]
    return rings.gather(1, order[..., None].expand(-1, -1, 2))


def drawn(rings: Tensor, cells: Tensor) -> Tensor:
    """K×3×cells: the interior, edges and vertices of rings that go round at least once."""
    start, along = rings[:, :-1, None], rings.diff(dim=1)[:, :, None]
    offset = cells - start
    share = ((offset * along).sum(-1) / along.square().sum(-1).clamp(min=1e-6)).clamp(0, 1)
    to_edge = (offset - share[..., None] * along).square().sum(-1).amin(1)
    to_vertex = offset.square().sum(-1).amin(1)
    # A side that comes again, in the padding, must not be crossed twice.
    lap = (rings[:, :-1] == rings[:, :1]).all(-1).cumsum(1)
    spans = (offset[..., 1] >= 0) != (offset[..., 1] >= along[..., 1])
    on_left = (along[..., 0] * offset[..., 1] > along[..., 1] * offset[..., 0]) == (along[..., 1] > 0)
    inside = (spans & on_left & (lap == 1)[..., None]).sum(1) % 2
    return torch.stack([inside, (-to_edge / 2).exp(), (-to_vertex / 2).exp()], 1)


def bearings(cells: Tensor, first: Tensor, before: Tensor, last: Tensor, side: int) -> Tensor:
    """K×cells×11: where each cell lies, seen from the vertices so far.

    Two layers of 3×3 convolutions see only 5 cells, and a wall is often as long as the grid. The first three channels
    are the one-hot maps of the vertices, shared between the four nearest cells.
    """
    marks = (1 - (cells[:, None] - torch.stack([first, before, last], 1)[:, None]).abs()).clamp(min=0).prod(-1)
    here, first, before, last = (
        torch.view_as_complex(points.contiguous()) / (side / 2) - (1 + 1j)
        for points in (cells, first[:, None], before[:, None], last[:, None])
    )
    ahead = here - last
    turn = ahead.sgn() * (last - before).sgn().conj()
    swept, to_go = here.sgn() * last.sgn().conj(), first.sgn() * here.sgn().conj()
    parts = [ahead.abs(), (here - first).abs(), turn.real, turn.imag, swept.real, swept.imag, to_go.real, to_go.imag]
    return torch.cat([marks, torch.stack(parts, -1)], -1)
