"""torchvision's detectors on any timm backbone, with any number of bands and with anchors for small objects."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

from .detector import Detector
from .pyramid import Pyramid, Stages


class _Backbone(nn.Module):
    """In the form of torchvision's own, whose two parts `Detector` takes out."""

    def __init__(self, body: Stages, channels: int) -> None:
        super().__init__()
        self.body, self.fpn, self.out_channels = body, Pyramid(body.channels, channels), channels


class TimmDetector(Detector):
    """Further keywords go to torchvision's class of the same name, such as `box_batch_size_per_image`.

    Args:
        backbone: a timm network that has features at the `strides`.
        num_classes: with the background.
        channels: the width of the feature pyramid, and so of the heads.
        anchor_sizes: in pixels, a list for each stride. By default from 3 strides up, so from 12 px.
        aspect_ratios: the anchors' heights over their widths.
    """

    def __init__(
        self,
        backbone: str = "resnet18",
        num_classes: int = 2,
        in_channels: int = 3,
        pretrained: bool = True,
        strides: Sequence[int] = (4, 8, 16, 32),
        channels: int = 128,
        anchor_sizes: Sequence[Sequence[float]] | None = None,
        aspect_ratios: Sequence[float] = (0.5, 1.0, 2.0),
        **options: Any,
    ) -> None:
        body = Stages(backbone, in_channels, pretrained, strides)
        if body.strides != list(strides):
            raise ValueError(f"strides: of {list(strides)}, {backbone} has only {body.strides}, in this order.")
        sizes = anchor_sizes or [(3 * stride, 3 * 2**0.5 * stride) for stride in strides]
        if len(sizes) != len(strides) or any(not isinstance(s, Sequence) or len(s) != len(sizes[0]) for s in sizes):
            raise ValueError(f"anchor_sizes needs {len(strides)} lists of one length, one for each stride, not {sizes}")
        anchors = AnchorGenerator(tuple(map(tuple, sizes)), (tuple(aspect_ratios),) * len(sizes))
        super().__init__(self._network(_Backbone(body, channels), num_classes, anchors, options))

    @staticmethod
    def _network(backbone: _Backbone, classes: int, anchors: AnchorGenerator, options: dict[str, Any]) -> nn.Module:
        raise NotImplementedError


class FasterRCNN(TimmDetector):
    @staticmethod
    def _network(backbone: _Backbone, classes: int, anchors: AnchorGenerator, options: dict[str, Any]) -> nn.Module:
        return _build(detection.FasterRCNN, backbone, _box_stage(backbone, classes, anchors), options)


class MaskRCNN(TimmDetector):
    kind = "instances"

    @staticmethod
    def _network(backbone: _Backbone, classes: int, anchors: AnchorGenerator, options: dict[str, Any]) -> nn.Module:
        width = backbone.out_channels
        parts = _box_stage(backbone, classes, anchors) | {
            "mask_roi_pool": _pooler(backbone, 14),
            "mask_head": MaskRCNNHeads(width, [width // 2] * 3, 1),
            "mask_predictor": MaskRCNNPredictor(width // 2, width // 2, classes),
        }
        return _build(detection.MaskRCNN, backbone, parts, options)


class RetinaNet(TimmDetector):
    @staticmethod
    def _network(backbone: _Backbone, classes: int, anchors: AnchorGenerator, options: dict[str, Any]) -> nn.Module:
        return _build(detection.RetinaNet, backbone, {"num_classes": classes, "anchor_generator": anchors}, options)


class FCOS(TimmDetector):
    """It has no anchors, so `anchor_sizes` and `aspect_ratios` have no effect. `channels` is a multiple of 32."""

    @staticmethod
    def _network(backbone: _Backbone, classes: int, anchors: AnchorGenerator, options: dict[str, Any]) -> nn.Module:
        strides = backbone.body.strides
        points = AnchorGenerator(tuple((stride,) for stride in strides), ((1.0,),) * len(strides))
        return _build(detection.FCOS, backbone, {"num_classes": classes, "anchor_generator": points}, options)


def _box_stage(backbone: _Backbone, classes: int, anchors: AnchorGenerator) -> dict[str, Any]:
    width = backbone.out_channels
    return {
        "rpn_anchor_generator": anchors,
        "box_roi_pool": _pooler(backbone, 7),
        "box_head": TwoMLPHead(width * 7 * 7, 4 * width),
        "box_predictor": FastRCNNPredictor(4 * width, classes),
        # Small objects fit few anchors well, and scenes are crowded with them.
        "rpn_fg_iou_thresh": 0.6,
        "box_positive_fraction": 0.5,
        "box_batch_size_per_image": 128,
        "rpn_pre_nms_top_n_train": 500,
        "rpn_post_nms_top_n_train": 500,
    }


def _pooler(backbone: _Backbone, size: int) -> MultiScaleRoIAlign:
    levels = [str(level) for level in range(len(backbone.body.strides))]
    # An object of 56 px is read at stride 8, where it spans the 7 cells that are pooled.
    return MultiScaleRoIAlign(levels, size, sampling_ratio=1, canonical_scale=56, canonical_level=3)


def _build(kind: type[nn.Module], backbone: _Backbone, parts: dict[str, Any], options: dict[str, Any]) -> nn.Module:
    # torchvision drops keywords that it doesn't know, and `Detector` overrides its resizing and its limits.
    unused = (
        "_size",
        "image_",
        "score_thresh",
        "detections_per_img",
        "_test",
        "topk",
        "backbone",
        "num_classes",
        "kwargs",
    )
    known = [
        name
        for name in inspect.signature(kind).parameters
        if "batch_size" in name or not any(u in name for u in unused)
    ]
    if unknown := sorted(options.keys() - set(known)):
        raise ValueError(f"there is no argument {', '.join(unknown)}. Of torchvision's, it takes {', '.join(known)}.")
    return kind(backbone, **parts | options)
