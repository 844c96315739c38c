"""What a network's channels mean, and how they are stored."""

import numpy as np

from callbacks.drawing import class_colours
from engine.prediction.network import Network
from imagery.class_rasters import storage_for
from polygonizers.maps import FIELD_BANDS

# Maps are stored in a byte: 0 to 254 span a probability's 0..1, or the frame field's −2..2.
LEVELS, NO_MAP = 254, 255


class Legend:
    def __init__(self, network: Network, threshold: float | None = None) -> None:
        card = network.card
        self.band_names = network.outputs
        self.classes = dict(zip(card.label_values, card.class_names, strict=True))
        self.colours = dict(zip(self.classes, class_colours(len(self.classes)), strict=True))
        self.finds_objects = card.finds_objects or (len(self.classes) == 2 and "interior" in self.band_names)
        self.has_field = card.task == "frame_field" and FIELD_BANDS[0] in self.band_names
        if card.task == "frame_field" and not self.finds_objects:
            raise ValueError(f"the model predicts only {', '.join(self.band_names)}, and a map needs the interior")
        if threshold is not None and card.task == "polygon_rnn":
            raise ValueError("a PolygonRNN outlines every box, and has no score for a threshold")
        if (
            threshold is not None
            and not card.finds_objects
            and (len(self.classes) > 2 or card.task == "classification")
        ):
            raise ValueError(f"a threshold needs a segmentation model of two classes; this one has {len(self.classes)}")
        if threshold is not None and not 0 < threshold < 1:
            raise ValueError(f"the threshold must lie between 0 and 1, not {threshold}")
        self.threshold = 0.5 if threshold is None else threshold

        self.dtype, self.nodata = storage_for(self.classes)
        self._values = np.array(card.label_values, self.dtype)

        fields = 4 * self.has_field
        self.scales = [1 / LEVELS] * (len(self.band_names) - fields) + [4 / LEVELS] * fields
        self.offsets = [0.0] * (len(self.band_names) - fields) + [-2.0] * fields
        self._scales, self._offsets = np.array([self.scales, self.offsets], np.float32)[:, :, None, None]

    def winners(self, maps: np.ndarray) -> np.ndarray:
        """The index of each pixel's class."""
        if len(self.classes) != 2:
            return maps.argmax(axis=0)
        return (maps[self.band_names.index("interior") if self.finds_objects else -1] > self.threshold).view(np.uint8)

    def labels(self, maps: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Each pixel's class as the user's own label value."""
        labels = self._values[self.winners(maps)]
        labels[~valid] = self.nodata
        return labels

    def encode(self, maps: np.ndarray, valid: np.ndarray) -> np.ndarray:
        levels = maps / self._scales
        levels += 0.5 - self._offsets / self._scales
        stored = levels.clip(0, LEVELS, out=levels).astype(np.uint8)
        np.copyto(stored, NO_MAP, where=~valid)
        return stored

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """The very values that a reader of the saved maps gets."""
        tables = (np.arange(256) * np.c_[self.scales] + np.c_[self.offsets]).astype(np.float32)
        tables[:, NO_MAP] = np.nan
        return np.stack([table[band] for table, band in zip(tables, stored, strict=True)])
