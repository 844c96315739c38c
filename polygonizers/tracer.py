"""Follows regions and their outlines down a scene, holding only what is still unfinished."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from skimage.measure import label

from .cracks import STEP_X, Cracks, find_cracks, link_rings, shift_keys
from .jit import jit
from .maps import Maps
from .method import Method, Rings

_FINISHED = -1
"""Stands for any region that has been handed on."""


@dataclass(slots=True)
class Region:
    kind: int
    pixels: int
    interior: float
    peak: float
    """The sum of its pixels' probabilities, and the highest of them."""
    shell: int = -1
    holes: list[int] = field(default_factory=list)
    """Ids of rings, like `shell`."""

    def absorb(self, other: "Region") -> None:
        self.pixels += other.pixels
        self.interior += other.interior
        self.peak = max(self.peak, other.peak)
        self.holes += other.holes


class Tracer:
    """Takes the tiles of a band of rows from left to right, then closes the band, and so on down the scene."""

    def __init__(self, method: Method, width: int) -> None:
        self.method = method
        self._regions = [Region(0, 0, 0, 0)]  # By id; the first is the background.
        self._same = [np.empty((0, 2), np.int32)]  # Pairs of ids that met at a seam.
        self._cracks = [find_cracks(np.zeros((1, 1), np.int32))]
        self._ring_count = 0
        # The ids in the last row of the band before and of this one, with a pixel to spare on each side.
        self._above, self._below = np.zeros((2, width + 2), np.int32)
        self._left = np.zeros(0, np.int32)

    def add_tile(self, maps: Maps, origin: tuple[int, int], rows: range, cols: range) -> None:
        """`maps` starts at the scene's pixel `origin`, and covers `rows` and `cols` with a margin."""
        labels = (self.method.regions(maps) * maps.valid).astype(np.int32, copy=False)
        top, left = rows.start - origin[0], cols.start - origin[1]
        core = np.s_[top : top + len(rows), left : left + len(cols)]
        seamed = labels[top - 1 : core[0].stop, left - 1 : core[1].stop].copy()
        ids = self._identify(seamed, cols, maps.interior[core], None if maps.classes is None else maps.classes[core])
        cracks = find_cracks(ids, top - 1, left - 1)
        values = self.method.measure(maps, labels, cracks)
        self._cracks.append(replace(cracks, key=shift_keys(cracks.key, *origin), values=values))

    def skip_tile(self, rows: range, cols: range) -> None:
        """Pass over a tile that has no data, nor has its margin."""
        self._below[cols.start : cols.stop + 1], self._left = 0, np.zeros(len(rows) + 1, np.int32)

    def _identify(
        self, labels: np.ndarray, cols: range, interior: np.ndarray, classes: np.ndarray | None
    ) -> np.ndarray:
        """Give ids to a tile's regions. Its first row and column belong to earlier tiles, whose word stands."""
        above = self._above[cols.start : cols.stop + 1]
        left = self._left if cols.start else np.zeros(len(labels), np.int32)
        labels[0, above == 0] = labels[left == 0, 0] = 0
        pieces, count = label(labels, connectivity=1, return_num=True)
        pixels, sums, peaks = _measure_pieces(pieces[1:, 1:], interior, count)
        kinds = np.ones(count + 1, np.int64)
        if classes is not None:
            kinds[pieces[1:, 1:]] = classes
        ids = ((pieces + (len(self._regions) - 1)) * (pieces > 0)).astype(np.int32, copy=False)
        self._regions += map(Region, *(column[1:].tolist() for column in (kinds, pixels, sums, peaks)))
        pairs = np.c_[np.r_[above, left], np.r_[ids[0], ids[:, 0]]]
        self._same.append(pairs[pairs.all(axis=1)])
        ids[0], ids[:, 0] = above, left
        self._below[cols.start : cols.stop + 1], self._left = ids[-1], ids[:, -1].copy()
        return ids

    def close_band(self) -> tuple[Rings, list[Region]]:
        """Return the rings and the regions that are now complete."""
        root = self._merge_regions()
        is_open = np.zeros(len(root) + 1, bool)  # The extra entry answers for _FINISHED.
        is_open[root[self._below]] = True
        is_open[0] = False

        cracks = _renumber(Cracks.join(self._cracks), root)
        order = np.argsort(cracks.key, kind="stable")
        cracks = cracks[order[(cracks.inside != cracks.outside)[order]]]
        # Two open regions may yet turn out to be one, and their border then goes.
        order, starts = link_rings(cracks.key, ~(is_open[cracks.inside] & is_open[cracks.outside]))
        rings = self._register(cracks[order], starts)
        finished = [self._regions[i] for i in np.unique(root[1:]) if not is_open[i]]

        still_open = np.flatnonzero(is_open)
        compact = np.full(len(root), _FINISHED, np.int32)
        compact[0], compact[still_open] = 0, np.arange(1, len(still_open) + 1)
        self._regions = [self._regions[i] for i in (0, *still_open)]
        self._cracks = [_renumber(cracks[np.delete(np.arange(len(cracks)), order)], compact)]
        self._above = compact[root[self._below]]
        return rings, finished

    @property
    def unfinished(self) -> Cracks:
        """The cracks that belong to no closed ring yet."""
        return self._cracks[0]

    def _merge_regions(self) -> np.ndarray:
        """Return, for each id, the lowest id of the same region, which takes over the others' sums."""
        pairs, self._same = np.concatenate(self._same), self._same[:1]
        count = len(self._regions)
        _, group = connected_components(coo_array((np.ones(len(pairs)), pairs.T), (count, count)), directed=False)
        root = np.unique(group, return_index=True)[1][group].astype(np.int32)
        for i in np.flatnonzero(root != np.arange(count)):
            self._regions[root[i]].absorb(self._regions[i])
        return root

    def _register(self, cracks: Cracks, starts: np.ndarray) -> Rings:
        ids = self._ring_count + np.arange(len(starts) - 1)
        self._ring_count += len(ids)
        first = cracks[starts[:-1]]
        # A ring starts at its top left corner, from where a shell runs along the row and a hole down the column.
        for ring, region, is_shell in zip(ids.tolist(), first.inside, STEP_X[first.heading], strict=True):
            if is_shell:
                self._regions[region].shell = ring
            else:
                self._regions[region].holes.append(ring)
        return Rings(cracks, starts, ids, np.maximum.reduceat(cracks.y, starts[:-1]))


@jit
def _measure_pieces(pieces: np.ndarray, interior: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    pixels, sums, peaks = np.zeros(count + 1, np.int64), np.zeros(count + 1), np.zeros(count + 1)
    for row in range(pieces.shape[0]):
        for col in range(pieces.shape[1]):
            piece = pieces[row, col]
            if piece:
                pixels[piece] += 1
                sums[piece] += interior[row, col]
                peaks[piece] = max(peaks[piece], interior[row, col])
    return pixels, sums, peaks


def _renumber(cracks: Cracks, new_ids: np.ndarray) -> Cracks:
    lookup = np.append(new_ids, np.int32(_FINISHED))
    return replace(cracks, inside=lookup[cracks.inside], outside=lookup[cracks.outside])
