"""Gives walls that are one and the same a single line: those that neighbours share, and those that run on."""

import numpy as np

from .jit import jit
from .runs import heading_of

LINK = np.dtype([("a", np.int64), ("b", np.int64), ("allowance", np.float64)], align=True)
"""Two walls become one line if that costs less than the allowance."""

PARALLEL = np.cos(np.radians(35))


def neighbours_in_ring(walls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each wall's predecessor and successor."""
    before, after = np.arange(len(walls)) - 1, np.arange(len(walls)) + 1
    first = np.flatnonzero(np.diff(walls["ring"], prepend=-1))
    last = np.flatnonzero(np.diff(walls["ring"], append=-1))
    before[first], after[last] = last, first
    return before, after


def propose_links(walls: np.ndarray, first_new: int, a: np.ndarray, b: np.ndarray, P) -> np.ndarray:
    """Return the links that new walls bring. Walls `a` and `b` hold the twins of one crack."""
    pairs, shared = np.unique(np.minimum(a, b) * len(walls) + np.maximum(a, b), return_counts=True)
    a, b = np.divmod(pairs, len(walls))
    facing = (walls["direction"][a] / walls["direction"][b]).real < -PARALLEL
    a, b, shared = a[facing], b[facing], shared[facing]
    before, after = neighbours_in_ring(walls)
    new = np.arange(first_new, len(walls))
    density = walls["mass"] / walls["length"]
    links = np.concatenate(
        [
            _links(a, b, P[11] * shared * np.minimum(density[a], density[b]) + P[12] * (shared > 2)),
            _links(before[a], after[b], P[13]),  # The fronts of a terrace.
            _links(after[a], before[b], P[13]),
            _links(new, after[new], P[14]),
        ]
    )
    return links[_are_affordable(walls, links)]


def _links(a: np.ndarray, b: np.ndarray, allowance: np.ndarray | float) -> np.ndarray:
    links = np.empty(len(a), LINK)
    links["a"], links["b"], links["allowance"] = a, b, allowance
    return links


@jit
def _are_affordable(walls: np.ndarray, links: np.ndarray) -> np.ndarray:
    affordable = np.empty(len(links), np.bool_)
    for i, link in enumerate(links):
        affordable[i] = _combine(walls[link.a], walls[link.b])[1] < link.allowance
    return affordable


@jit
def _combine(a: np.record, b: np.record) -> tuple[complex, float]:
    """Return the spread of one line through both, and what it costs more than two."""
    if abs((a.direction / b.direction).real) < PARALLEL:
        return 0j, np.inf
    apart = (a.centre - b.centre) ** 2 * (a.mass * b.mass / (a.mass + b.mass) / 2)
    spread = a.spread + b.spread + apart
    return spread, abs(a.spread) + abs(b.spread) + abs(apart) - abs(spread)


@jit
def merge_linked(walls: np.ndarray, links: np.ndarray) -> None:
    """Put linked walls on common lines, in the order of the links."""
    leader = np.arange(len(walls))
    for link in links:
        i, j = _find(leader, link.a), _find(leader, link.b)
        a, b = walls[i], walls[j]
        spread, cost = _combine(a, b)
        if i != j and cost < link.allowance:
            leader[j] = i
            a.centre += (b.centre - a.centre) * (b.mass / (a.mass + b.mass))
            a.spread, a.mass, a.length, a.fixed = spread, a.mass + b.mass, a.length + b.length, True
            a.direction = heading_of(spread, a.direction)
    for i, wall in enumerate(walls):
        line = walls[_find(leader, i)]
        wall.direction = line.direction if (line.direction / wall.direction).real > 0 else -line.direction
        wall.centre, wall.spread, wall.fixed = line.centre, line.spread, line.fixed
        wall.mass, wall.length = line.mass, line.length


@jit
def _find(leader: np.ndarray, i: int) -> int:
    while leader[i] != i:
        leader[i] = leader[leader[i]]
        i = leader[i]
    return i
