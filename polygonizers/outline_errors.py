"""How far predicted outlines are from true ones, in place and in direction. All lengths are in pixels."""

from collections.abc import Iterator

import numpy as np
import shapely

from .nearest import Segments

_PIECES_AT_ONCE = 2**17


def polis(a: Segments, b: Segments) -> np.ndarray:
    """For each pair, the mean distance from one's vertices to the other's outline, averaged both ways."""
    there, back = (p.mean(np.abs(p.start - q.nearest(p.start, p.polygon)[1])) for p, q in ((a, b), (b, a)))
    return (there + back) / 2


def mean_angle(predicted: np.ndarray, walls: Segments) -> np.ndarray:
    """For each pair, the mean angle by length between the predicted outline and the nearest true wall."""
    means = []
    for first, pieces in _cut(predicted, 1.0):
        wall, _ = walls.nearest((pieces.start + pieces.end) / 2, first + pieces.polygon)
        means.append(pieces.mean(_degrees_between(pieces.vector, walls.vector[wall]), np.abs(pieces.vector)))
    return np.concatenate(means)


def max_tangent_angle(predicted: np.ndarray, walls: Segments) -> np.ndarray:
    """Each prediction's largest angle between a 2 px piece and its projection on any true outline.

    Pieces that the projection halves or doubles are not judged, and a prediction with no other piece is left out.
    """
    largest = np.full(len(predicted), -1.0)
    for first, pieces in _cut(predicted, 2.0):
        start_feet = walls.nearest(pieces.start)[1]
        # Each piece ends where the next starts, but for the last of a ring.
        end_feet, is_last = np.roll(start_feet, -1), pieces.end != np.roll(pieces.start, -1)
        end_feet[is_last] = walls.nearest(pieces.end[is_last])[1]
        projected = end_feet - start_feet
        stretch = np.abs(projected / pieces.vector)
        judged = (stretch > 0.5) & (stretch < 2)
        angles = _degrees_between(pieces.vector[judged], projected[judged])
        np.maximum.at(largest, first + pieces.polygon[judged], angles)
    return largest[largest >= 0]


def _cut(polygons: np.ndarray, length: float) -> Iterator[tuple[int, Segments]]:
    """Cut outlines into short pieces, in batches, since they may be kilometres long. Give each batch's first index."""
    _, firsts = np.unique(shapely.length(polygons).cumsum() // (length * _PIECES_AT_ONCE), return_index=True)
    for first, batch in zip(firsts, np.split(polygons, firsts[1:]), strict=True):
        yield first, Segments.of(shapely.segmentize(batch, length))


def _degrees_between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The angle between lines, from 0 to 90: it doesn't matter which way they run."""
    turn = a * b.conj()
    return np.degrees(np.arctan2(np.abs(turn.imag), np.abs(turn.real)))
