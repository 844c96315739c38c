"""Networks, and what is done to any of them: freezing, a new head, starting weights."""

from .classifier import Classifier, fit_head
from .frame_field import FrameFieldModel
from .freezing import encoder_parameters, find_encoder, set_encoder_trainable
from .segformer import Segformer
from .weights import LoadReport, load_matching_weights

__all__ = [
    "Classifier",
    "FrameFieldModel",
    "LoadReport",
    "Segformer",
    "encoder_parameters",
    "find_encoder",
    "fit_head",
    "load_matching_weights",
    "set_encoder_trainable",
]
