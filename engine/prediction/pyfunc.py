"""The loader that MLflow calls for a model that `MLFlowLogger` has logged. Logged models name this module: keep it."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from engine.prediction.predictor import Predictor


class LoggedModel:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def predict(self, model_input: np.ndarray, params: dict[str, Any] | None = None) -> Any:
        """Label values for raw (N×)C×H×W pixels or, with the parameter `maps`, the probabilities.

        An object model gives a record for each object, in pixels. A PolygonRNN can't be given its boxes here.
        """
        if self.predictor.gives_objects:
            return self._records(np.asanyarray(model_input))
        predict = self.predictor.maps if (params or {}).get("maps") else self.predictor.labels
        images = np.asanyarray(model_input)
        return np.stack([predict(image) for image in images]) if images.ndim == 4 else predict(images)

    def _records(self, images: np.ndarray) -> list[dict[str, Any]]:
        names = self.predictor.network.card.class_names
        return [
            {"image": index, "class": names[label], "score": float(score), "polygon": polygon.wkt}
            for index, found in enumerate(map(self.predictor.objects, images if images.ndim == 4 else [images]))
            for label, score, polygon in zip(found.labels, found.scores, found.polygons, strict=True)
        ]


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> LoggedModel:
    """`model_config` holds a Predictor's settings."""
    settings = dict(model_config or {})
    # Whoever made the model wrote that config too, so it can't vouch for the model.
    settings["trust"] = os.environ.get("MANSARD_TRUST") == "1"
    return LoggedModel(Predictor(Path(path), **settings))
