"""A checkpoint's object model as a Network. PyTorch runs it: the number of its answers depends on the pixels."""

import numpy as np
import torch

from engine.bundle import Bundle
from engine.prediction.network import Network
from imagery import Objects
from models import speed_up

WINDOW = 1024


def object_network(bundle: Bundle, device: str) -> Network:
    """Its `run` takes the images, the least score, and a PolygonRNN's boxes. It gives an `Objects` for each image."""
    if not all(weights.isfinite().all() for weights in bundle.model.parameters()):
        raise ValueError("the model's weights hold inf or NaN, so it would find nothing")
    speed_up(bundle.model).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def run(images: np.ndarray, min_score: float, boxes: list[np.ndarray] | None = None) -> list[Objects]:
        # TF32 would make a GPU's results differ from the CPU's.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return bundle.find(torch.from_numpy(images).to(device), boxes, min_score)

    card = bundle.card
    return Network(run, card, card.class_names, max(WINDOW, card.crop_size or 0), f"PyTorch on {device}")
