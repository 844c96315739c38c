"""How far predicted outlines are from true ones, in place and in direction. All lengths are in pixels."""

import numpy as np
import shapely

from .nearest import Segments


def polis(a: Segments, b: Segments) -> np.ndarray:
    """For each pair, the mean distance from one's vertices to the other's outline, averaged both ways."""
    there, back = (p.mean(np.abs(p.start - q.nearest(p.start, p.polygon)[1])) for p, q in ((a, b), (b, a)))
    return (there + back) / 2


def mean_angle(predicted: np.ndarray, walls: Segments) -> np.ndarray:
    """For each pair, the mean angle by length between the predicted outline and the nearest true wall."""
    pieces = Segments.of(shapely.segmentize(predicted, 1.0))
    wall, _ = walls.nearest((pieces.start + pieces.end) / 2, pieces.polygon)
    return pieces.mean(_degrees_between(pieces.vector, walls.vector[wall]), np.abs(pieces.vector))


def max_tangent_angle(predicted: np.ndarray, walls: Segments) -> np.ndarray:
    """Each prediction's largest angle between a 2 px piece and its projection on any true outline.

    Pieces that the projection halves or doubles are not judged, and a prediction with no other piece is left out.
    """
    pieces = Segments.of(shapely.segmentize(predicted, 2.0))
    projected = walls.nearest(pieces.end)[1] - walls.nearest(pieces.start)[1]
    stretch = np.abs(projected / pieces.vector)
    judged = (stretch > 0.5) & (stretch < 2)
    largest = np.full(len(predicted), -1.0)
    np.maximum.at(largest, pieces.polygon[judged], _degrees_between(pieces.vector[judged], projected[judged]))
    return largest[largest >= 0]


def _degrees_between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The angle between lines, from 0 to 90: it doesn't matter which way they run."""
    turn = a * b.conj()
    return np.degrees(np.arctan2(np.abs(turn.imag), np.abs(turn.real)))
