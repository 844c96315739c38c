"""Networks, and what is done to any of them: freezing, a new head, starting weights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .classifier import Classifier, fit_head
from .frame_field import FrameFieldModel
from .freezing import encoder_parameters, find_encoder, set_encoder_trainable
from .object_model import ObjectModel
from .segformer import Segformer
from .shortcuts import remove_shortcuts, speed_up
from .weights import LoadReport, load_matching_weights

if TYPE_CHECKING:
    from .detector import Detector
    from .polygon_rnn import ModPolyMapper, PolygonRNN
    from .timm_detectors import FCOS, FasterRCNN, MaskRCNN, RetinaNet

__all__ = [
    "FCOS",
    "Classifier",
    "Detector",
    "FasterRCNN",
    "FrameFieldModel",
    "LoadReport",
    "MaskRCNN",
    "ModPolyMapper",
    "ObjectModel",
    "PolygonRNN",
    "RetinaNet",
    "Segformer",
    "encoder_parameters",
    "find_encoder",
    "fit_head",
    "load_matching_weights",
    "remove_shortcuts",
    "set_encoder_trainable",
    "speed_up",
]


def __getattr__(name: str) -> Any:
    """The object models import timm and torchvision, which takes seconds, so they wait until they are asked for."""
    for module in ("detector", "timm_detectors", "polygon_rnn") if name in __all__ else ():
        if found := getattr(import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
