"""Losses for segmentation, frame fields and classification. Each is plain tensor code that `MultiLoss` can fuse."""

from .base import Loss
from .builders import frame_field_loss, segmentation_loss, weighted_frame_field_loss
from .coupling import ComputeSegGrads, SegCrossfieldLoss, SegEdgeInteriorLoss
from .crossfield import CrossfieldAlign90Loss, CrossfieldAlignLoss, CrossfieldSmoothLoss
from .focal import FocalLoss
from .fusion import can_compile
from .mixup import mix_batch
from .multi import MultiLoss, as_multiloss
from .segmentation import SegLoss
from .weights import ComputeSegLossWeights, class_weights
from .wrapper import LossWrapper

__all__ = [
    "ComputeSegGrads",
    "ComputeSegLossWeights",
    "CrossfieldAlign90Loss",
    "CrossfieldAlignLoss",
    "CrossfieldSmoothLoss",
    "FocalLoss",
    "Loss",
    "LossWrapper",
    "MultiLoss",
    "SegCrossfieldLoss",
    "SegEdgeInteriorLoss",
    "SegLoss",
    "as_multiloss",
    "can_compile",
    "class_weights",
    "frame_field_loss",
    "mix_batch",
    "segmentation_loss",
    "weighted_frame_field_loss",
]
