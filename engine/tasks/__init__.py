"""What each kind of problem does with a batch."""

from .classification import ClassificationTask
from .images import ImageTask
from .segmentation import FrameFieldTask, SegmentationTask

__all__ = ["ClassificationTask", "FrameFieldTask", "ImageTask", "SegmentationTask"]
