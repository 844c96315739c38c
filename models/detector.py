"""Any of torchvision's detectors, made fit for scenes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from torchvision.models import detection
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import FrozenBatchNorm2d, clip_boxes_to_image

from .object_model import Instances, ObjectModel

_SIZE_MULTIPLE = 32
_LEAST_PROPOSALS = 1000
_LEAST_OBJECTNESS = 0.02


class Encoded(NamedTuple):
    image: Tensor
    features: dict[str, Tensor]
    size: tuple[int, int]  # The height and width before padding.


class Detector(ObjectModel):
    """Takes over a torchvision detector. Images are not resized or normalised again, and no count limits the objects.

    Args:
        num_classes: with the background. The last layers are replaced if they give another number.
    """

    kind = "detection"
    # torchvision keeps 100 objects an image. Here that limit, and the one on proposals, grow with the image's area.
    pixels_per_proposal = 64

    def __init__(self, network: nn.Module, num_classes: int | None = None) -> None:
        super().__init__()
        if not isinstance(network, GeneralizedRCNN | detection.RetinaNet | detection.FCOS | detection.ssd.SSD):
            raise ValueError(f"{type(network).__name__} is not one of torchvision's detectors.")
        heads: Any = network
        backbone = _with_plain_batch_norm(heads.backbone)
        self.encoder: nn.Module = getattr(backbone, "body", backbone)
        self.pyramid: Any = getattr(backbone, "fpn", nn.Identity())
        heads.backbone, heads.transform = nn.Identity(), _AsGiven()
        self.heads: Any = heads
        self._two_stage = isinstance(network, GeneralizedRCNN)
        if self.has_masks:
            self.kind = "instances"
        if num_classes is not None and num_classes != self.num_classes:
            self.renew_head(num_classes)
        # torchvision decodes boxes in the type of these outputs, and bfloat16 can't count pixels beyond 256.
        for module in (heads.rpn.head, heads.roi_heads) if self._two_stage else (heads.head,):
            getattr(module, "box_predictor", module).register_forward_hook(_in_float32)

    @property
    def has_masks(self) -> bool:
        return self._two_stage and self.heads.roi_heads.has_mask()

    @property
    def num_classes(self) -> int:
        if self._two_stage:
            return self.heads.roi_heads.box_predictor.cls_score.out_features
        head = self.heads.head.classification_head
        return getattr(head, "num_classes", None) or head.num_columns

    def renew_head(self, num_classes: int | None = None) -> None:
        num_classes = num_classes or self.num_classes
        if self._two_stage:
            roi = self.heads.roi_heads
            predictor, width = roi.box_predictor, roi.box_predictor.cls_score.in_features
            predictor.cls_score, predictor.bbox_pred = nn.Linear(width, num_classes), nn.Linear(width, 4 * num_classes)
            if self.has_masks:
                roi.mask_predictor.mask_fcn_logits = _with_outputs(roi.mask_predictor.mask_fcn_logits, num_classes)
            return
        head, before = self.heads.head.classification_head, self.num_classes
        if isinstance(self.heads, detection.ssd.SSD):
            head.num_columns = num_classes
            for name, layer in list(head.named_modules()):
                if isinstance(layer, nn.Conv2d) and layer.groups == 1:
                    head.set_submodule(name, _with_outputs(layer, layer.out_channels // before * num_classes))
        else:
            head.num_classes, head.cls_logits = (
                num_classes,
                _with_outputs(head.cls_logits, head.num_anchors * num_classes),
            )
            nn.init.constant_(head.cls_logits.bias, -math.log(99))  # The focal loss starts from 1% objects.

    def encode(self, image: Tensor) -> Encoded:
        height, width = image.shape[-2:]
        if height % _SIZE_MULTIPLE or width % _SIZE_MULTIPLE:
            image = F.pad(image, (0, -width % _SIZE_MULTIPLE, 0, -height % _SIZE_MULTIPLE))
        features = self.pyramid(self.encoder(image))
        features = {"0": features} if isinstance(features, Tensor) else features
        # Anchors take the features' type.
        return Encoded(image, {name: level.float() for name, level in features.items()}, (height, width))

    def losses(self, encoded: Encoded, targets: Sequence[Instances]) -> dict[str, Tensor]:
        with self._running(encoded, training=True):
            terms = self.heads(encoded.image, list(targets))
        return {name.removeprefix("loss_"): term for name, term in terms.items()}

    def find(self, encoded: Encoded, boxes: Sequence[Tensor] | None, min_score: float) -> list[Instances]:
        most = max(encoded.image[0, 0].numel() // self.pixels_per_proposal, _LEAST_PROPOSALS)
        last_stage = self.heads.roi_heads if self._two_stage else self.heads
        last_stage.score_thresh, last_stage.detections_per_img, last_stage.topk_candidates = min_score, most, 2 * most
        if self._two_stage:
            self.heads.rpn._pre_nms_top_n["testing"], self.heads.rpn._post_nms_top_n["testing"] = 2 * most, most
        with self._running(encoded, training=False):
            found = self.heads(encoded.image)
        return [_on_the_image(each, *encoded.size) for each in found]

    @contextmanager
    def _running(self, encoded: Encoded, training: bool) -> Iterator[None]:
        """Hand the heads the features, and choose between losses and detections. BatchNorm stays in its own mode."""
        switches = [self.heads, *([self.heads.rpn, self.heads.roi_heads] if self._two_stage else [])]
        for module in switches:
            module.training = training
        if self._two_stage:
            self.heads.rpn.score_thresh = 0.0 if training else _LEAST_OBJECTNESS
        try:
            with self.heads.backbone.register_forward_hook(lambda *_: encoded.features):
                yield
        finally:
            for module in switches:
                module.training = self.training


class _AsGiven(nn.Module):
    """Stands in for torchvision's resizing and normalising, and leaves each mask at the size of its box."""

    def forward(self, images: Tensor, targets: Any) -> tuple[ImageList, Any]:
        return ImageList(images, [(images.shape[2], images.shape[3])] * len(images)), targets

    def postprocess(self, detections: Any, *sizes: Any) -> Any:
        return detections


def _on_the_image(found: Instances, height: int, width: int) -> Instances:
    """Drop what lies in the padding, and the background class, for which one-stage detectors have an unused output."""
    boxes = found["boxes"]
    kept = (found["labels"] > 0) & (boxes[:, 0] + boxes[:, 2] < 2 * width) & (boxes[:, 1] + boxes[:, 3] < 2 * height)
    if "masks" not in found:  # A mask fills its box, so it would be squeezed.
        found["boxes"] = clip_boxes_to_image(boxes, (height, width))
    return {key: value[kept & (boxes[:, 2:] > boxes[:, :2]).all(1)] for key, value in found.items()}


def _in_float32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.float, outputs)


def _with_outputs(layer: Any, outputs: int) -> nn.Conv2d:
    renewed = nn.Conv2d(layer.in_channels, outputs, layer.kernel_size, padding=layer.padding)
    nn.init.normal_(renewed.weight, std=0.01)
    return renewed


def _with_plain_batch_norm(backbone: nn.Module) -> nn.Module:
    """torchvision uses another class of norm with pretrained weights than without, but a checkpoint must fit both."""
    for name, frozen in list(backbone.named_modules()):
        if isinstance(frozen, FrozenBatchNorm2d):
            norm = nn.BatchNorm2d(len(frozen.weight)).requires_grad_(False).eval()
            norm.load_state_dict(frozen.state_dict(), strict=False)
            backbone.set_submodule(name, norm)
    return backbone
