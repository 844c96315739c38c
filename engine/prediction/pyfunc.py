"""The loader that MLflow calls for a model that `MLFlowLogger` has logged. Logged models name this module: keep it."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from engine.prediction.predictor import Predictor


class LoggedModel:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def predict(self, model_input: np.ndarray, params: dict[str, Any] | None = None) -> np.ndarray:
        """Label values for raw (N×)C×H×W pixels or, with the parameter `maps`, the probabilities."""
        predict = self.predictor.maps if (params or {}).get("maps") else self.predictor.labels
        images = np.asanyarray(model_input)
        return np.stack([predict(image) for image in images]) if images.ndim == 4 else predict(images)


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> LoggedModel:
    """`model_config` holds a Predictor's settings."""
    settings = dict(model_config or {})
    # Whoever made the model wrote that config too, so it can't vouch for the model.
    settings["trust"] = os.environ.get("MANSARD_TRUST") == "1"
    return LoggedModel(Predictor(Path(path), **settings))
