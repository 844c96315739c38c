"""The default method: buildings as a few straight walls, which neighbours share."""

import numpy as np
from scipy.ndimage import correlate1d
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .corners import place_corners, square
from .cracks import STEP_X, STEP_Y, Cracks
from .lines import WALL, fit_walls
from .maps import Maps
from .method import Method, Outline, Rings, make_outlines
from .party_walls import LINK, merge_linked, neighbours_in_ring, propose_links
from .samples import BLUR, KIND, OFFSET, SHARED, take_samples
from .watershed import split

K = dict(oblique=.5, within=.34, step=2.1, vertex=.5, trim=1.5, pull=10, pullp=2, fieldok=3, u8=0, stride=1, strideb=.6,
  share=2, share0=2, front=.3, run=1, sqang=.7, sqlen=4, minlen=.2, misfit=1.1, far=12, snap=.5,
  w=.5, wp=3, wb=.7, sb=1., budget=.5, a=.25, con=.15, r=.5, tau=.05, mp=3, ev=3, evp=1, ve=0, off=0)
def PP(): return np.array(list(K.values()), float)


class Walls(Method):
    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__(threshold)
        self._walls, self._links = np.empty(0, WALL), np.empty(0, LINK)
        self._awaited_keys, self._awaiting_walls = np.empty(0, np.int64), np.empty(0, np.int64)

    def _ridges(self, maps):
        if maps.edge is None:
            return 1.5 * (1 - maps.interior)
        edge = maps.edge + K['ve'] * maps.vertex if K['ve'] and maps.vertex is not None else maps.edge
        for axis in (0, 1):
            edge = correlate1d(edge, [0.25, 0.5, 0.25], axis)
        return edge + K['a'] * (1 - maps.interior)

    def regions(self, maps: Maps) -> np.ndarray:
        self._r = self._ridges(maps)
        height = (self._r * 128).clip(6, 255).astype(np.uint8)
        return split(height, maps.interior > self.threshold, K['con']*128, K['mp'] / abs(np.linalg.det(self.ground)), np.array([1,K['tau']*128,K['r']]))

    def measure(self, maps: Maps, labels: np.ndarray, cracks: Cracks) -> np.ndarray:
        return take_samples(maps, self._r, cracks, self.threshold)

    def keeps(self, area, score):
        return area * (2*score - 1) ** K['evp'] > 2*K['ev']

    @property
    def _axes(self) -> np.ndarray:
        """A step along a row and one down a column, in a plane with true angles where a pixel's area is 1."""
        across, down = self.ground[0] + 1j * self.ground[1]
        ratio = down / across
        return np.array([1, complex(ratio.real, abs(ratio.imag))]) / np.sqrt(abs(ratio.imag))

    def fit(self, rings: Rings) -> list[Outline]:
        self._add(rings)
        return self._finish()

    def _add(self, rings: Rings) -> None:
        cracks, axes, P = rings.cracks, self._axes, PP()
        samples, heading = cracks.values, cracks.heading
        sides, outwards = STEP_X * axes[0] + STEP_Y * axes[1], STEP_Y * axes[0] - STEP_X * axes[1]
        points = cracks.x * axes[0] + cracks.y * axes[1] + sides[heading] / 2 + (samples[:, OFFSET] + K['off']*(samples[:,KIND]==0)) * outwards[heading]
        samples[samples[:, KIND] == SHARED, BLUR] *= K['sb']
        weights = K['w'] / np.maximum(samples[:, BLUR], K['wb']).astype(np.float64) ** K['wp']
        walls = np.zeros(len(cracks), WALL)
        count, wall_of = fit_walls(points, sides[heading], weights, samples, rings.starts, axes, walls, P)
        walls = walls[:count]
        square(walls, _ring_starts(walls), K['budget'], P)
        walls["row"], walls["ring"] = rings.bottoms[walls["ring"]], rings.ids[walls["ring"]]

        held = len(self._walls)
        self._walls = np.concatenate([self._walls, walls])
        shared = samples[:, KIND] == SHARED
        keys = np.r_[self._awaited_keys, np.minimum(cracks.key, cracks.twin_key)[shared]]
        order = np.argsort(keys)
        keys, owners = keys[order], np.r_[self._awaiting_walls, held + wall_of[shared]][order]
        pair = np.flatnonzero(keys[1:] == keys[:-1])
        self._links = np.concatenate([self._links, propose_links(self._walls, held, owners[pair], owners[pair + 1], P)])
        self._awaited_keys, self._awaiting_walls = (np.delete(a, np.r_[pair, pair + 1]) for a in (keys, owners))

    def _finish(self) -> list[Outline]:
        walls, links, P = self._walls, self._links, PP()
        if not len(walls):
            return []
        count = len(walls)
        graph = coo_array((np.ones(len(links)), (links["a"], links["b"])), (count, count))
        _, group = connected_components(graph, directed=False)
        before, after = neighbours_in_ring(walls)
        waiting = self._awaiting_walls
        unsettled = np.isin(group, group[np.r_[waiting, before[waiting], after[waiting]]])
        ready = links[~unsettled[links["a"]]]
        merge_linked(walls, ready[np.argsort(-ready["allowance"], kind="stable")])
        held = np.isin(walls["ring"], walls["ring"][unsettled])
        index = np.cumsum(held) - 1
        self._walls, self._links, self._awaiting_walls = walls[held], links[unsettled[links["a"]]], index[waiting]
        self._links["a"], self._links["b"] = index[self._links["a"]], index[self._links["b"]]

        walls = walls[~held]
        starts = _ring_starts(walls)
        square(walls, starts, K['budget'], P)
        corners, offsets = place_corners(walls, starts, P)
        across, down = self._axes
        y = corners.imag / down.imag
        points = np.c_[(corners.real - y * down.real) / across.real, y]
        points = np.round(points * 2.0**32) / 2.0**32
        first = walls[starts[:-1]]
        return make_outlines(first["ring"], points, offsets, first["row"])


def _ring_starts(walls: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(walls["ring"], prepend=-1, append=-1))
