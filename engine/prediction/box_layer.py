"""The boxes that the user gives a PolygonRNN."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

import imagery
from engine.prediction.ledger import fingerprint
from engine.scoring.layers import to_pixels
from imagery import DataError, Grid, read_features, read_vectors


class BoxLayer:
    """Any polygons will do: each stands for its bounds in the scene's pixels. `names` go with the objects' labels."""

    def __init__(self, path: str | Path, trained_on: Sequence[str]) -> None:
        self.path = path
        default_class = trained_on[0] if len(trained_on) == 1 else "object"
        features = read_features(path, optional_fields=("class", "score"))
        classes = features.columns.get("class", [None] * len(features.wkb))
        texts = [default_class if value is None or value != value else _as_text(value) for value in classes]
        labels = {text: label for label, text in enumerate(dict.fromkeys(texts), 1)}
        self.names, self._labels = ["", *labels], np.array([labels[text] for text in texts], int)
        try:
            self._scores = np.array(features.columns.get("score", np.ones(len(texts))), np.float64)
        except (TypeError, ValueError):
            raise DataError(f"{path}: the field 'score' must hold numbers") from None
        self.key = fingerprint(features.wkb.tolist(), features.crs, texts, self._scores.tobytes())
        self._indexed: dict[CRS | None, tuple[shapely.STRtree, np.ndarray]] = {}

    def on(self, grid: Grid) -> "imagery.Objects":
        """The boxes that touch a grid, in its pixels."""
        if grid.crs not in self._indexed:
            vectors = read_vectors(self.path, grid.crs)
            self._indexed[grid.crs] = shapely.STRtree(vectors.polygons), vectors.features
        tree, features = self._indexed[grid.crs]
        near = np.sort(tree.query(grid.footprint()))
        polygons = to_pixels(tree.geometries[near], grid)
        return imagery.Objects.of(polygons, self._labels[features[near]], self._scores[features[near]])


def _as_text(value: object) -> str:
    """A column of whole numbers is read as floats if it has gaps."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
