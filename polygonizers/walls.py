"""The default method: buildings as a few straight walls, which neighbours share.

watershed.py splits blocks into buildings, samples.py measures their outlines, lines.py fits walls to each,
party_walls.py merges the walls that neighbours share, and corners.py squares and intersects them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.ndimage import correlate1d
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .corners import place_corners, square
from .cracks import Cracks
from .lines import WALL, fit_walls
from .maps import Maps
from .method import Method, Outline, Rings, make_outlines
from .party_walls import LINK, merge_linked, neighbours_in_ring, propose_links, ring_starts
from .samples import SHARED, make_samples, measure_cracks
from .watershed import split

DIP_BESIDE_EDGES, DIP_ALONE = 0.25, 1.5
"""How much a dip in the interior counts as a wall, with an edge band and without one."""
SMALLEST_PART = 3.0
"""In square metres: anything smaller is not split off a neighbour."""
DOUBT, SURE_AREA = 300.0, 30.0
"""A patch needs this many square metres for each unit that its best pixel lacks of certainty, up to a limit."""
FADING = 0.25
"""That holds in full if its mean lies this share of the way from its peak down to the threshold."""
NEGLIGIBLE_SHEAR = 0.01
PRECISION = 2.0**-32
"""Corners are rounded to this many pixels, so that those on the pixels' corners are exact."""


class Walls(Method):
    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__(threshold)
        # The walls of the rings that are held back, the links still to be tried, and the cracks that await a twin.
        self._walls, self._links = np.empty(0, WALL), np.empty(0, LINK)
        self._awaited_keys, self._awaiting_walls = np.empty(0, np.int64), np.empty(0, np.int64)

    def read(self, values: np.ndarray, band_names: Sequence[str | None]) -> Maps:
        """The edge band is replaced by all the evidence for a wall."""
        maps = super().read(values, band_names)
        if maps.edge is None:
            return replace(maps, edge=DIP_ALONE * (1 - maps.interior))
        edge = correlate1d(correlate1d(maps.edge, [0.25, 0.5, 0.25], 0), [0.25, 0.5, 0.25], 1)
        return replace(maps, edge=edge + DIP_BESIDE_EDGES * (1 - maps.interior))

    def regions(self, maps: Maps) -> np.ndarray:
        assert maps.edge is not None
        return split(maps.edge, maps.interior > self.threshold, SMALLEST_PART / abs(np.linalg.det(self.ground)))

    def measure(self, maps: Maps, labels: np.ndarray, cracks: Cracks) -> np.ndarray:
        assert maps.edge is not None
        return measure_cracks(maps, maps.edge, labels, cracks, self.threshold)

    def keeps(self, area: np.ndarray, score: np.ndarray, peak: np.ndarray) -> np.ndarray:
        # A false patch fades out from its middle. One that is level, if only at 0.8, has no such look.
        fading = np.minimum((peak - score) / (peak - self.threshold) / FADING, 1)
        # A lower threshold or minimum area asks for more of the doubtful ones too.
        strictness = min(2 * self.threshold, 1) ** 2 * min(self.min_area / Method.min_area, 1)
        needed = np.minimum(DOUBT * (1 - peak), SURE_AREA) * fading * strictness
        return super().keeps(area, score, peak) & (area >= needed)

    def fit(self, rings: Rings) -> list[Outline]:
        self._add(rings)
        walls = self._take_settled()
        if not len(walls):
            return []
        starts = ring_starts(walls)
        ids, rows = walls["ring"][starts[:-1]], np.maximum.reduceat(walls["settled"], starts[:-1])
        square(walls, starts)  # Again, for shared walls have turned.
        corners, offsets = place_corners(walls, starts)
        across, down = self._axes
        y = corners.imag / down.imag
        points = np.c_[(corners.real - y * down.real) / across.real, y]
        return make_outlines(ids, np.round(points / PRECISION) * PRECISION, offsets, rows)

    @property
    def _axes(self) -> np.ndarray:
        """The steps along a row and down a column, in a plane with the ground's angles where a pixel's area is 1."""
        across, down = self.ground[0] + 1j * self.ground[1]
        ratio = down / across
        shear = ratio.real if abs(ratio.real) > NEGLIGIBLE_SHEAR * abs(ratio) else 0
        return np.array([1, complex(shear, abs(ratio.imag))]) / np.sqrt(abs(ratio.imag))

    def _add(self, rings: Rings) -> None:
        """Fit new rings, and link their walls to those of their neighbours."""
        samples = make_samples(rings.cracks, self._axes)
        walls, wall_of = fit_walls(samples, rings.starts, self._axes)
        square(walls, ring_starts(walls))
        walls["row"], walls["ring"] = rings.bottoms[walls["ring"]], rings.ids[walls["ring"]]
        walls["bottom"] = walls["row"]
        held, self._walls = len(self._walls), np.concatenate([self._walls, walls])

        is_shared = samples["kind"] == SHARED
        shared = rings.cracks[is_shared]
        keys = np.r_[self._awaited_keys, np.minimum(shared.key, shared.twin_key)]
        order = np.argsort(keys)
        keys, owners = keys[order], np.r_[self._awaiting_walls, held + wall_of[is_shared]][order]
        pair = np.flatnonzero(keys[1:] == keys[:-1])
        a, b = owners[pair], owners[pair + 1]
        np.maximum.at(self._walls["row"], np.r_[a, b], self._walls["bottom"][np.r_[b, a]])
        self._links = np.concatenate([self._links, propose_links(self._walls, held, a, b)])
        self._awaited_keys, self._awaiting_walls = (np.delete(old, np.r_[pair, pair + 1]) for old in (keys, owners))

    def _take_settled(self) -> np.ndarray:
        """Merge each group of linked walls that no later ring can join. Return the rings that have only such walls."""
        walls, links, waiting = self._walls, self._links, self._awaiting_walls
        graph = coo_array((np.ones(len(links)), (links["a"], links["b"])), (len(walls), len(walls)))
        count, group = connected_components(graph, directed=False)
        before, after = neighbours_in_ring(walls)
        last_row = np.zeros(count, np.int64)
        np.maximum.at(last_row, group, np.maximum.reduce([walls["row"], walls["row"][before], walls["row"][after]]))
        walls["settled"] = np.maximum(walls["settled"], last_row[group])

        unsettled = np.isin(group, group[np.r_[waiting, before[waiting], after[waiting]]])
        ready, self._links = links[~unsettled[links["a"]]], links[unsettled[links["a"]]]
        merge_linked(walls, ready[np.argsort(-ready["surplus"], kind="stable")])
        held = np.isin(walls["ring"], walls["ring"][unsettled])
        index = np.cumsum(held) - 1
        self._walls, self._awaiting_walls = walls[held], index[waiting]
        self._links["a"], self._links["b"] = index[self._links["a"]], index[self._links["b"]]
        return walls[~held]
