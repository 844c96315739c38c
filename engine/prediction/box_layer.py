"""The boxes that the user gives a PolygonRNN."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

import imagery
from engine.prediction.ledger import fingerprint
from engine.scoring.layers import to_pixels
from imagery import DataError, Grid, is_table, read_features, read_vectors
from imagery.ground import Bounds

FIELDS = "class", "score"


class BoxLayer:
    """Any polygons will do: each stands for its bounds in the scene's pixels. `names` go with the objects' labels."""

    def __init__(self, path: str | Path, trained_on: Sequence[str], bounds: Mapping[CRS | None, Bounds]) -> None:
        """`bounds` and the keys are as an `Area`'s."""
        self.path, self._bounds = path, bounds
        self._default_class = trained_on[0] if len(trained_on) == 1 else "object"
        self._labels: dict[str, int] = {}
        self._indexed: dict[CRS | None, tuple[shapely.STRtree, np.ndarray, np.ndarray]] = {}
        self.key = None
        if not is_table(path):
            features = read_features(path, optional_fields=FIELDS)
            texts, scores = self._attributes(features.columns, len(features.wkb))
            self.key = fingerprint(features.wkb.tolist(), features.crs, texts, scores.tobytes())

    @property
    def names(self) -> list[str]:
        return ["", *self._labels]

    def on(self, grid: Grid) -> "imagery.Objects":
        """The boxes that touch a grid, in its pixels."""
        polygons, texts, scores = self._near(grid)
        labels = np.array([self._labels[text] for text in texts], int)
        return imagery.Objects.of(to_pixels(polygons, grid), labels, scores)

    def key_on(self, grid: Grid) -> object:
        polygons, texts, scores = self._near(grid)
        return shapely.to_wkb(polygons).tolist(), texts.tolist(), scores.tobytes()

    def _near(self, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if grid.crs not in self._indexed:
            vectors = read_vectors(self.path, grid.crs, bounds=self._bounds.get(grid.crs), optional_fields=FIELDS)
            listed, scores = self._attributes(vectors.columns, len(vectors))
            self._indexed[grid.crs] = shapely.STRtree(vectors.polygons), np.array(listed, object), scores
        tree, texts, scores = self._indexed[grid.crs]
        near = np.sort(tree.query(grid.footprint()))
        return tree.geometries[near], texts[near], scores[near]

    def _attributes(self, columns: Mapping[str, np.ndarray], count: int) -> tuple[list[str], np.ndarray]:
        """Each box's class and score. A class that is new gets the next label."""
        classes = columns.get("class", [None] * count)
        texts = [self._default_class if value is None or value != value else _as_text(value) for value in classes]
        for text in texts:
            self._labels.setdefault(text, len(self._labels) + 1)
        try:
            return texts, np.array(columns.get("score", np.ones(count)), np.float64)
        except (TypeError, ValueError):
            raise DataError(f"{self.path}: the field 'score' must hold numbers") from None


def _as_text(value: object) -> str:
    """A column of whole numbers is read as floats if it has gaps."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
