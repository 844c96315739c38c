"""The recurrent part of PolygonRNN: from an object's features on a grid to its vertices, one after another."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import Conv2dNormActivation

from .rings import bearings, cell_centres, drawn, from_any_start

Memory = list[tuple[Tensor, Tensor]]
_CLUES = 11 + 3  # `bearings`, and what lies along the way to each cell.
_STOPS_ON_THE_WAY = 6
_SAME_VERTEX = 0.5  # In cells.
_SPREAD = 0.8  # In cells: how far a target is smoothed, and how far the vertices that are fed back are shaken.


class PolygonHead(nn.Module):
    """Two ConvLSTM layers give the next cell or the end token. A map of corners gives the first vertex."""

    cells: Tensor
    stops: Tensor

    def __init__(
        self, in_channels: int, channels: int, hidden_channels: Sequence[int], grid_size: int, max_vertices: int
    ) -> None:
        super().__init__()
        if grid_size < 4 or max_vertices < 3:
            raise ValueError(f"grid_size must be 4 or more and max_vertices 3 or more, not {grid_size}, {max_vertices}")
        self.grid_size, self.max_vertices = grid_size, max_vertices
        self.hidden_channels = list(hidden_channels)
        self.register_buffer("cells", cell_centres(grid_size), persistent=False)
        self.register_buffer("stops", (torch.arange(_STOPS_ON_THE_WAY) + 0.5) / _STOPS_ON_THE_WAY, persistent=False)
        self.fuse = nn.Sequential(
            Conv2dNormActivation(in_channels + 2, channels, 1),
            Conv2dNormActivation(channels, channels, 3, dilation=2),
            Conv2dNormActivation(channels, channels, 3),
        )
        self.maps = nn.Conv2d(channels, 3, 1)
        # The features are the same at every step, so their share of the first layer's gates is worked out once.
        self.context = nn.Conv2d(channels, 4 * hidden_channels[0], 1, bias=False)
        self.clues = nn.Linear(_CLUES, hidden_channels[0])
        inputs = [hidden_channels[0], *hidden_channels[:-1]]
        self.layers = nn.ModuleList(
            nn.Conv2d(given + own, 4 * own, 3, padding=1) for given, own in zip(inputs, hidden_channels, strict=True)
        )
        self.choose = nn.Sequential(
            nn.Linear(sum(hidden_channels) + _CLUES + 3, 32), nn.ReLU(inplace=True), nn.Linear(32, 2)
        )

    def losses(self, features: Tensor, rings: Tensor, counts: Tensor) -> dict[str, Tensor]:
        """Teacher-forced. `rings` is K×V×2 on the grid, padded beyond `counts`, with the longest first."""
        context, map_logits = self._look(features)
        if not len(rings):
            return {"vertices": context.sum().float(), "outline_maps": map_logits.sum()}
        rings = from_any_start(rings, counts)
        fed = rings + torch.randn_like(rings) * (_SPREAD / 2 * self.training)
        maps, memory, total = map_logits.detach().sigmoid(), self._blank_memory(context), rings.new_zeros(())
        lengths = counts.tolist()
        for step in range(lengths[0]):
            # Rings that have ended drop out, so that padding costs nothing.
            live = sum(length > step for length in lengths)
            first, before, last = fed[:live, 0], fed[:live, max(step - 1, 0)], fed[:live, step]
            memory = [(hidden[:live], cell[:live]) for hidden, cell in memory]
            logits, memory = self._advance(context[:live], maps[:live], memory, first, before, last)
            ends = (counts[:live] == step + 1)[:, None]
            near = (-(self.cells - rings[:live, step + 1, None]).square().sum(-1) / (2 * _SPREAD**2)).softmax(1)
            total = total + F.cross_entropy(logits, torch.cat([near * ~ends, ends], 1), reduction="sum")
        map_loss = F.binary_cross_entropy_with_logits(map_logits.flatten(2), drawn(rings, self.cells))
        return {"vertices": total / sum(lengths), "outline_maps": 6 * map_loss}

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Decode all objects at once: K×max_vertices×2 positions on the grid, and how many of each count."""
        context, map_logits = self._look(features)
        maps, memory = map_logits.sigmoid(), self._blank_memory(context)
        rings = maps.new_zeros(len(maps), self.max_vertices, 2)
        counts = torch.full((len(maps),), self.max_vertices, device=maps.device)
        live = torch.arange(len(maps), device=maps.device)
        rings[:, 0] = self._peak(maps[:, 2].flatten(1).square())
        for step in range(self.max_vertices - 1):
            if not len(live):
                break
            first, before, last = rings[live, 0], rings[live, max(step - 1, 0)], rings[live, step]
            logits, memory = self._advance(context, maps, memory, first, before, last)
            rings[live, step + 1] = self._peak(logits[:, :-1].softmax(1))
            # A vertex's probability is spread over several cells, so the end token must beat them all together.
            ended = logits[:, -1] > logits[:, :-1].logsumexp(1)
            # A ring that comes back to one of its vertices would go round until the limit.
            ended |= ((rings[live, :step] - rings[live, step + 1, None]).norm(dim=-1) < _SAME_VERTEX).any(1)
            if step >= 2 and ended.any():
                counts[live[ended]] = step + 1
                live, context, maps = live[~ended], context[~ended], maps[~ended]
                memory = [(hidden[~ended], cell[~ended]) for hidden, cell in memory]
        return rings, counts

    def _look(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The features' share of the gates, and the logits of the interior, edge and vertex maps."""
        places = self._as_grid(self.cells[None] / (self.grid_size / 2) - 1).expand(len(features), -1, -1, -1)
        fused = self.fuse(torch.cat([features, places], 1).contiguous(memory_format=torch.channels_last))
        return self.context(fused), self.maps(fused).float()

    def _blank_memory(self, context: Tensor) -> Memory:
        blanks = (self._as_grid(context.new_zeros(len(context), len(self.cells), n)) for n in self.hidden_channels)
        return [(blank, blank) for blank in blanks]

    def _advance(
        self, context: Tensor, maps: Tensor, memory: Memory, first: Tensor, before: Tensor, last: Tensor
    ) -> tuple[Tensor, Memory]:
        """The logits of every cell and then of the end token."""
        clues = torch.cat([bearings(self.cells, first, before, last, self.grid_size), self._on_the_way(maps, last)], -1)
        given, remembered = self._as_grid(self.clues(clues).relu()), Memory()
        for layer, (hidden, cell) in zip(self.layers, memory, strict=True):
            gates = layer(torch.cat([given, hidden], 1))
            # tanh(x) = 2 sigmoid(2x) − 1, so one pass over all four gates serves.
            write, keep, show, news = (gates if remembered else gates + context).sigmoid().chunk(4, 1)
            cell = torch.addcmul(keep * cell, write, 2 * news - 1)
            given = show * cell.tanh()
            remembered.append((given, cell))
        seen = [each.flatten(2).mT for each in (maps, *(hidden for hidden, _ in remembered))]
        vertex, closing = self.choose(torch.cat([clues, *seen], -1)).float().unbind(-1)
        # To end is to go back to the first vertex, so that is where the end token is read.
        return torch.cat([vertex, (closing * clues[..., 0]).sum(1, keepdim=True)], 1), remembered

    def _on_the_way(self, maps: Tensor, last: Tensor) -> Tensor:
        """K×cells×3: the maps' means along the line from the last vertex to each cell. A wall runs along an edge."""
        points = torch.lerp(last[:, None, None], self.cells, self.stops[:, None, None])
        return F.grid_sample(maps, points / (self.grid_size / 2) - 1, align_corners=False).mean(2).mT

    def _peak(self, weights: Tensor) -> Tensor:
        """The centre of mass of the heaviest spot, which is finer than a cell."""
        spots = F.avg_pool2d(weights.unflatten(1, (1, self.grid_size, self.grid_size)), 3, 1, 1).flatten(1)
        centre = self.cells[(spots + weights / 9).argmax(1)]
        near = (weights + 1e-12) * ((self.cells - centre[:, None]).abs().amax(-1) <= 2)
        return (near[..., None] * self.cells).sum(1) / near.sum(1, keepdim=True)

    def _as_grid(self, values: Tensor) -> Tensor:
        """From K×cells×C to K×C×side×side, with no copy."""
        return values.unflatten(1, (self.grid_size, self.grid_size)).permute(0, 3, 1, 2)
