"""The active skeletons (ASM) of Girard et al.: the edge map, thinned to a graph, so that a shared wall is one path."""

import numpy as np
from scipy.ndimage import label

from .contours import ActiveContours
from .jit import jit
from .maps import Maps

_OUTSIDE, _EDGE = 0, -1
_NODATA = -2
_THICKEST = 16
"""How many layers are peeled off the edge map, at most. This keeps the result within a window's reach."""

_STEPS = np.arange(200)  # The paper takes 300, but from step 200 on every weight is zero and nothing moves.


class ActiveSkeletons(ActiveContours):
    """Without an edge map, the graph is that of the interior's contours."""

    weights = np.column_stack(
        [np.interp(_STEPS, [0, 100, 200], values) for values in ([1, 0.1, 0], [0.1, 0.01, 0], [0, 0.05, 0])]
    )
    rates = 0.1 * 0.995**_STEPS
    alpha = 0.9

    def regions(self, maps: Maps) -> np.ndarray:
        """Label the faces of the thinned edge map that are buildings."""
        inside = maps.interior > self.threshold
        if maps.edge is None:
            return inside
        edge = maps.edge > 0.5
        faces, _ = label(inside & ~edge)
        faces[edge], faces[~maps.valid] = _EDGE, _NODATA
        _thin(faces.reshape(-1), faces.shape[1])
        return faces.clip(min=_OUTSIDE)


@jit
def _thin(faces: np.ndarray, width: int) -> None:
    """Peel the edge pixels off from all sides, a layer at a time, each into the face beside it.

    What remains between the faces is the skeleton, with no loose ends. The window's rim has no edge pixel.
    """
    left = np.flatnonzero(faces == _EDGE)
    for layer in range(_THICKEST):
        # Every second layer takes the diagonal neighbours too, so that slanted walls are peeled about as fast.
        steps = (-1, 1, -width, width, -width - 1, width + 1, -width + 1, width - 1)
        found = np.full(len(left), _EDGE, faces.dtype)
        for k, pixel in enumerate(left):
            for step in range(8 if layer % 2 else 4):
                if faces[pixel + steps[step]] > _EDGE:
                    found[k] = faces[pixel + steps[step]]
                    break
        faces[left] = found
        left = left[found == _EDGE]
