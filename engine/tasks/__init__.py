"""What each kind of problem does with a batch."""

from .classification import ClassificationTask
from .images import ImageTask
from .objects import OBJECT_TASKS, DetectionTask, InstanceTask, ObjectTask, PolygonRNNTask, PolyMapperTask
from .segmentation import FrameFieldTask, SegmentationTask

__all__ = [
    "OBJECT_TASKS",
    "ClassificationTask",
    "DetectionTask",
    "FrameFieldTask",
    "ImageTask",
    "InstanceTask",
    "ObjectTask",
    "PolyMapperTask",
    "PolygonRNNTask",
    "SegmentationTask",
]
