"""PolygonRNN (Castrejón et al., 2017), and ModPolyMapper, which puts it on a detector's backbone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import Conv2dNormActivation, roi_align

from .detector import Encoded
from .object_model import Instances, ObjectModel
from .polygon_head import PolygonHead
from .pyramid import Stages
from .rings import grown, to_grid, to_pixels
from .timm_detectors import FasterRCNN

# From K×5 regions (the image's number, then a box) to their features on the grid.
Reader = Callable[[Tensor], Tensor]
_CELLS_DECODED_AT_ONCE = 2**17


class Outliner(nn.Module):
    """Puts a `PolygonHead` on the boxes of a batch."""

    def __init__(self, head: PolygonHead, objects_per_batch: int, box_jitter: float) -> None:
        super().__init__()
        if objects_per_batch < 1 or not 0 <= box_jitter < 0.5:
            raise ValueError("objects_per_batch must be 1 or more, and box_jitter from 0 to 0.5 of a box")
        self.head, self.objects_per_batch, self.box_jitter = head, objects_per_batch, box_jitter

    def losses(self, read: Reader, targets: Sequence[Instances]) -> dict[str, Tensor]:
        numbers, boxes = _numbered([each["boxes"] for each in targets])
        rings, counts = (torch.cat([each[key] for each in targets]) for key in ("rings", "vertex_counts"))
        chosen = torch.randperm(len(boxes), device=boxes.device)[: self.objects_per_batch]
        chosen = chosen[counts[chosen].argsort(descending=True, stable=True)]
        boxes = boxes[chosen]
        if self.training:  # A detector's boxes, or a user's, don't fit as the true ones do.
            sizes = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
            boxes = boxes + sizes * self.box_jitter * (torch.rand_like(boxes) - torch.rand_like(boxes))
        frames = grown(boxes)
        features = read(torch.cat([numbers[chosen], frames], 1))
        return self.head.losses(features, to_grid(rings[chosen], frames, self.head.grid_size), counts[chosen])

    def forward(self, read: Reader, found: Sequence[Instances]) -> list[Instances]:
        """The objects with their rings. Those of all images are decoded together, as many as memory allows."""
        numbers, boxes = _numbered([each["boxes"] for each in found])
        frames, side = grown(boxes), self.head.grid_size
        parts = [
            self.head(read(part)) for part in torch.cat([numbers, frames], 1).split(_CELLS_DECODED_AT_ONCE // side**2)
        ]
        rings, counts = map(torch.cat, zip(*parts, strict=True))
        sizes = [len(each["boxes"]) for each in found]
        outlines = zip(found, to_pixels(rings, frames, side).split(sizes), counts.split(sizes), strict=True)
        return [each | {"rings": rings, "vertex_counts": counts} for each, rings, counts in outlines]


def _numbered(boxes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    numbers = [each.new_full((len(each), 1), number) for number, each in enumerate(boxes)]
    return torch.cat(numbers), torch.cat(list(boxes))


class PolygonRNN(ObjectModel):
    """Outlines the object in each box, from a crop around it.

    Args:
        backbone: a timm network. Its features at strides 2 to 16 are brought to the grid and fused to `channels`.
        crop_size, grid_size: the sides that a box, grown by a tenth, is resized to and that vertices are chosen on.
        hidden_channels: of each ConvLSTM layer.
        objects_per_batch: how many of a batch's objects are drawn to learn from, which bounds a step's memory.
        box_jitter: how far the sides of a training box may move, as a share of the box.
    """

    kind = "polygon_rnn"

    def __init__(
        self,
        backbone: str = "resnet18",
        in_channels: int = 3,
        pretrained: bool = True,
        crop_size: int = 224,
        grid_size: int = 28,
        channels: int = 128,
        hidden_channels: Sequence[int] = (32, 16),
        max_vertices: int = 60,
        objects_per_batch: int = 32,
        box_jitter: float = 0.1,
    ) -> None:
        super().__init__()
        self.crop_size = crop_size
        self.encoder = Stages(backbone, in_channels, pretrained, (2, 4, 8, 16))
        width = max(channels // 2, 1)
        self.narrow = nn.ModuleList(Conv2dNormActivation(each, width, 1) for each in self.encoder.channels)
        head = PolygonHead(width * len(self.narrow), channels, hidden_channels, grid_size, max_vertices)
        self.outliner = Outliner(head, objects_per_batch, box_jitter)

    def losses(self, encoded: Tensor, targets: Sequence[Instances]) -> dict[str, Tensor]:
        return self.outliner.losses(self._reader(encoded), targets)

    def find(self, encoded: Tensor, boxes: Sequence[Tensor] | None, min_score: float) -> list[Instances]:
        if boxes is None:
            raise ValueError("A PolygonRNN doesn't detect objects: give it the boxes to outline.")
        given = [{"boxes": b, "labels": b.new_ones(len(b)).long(), "scores": b.new_ones(len(b))} for b in boxes]
        return self.outliner(self._reader(encoded), given)

    def _reader(self, image: Tensor) -> Reader:
        side, image = self.outliner.head.grid_size, image.contiguous()

        def read(regions: Tensor) -> Tensor:
            crops = roi_align(image, regions, self.crop_size, aligned=True)
            stages = self.encoder(crops.contiguous(memory_format=torch.channels_last))
            levels = []
            for narrow, stage in zip(self.narrow, stages, strict=True):
                level = narrow(F.adaptive_avg_pool2d(stage, side) if stage.shape[-1] > side else stage)
                levels.append(F.interpolate(level, side, mode="bilinear") if level.shape[-1] < side else level)
            return torch.cat(levels, 1)

        return read


class ModPolyMapper(FasterRCNN):
    """Faster R-CNN and a PolygonRNN head on one feature pyramid, trained together.

    `polygon_channels` is `PolygonRNN`'s `channels`. The other arguments are its and `FasterRCNN`'s.
    """

    kind = "polymapper"

    def __init__(
        self,
        backbone: str = "resnet18",
        num_classes: int = 2,
        in_channels: int = 3,
        pretrained: bool = True,
        *,
        grid_size: int = 28,
        polygon_channels: int = 64,
        hidden_channels: Sequence[int] = (32, 16),
        max_vertices: int = 60,
        objects_per_batch: int = 32,
        box_jitter: float = 0.15,
        **options: Any,
    ) -> None:
        super().__init__(backbone, num_classes, in_channels, pretrained, **options)
        head = PolygonHead(self.pyramid.out_channels, polygon_channels, hidden_channels, grid_size, max_vertices)
        self.outliner = Outliner(head, objects_per_batch, box_jitter)

    def losses(self, encoded: Encoded, targets: Sequence[Instances]) -> dict[str, Tensor]:
        return super().losses(encoded, targets) | self.outliner.losses(self._reader(encoded), targets)

    def find(self, encoded: Encoded, boxes: Sequence[Tensor] | None, min_score: float) -> list[Instances]:
        return self.outliner(self._reader(encoded), super().find(encoded, None, min_score))

    def _reader(self, encoded: Encoded) -> Reader:
        finest = encoded.features["0"].contiguous()
        scale = finest.shape[-1] / encoded.image.shape[-1]
        return lambda regions: roi_align(finest, regions, self.outliner.head.grid_size, scale, aligned=True)
