"""The energy of Girard et al. (2021) on a graph, its gradient, and the optimizers that bring it down.

    data · Σ (p − level)² at the nodes  +  length · Σ ‖e‖²  +  alignment · Σ |f(e / ‖e‖)|² on the edges

RMSprop magnifies rounding errors. So a node is held as a whole pixel plus a shift, and nothing uses fastmath:
an outline then takes the very same steps wherever it lies in the maps.
"""

from typing import NamedTuple

import numpy as np

from .jit import jit

_f32 = np.float32
_HALF, _ONE, _TWO = _f32(0.5), _f32(1), _f32(2)
_SHORTEST = _f32(0.1**2)  # Squared. A shorter edge has no direction worth turning.


class Energy(NamedTuple):
    """The energy of n nodes and m edges on one window. Pairs of rows are (row, column), from the pixels' centres."""

    interior: np.ndarray
    field: np.ndarray
    level: np.float32
    pixel: np.ndarray  # 2×n: where each node started,
    shift: np.ndarray  # and where it is now, from there.
    free: np.ndarray  # 1, or 0 for a node that must stay.
    edges: np.ndarray
    slope: np.ndarray
    # Nodes and edges seldom leave their cell. The maps' values there are kept, so that the arithmetic runs on
    # plain rows, several at a time.
    node_cell: np.ndarray
    node_values: np.ndarray
    edge_cell: np.ndarray
    edge_values: np.ndarray
    span: np.ndarray  # 2×m: from the pixel of an edge's first node to that of its second.
    pull: np.ndarray

    @classmethod
    def of(
        cls,
        interior: np.ndarray,
        field: np.ndarray,
        level: float,
        nodes: np.ndarray,
        edges: np.ndarray,
        free: np.ndarray,
    ) -> "Energy":
        """`nodes` are n×2 (x, y), with the centre of the first pixel at (0.5, 0.5)."""
        place = nodes.T[::-1] - 0.5
        pixel = np.floor(place)
        n, m = len(nodes), len(edges)
        return cls(
            interior=_plain(interior),
            field=_plain(field),
            level=_f32(level),
            pixel=_plain(pixel),
            shift=_plain(place - pixel),
            free=_plain(free),
            edges=np.ascontiguousarray(edges.T, np.uint32),
            slope=np.zeros((2, n), _f32),
            node_cell=np.full((2, n), np.inf, _f32),
            node_values=np.zeros((4, n), _f32),
            edge_cell=np.full((2, m), np.inf, _f32),
            edge_values=np.zeros((4, m), _f32),
            span=_plain(pixel[:, edges[:, 1]] - pixel[:, edges[:, 0]]),
            pull=np.zeros((2, m), _f32),
        )

    def descend(self, weights: np.ndarray, rates: np.ndarray, alpha: float = 0.0) -> np.ndarray:
        """Take a step for each rate and row of (data, length, alignment) weights, and return the nodes.

        The steps are RMSprop's if there is an `alpha`, and else plain gradient descent.
        """
        _descend(self, _plain(weights), _plain(rates), _f32(alpha))
        return (self.pixel + self.shift.astype(np.float64) + 0.5)[::-1].T

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        """Return the gradient by (x, y). The field is read at the pixel under each edge's middle."""
        _gradient(self, _plain(weights))
        return self.slope[::-1].T.copy()


def _plain(array: np.ndarray) -> np.ndarray:
    """One type and layout, so that the loops compile once."""
    return np.require(array, _f32, ("C", "W"))


@jit
def _descend(energy: Energy, weights: np.ndarray, rates: np.ndarray, alpha: np.float32) -> None:
    mean_squares = np.zeros_like(energy.shift)
    free = energy.free
    for step in range(len(rates)):
        _gradient(energy, weights[step])
        rate = rates[step]
        for axis in range(2):
            shift, slope, mean_square = energy.shift[axis], energy.slope[axis], mean_squares[axis]
            if alpha:
                for i in range(len(shift)):
                    # The tiny term keeps a node at rest clear of subnormal numbers, which are far slower.
                    mean_square[i] = alpha * mean_square[i] + (_ONE - alpha) * slope[i] * slope[i] + _f32(1e-30)
                    shift[i] -= free[i] * rate * slope[i] / (np.sqrt(mean_square[i]) + _f32(1e-8))
            else:
                for i in range(len(shift)):
                    shift[i] -= free[i] * rate * slope[i]


@jit
def _gradient(energy: Energy, weights: np.ndarray) -> None:
    _read_nodes(energy)
    _slope_of_data(energy, weights[0])
    _read_edges(energy)
    _pull_of_edges(energy, weights[1], weights[2])
    slope, edges, pull = energy.slope, energy.edges, energy.pull
    for k in range(edges.shape[1]):
        for axis in range(2):
            slope[axis, edges[0, k]] -= pull[axis, k]
            slope[axis, edges[1, k]] += pull[axis, k]


@jit
def _read_nodes(energy: Energy) -> None:
    """Fetch the four pixels around each node that has entered another cell."""
    pixel, shift, cell, values, interior = (
        energy.pixel,
        energy.shift,
        energy.node_cell,
        energy.node_values,
        energy.interior,
    )
    last_row, last_col = interior.shape[0] - 1, interior.shape[1] - 1
    for i in range(pixel.shape[1]):
        down, right = np.floor(shift[0, i]), np.floor(shift[1, i])
        if down != cell[0, i] or right != cell[1, i]:
            cell[0, i], cell[1, i] = down, right
            row, col = int(pixel[0, i] + down), int(pixel[1, i] + right)
            for k in range(4):
                values[k, i] = interior[min(max(row + k // 2, 0), last_row), min(max(col + k % 2, 0), last_col)]


@jit
def _slope_of_data(energy: Energy, weight: np.float32) -> None:
    shift, cell, p, slope, level = energy.shift, energy.node_cell, energy.node_values, energy.slope, energy.level
    for i in range(shift.shape[1]):
        down, right = shift[0, i] - cell[0, i], shift[1, i] - cell[1, i]
        along_top, along_bottom = p[1, i] - p[0, i], p[3, i] - p[2, i]
        top, bottom = p[0, i] + right * along_top, p[2, i] + right * along_bottom
        by_value = _TWO * weight * (top + down * (bottom - top) - level)
        slope[0, i] = by_value * (bottom - top)
        slope[1, i] = by_value * (along_top + down * (along_bottom - along_top))


@jit
def _read_edges(energy: Energy) -> None:
    """Put each edge's vector in `pull`, and fetch the field for those whose middle has entered another pixel."""
    pixel, shift, edges, span, vector = energy.pixel, energy.shift, energy.edges, energy.span, energy.pull
    cell, values, field = energy.edge_cell, energy.edge_values, energy.field
    last_row, last_col = field.shape[1] - 1, field.shape[2] - 1
    for k in range(edges.shape[1]):
        i, j = edges[0, k], edges[1, k]
        a, b = span[0, k] + (shift[0, j] - shift[0, i]), span[1, k] + (shift[1, j] - shift[1, i])
        down, right = np.floor(shift[0, i] + _HALF * a + _HALF), np.floor(shift[1, i] + _HALF * b + _HALF)
        vector[0, k], vector[1, k] = a, b
        if down != cell[0, k] or right != cell[1, k]:
            cell[0, k], cell[1, k] = down, right
            row, col = int(pixel[0, i] + down), int(pixel[1, i] + right)
            for band in range(4):
                values[band, k] = field[band, min(max(row, 0), last_row), min(max(col, 0), last_col)]


@jit
def _pull_of_edges(energy: Energy, length: np.float32, alignment: np.float32) -> None:
    """Replace each edge's vector by the gradient with respect to it."""
    c, pull = energy.edge_values, energy.pull
    for k in range(pull.shape[1]):
        a, b = pull[0, k], pull[1, k]
        square = a * a + b * b
        inverse = _ONE / square if square >= _SHORTEST else _f32(0)
        # With z = exp(iθ): f = z⁴ + c₂z² + c₀, and df/dθ = 2i · (2z⁴ + c₂z²).
        z2_re, z2_im = (a * a - b * b) * inverse, _TWO * a * b * inverse
        z4_re, z4_im = z2_re * z2_re - z2_im * z2_im, _TWO * z2_re * z2_im
        c2z2_re, c2z2_im = c[2, k] * z2_re - c[3, k] * z2_im, c[2, k] * z2_im + c[3, k] * z2_re
        f_re, f_im = z4_re + c2z2_re + c[0, k], z4_im + c2z2_im + c[1, k]
        by_angle = _f32(4) * (f_im * (_TWO * z4_re + c2z2_re) - f_re * (_TWO * z4_im + c2z2_im))
        turn = alignment * by_angle * inverse
        pull[0, k], pull[1, k] = _TWO * length * a - turn * b, _TWO * length * b + turn * a
