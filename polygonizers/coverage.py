"""Class maps as polygons that cover the ground with no gap or overlap.

Stairs are straightened, but every border keeps passing between the same pixel centres. So borders can't cross, and
rasterizing the polygons gives back the class map.
"""

from collections.abc import Sequence

import numpy as np

from .cracks import Cracks
from .jit import jit
from .maps import Maps, class_maps
from .method import Method, Outline, Rings, make_outlines

LEEWAY = 0.49
"""How far a border may pass from the middle of a pixel's side. The pixel's centre lies at 0.5."""


class Coverage(Method):
    reach = 1
    min_area = 0.0
    finds_objects = False

    def __init__(self) -> None:
        super().__init__()

    def read(self, values: np.ndarray, band_names: Sequence[str | None]) -> Maps:
        return class_maps(values)

    def regions(self, maps: Maps) -> np.ndarray:
        assert maps.classes is not None
        return maps.classes + (maps.classes >= 0)  # Class 0 is no background.

    def measure(self, maps: Maps, labels: np.ndarray, cracks: Cracks) -> np.ndarray:
        return cracks.at_junction(labels)[:, None].astype(np.float32)

    def fit(self, rings: Rings) -> list[Outline]:
        cracks = rings.cracks
        points, offsets = _straighten(cracks.x + 1j * cracks.y, cracks.values[:, 0] > 0, rings.starts)
        return make_outlines(rings.ids, np.c_[points.real, points.imag], offsets, rings.bottoms)


@jit
def _straighten(corners: np.ndarray, is_junction: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices of all rings, and the offset of each ring among them."""
    points, offsets, found = np.empty(2 * len(corners), np.complex128), np.zeros(len(starts), np.int64), 0
    for ring in range(len(starts) - 1):
        first, count = starts[ring], starts[ring + 1] - starts[ring]
        # A ring without a junction starts at its top left corner, as does its twin.
        begin = at = np.argmax(is_junction[first : first + count])
        while at < begin + count:
            end = at + 1
            while end < begin + count and not is_junction[first + end % count]:
                end += 1
            chain = corners[first + np.arange(at, end + 1) % count]
            # Both neighbours walk a border the same way.
            a, b = (chain[0], chain[-1]) if chain[0] != chain[-1] else (chain[1], chain[-2])
            way = 1 if (a.real, a.imag) <= (b.real, b.imag) else -1
            for point in _straighten_chain(chain[::way])[::way][:-1]:
                points[found] = point
                found += 1
            at = end
        offsets[ring + 1] = found
    return points[:found], offsets


@jit
def _straighten_chain(chain: np.ndarray) -> np.ndarray:
    points, found = np.empty(2 * len(chain), np.complex128), 1
    points[0], at = chain[0], 0
    for end in range(1, len(chain)):
        if end == len(chain) - 1 or _is_true_corner(chain, end):
            while at < end:
                points[found], at = _stride(chain, points[found - 1], at, end)
                found += 1
            if points[found - 1] != chain[end]:
                points[found] = chain[end]
                found += 1
    return points[:found]


@jit
def _is_true_corner(chain: np.ndarray, at: int) -> bool:
    """Whether the border turns here other than as a stair: between two walls, or to come back."""
    before, after = chain[at] - chain[at - 1], chain[at + 1] - chain[at]
    earlier = chain[at - 1] - chain[at - 2] if at > 1 else before
    later = chain[at + 2] - chain[at + 1] if at + 2 < len(chain) else after
    return before != after and ((earlier != after and later != before) or earlier == -after or later == -before)


@jit
def _stride(chain: np.ndarray, origin: complex, first: int, end: int) -> tuple[complex, int]:
    """Return the farthest point that a line from `origin` reaches, and the first crack that it leaves to do."""
    best, on_riser, ahead = ((chain[first] + chain[first + 1]) / 2, first + 1), False, 0j
    left = right = 0j  # The directions that pass all cracks so far lie between these.
    for at in range(first, end):
        step = chain[at + 1] - chain[at]
        if (step * ahead.conjugate()).real < 0:
            return best
        ahead += step
        middle = chain[at] + step / 2 - origin
        if at == first or _cross(left, middle - LEEWAY * 1j * step) > 0:
            left = middle - LEEWAY * 1j * step
        if at == first or _cross(right, middle + LEEWAY * 1j * step) < 0:
            right = middle + LEEWAY * 1j * step
        if _cross(left, right) < 0:
            return best
        # The middle of a stair's riser lies on the true line, so the next stride from there goes far.
        is_riser = 0 < at < end - 1 and chain[at] - chain[at - 1] != step != chain[at + 2] - chain[at + 1]
        if (is_riser or not on_riser) and _cross(left, middle) >= 0 >= _cross(right, middle):
            best, on_riser = (origin + middle, at + 1), is_riser
    return (chain[end], end) if _cross(left, chain[end] - origin) >= 0 >= _cross(right, chain[end] - origin) else best


@jit
def _cross(a: complex, b: complex) -> float:
    return a.real * b.imag - a.imag * b.real
