"""Predicting a scene, as the side-by-side table times it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp

from engine.bundle import Bundle
from engine.card import Card
from engine.prediction import Predictor
from engine.prediction.conversion import Converter
from engine.prediction.network import onnx_network
from imagery import Preprocessing
from models import FrameFieldModel


def predictor_for(raster: str | Path) -> Predictor:
    """A frame-field U-Net on ResNet-18 with random weights, run as `engine.predict` runs a checkpoint on the CPU."""
    model = FrameFieldModel(smp.Unet("tu-resnet18", encoder_weights=None)).eval()
    card = Card("frame_field", {}, Preprocessing.measure([raster]).to_dict(), ["background", "building"], [0, 1], 256)
    return Predictor(onnx_network(Converter(Bundle(model, card)).onnx(), "the model"))


def predict(raster: str | Path) -> Callable[[], np.ndarray]:
    """Read the scene, run the network with the default windows, and blend its seven maps."""
    predictor = predictor_for(raster)
    return lambda: predictor.maps(raster)
