"""Gives walls that are one and the same a single line: those that neighbours share, and those that run on."""

import numpy as np

from .jit import Record, jit
from .runs import heading_of

LINK = np.dtype([("a", "i8"), ("b", "i8"), ("allowance", "f8"), ("surplus", "f8")], align=True)
"""Two walls become one line if that costs less than the allowance. Links with the most to spare go first."""

PARALLEL = np.cos(np.radians(35))
TOUCHING, SHARING, SHARED_MISFIT = 1.0, 7.0, 2.0
"""Allowances: for neighbours that touch, for those that share three cracks, and in square pixels for each crack."""
FRONTS = 0.3
"""For the fronts of a terrace."""
RUNNING_ON, DRIFT, STAIRS_DRIFT = 3.0, 0.02, 0.3
"""For one ring's walls: a fixed part, and square pixels for each sample, since a long wall isn't cut for a hair."""
RISER = 2
"""A wall of so few samples may be only a stair in a long one."""


def neighbours_in_ring(walls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each wall's predecessor and successor."""
    before, after, starts = np.arange(len(walls)) - 1, np.arange(len(walls)) + 1, ring_starts(walls)
    before[starts[:-1]], after[starts[1:] - 1] = starts[1:] - 1, starts[:-1]
    return before, after


def ring_starts(walls: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(walls["ring"], prepend=-1, append=-1))


def propose_links(walls: np.ndarray, first_new: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the links that new walls bring. Walls `a` and `b` hold the twins of one crack."""
    direction, mass = walls["direction"], walls["mass"]
    before, after = neighbours_in_ring(walls)
    pairs, shared = np.unique(np.minimum(a, b) * len(walls) + np.maximum(a, b), return_counts=True)
    a, b = np.divmod(pairs, len(walls))
    facing = (direction[a] / direction[b]).real < -PARALLEL
    a, b, shared = a[facing], b[facing], shared[facing]
    density = mass / walls["length"]
    sharing = np.where(shared > 2, SHARING, TOUCHING) + SHARED_MISFIT * shared * np.minimum(density[a], density[b])

    one = np.arange(first_new, len(walls))
    is_stair = walls["length"][after[one]] <= RISER
    one, next_one = np.r_[one, one[is_stair]], np.r_[after[one], after[after[one]][is_stair]]
    onward = ((direction[one] / direction[next_one]).real > 0) & ~(walls["curved"][one] | walls["curved"][next_one])
    one, next_one = one[onward], next_one[onward]
    drift = mass * np.maximum(DRIFT, STAIRS_DRIFT * walls["stairs"])

    links = np.concatenate(
        [
            _links(a, b, sharing),
            _links(before[a], after[b], FRONTS),
            _links(after[a], before[b], FRONTS),
            _links(one, next_one, RUNNING_ON + np.minimum(drift[one], drift[next_one])),
        ]
    )
    _appraise(walls, links)
    # Two stairs of a long wall may not fit one line by themselves, but each may fit the line of the whole.
    in_one_ring = walls["ring"][links["a"]] == walls["ring"][links["b"]]
    return links[links["surplus"] > np.where(in_one_ring, -2 * links["allowance"], 0)]


def _links(a: np.ndarray, b: np.ndarray, allowance: np.ndarray | float) -> np.ndarray:
    links = np.empty(len(a), LINK)
    links["a"], links["b"], links["allowance"] = a, b, allowance
    return links


@jit
def _appraise(walls: np.ndarray, links: np.ndarray) -> None:
    for link in links:
        link.surplus = link.allowance - _combine(walls[link.a], walls[link.b])[1]


@jit
def _combine(a: Record, b: Record) -> tuple[complex, float]:
    """Return the spread of one line through both, and what it costs more than two."""
    if abs((a.direction / b.direction).real) < PARALLEL or a.on_edge != b.on_edge:
        return 0j, np.inf
    apart = (a.centre - b.centre) * (a.centre - b.centre) * (a.mass * b.mass / (a.mass + b.mass) / 2)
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
            leader[j], is_shared = i, a.shared or b.shared or a.ring != b.ring
            a.centre += (b.centre - a.centre) * (b.mass / (a.mass + b.mass))
            a.spread, a.mass, a.length, a.shared = spread, a.mass + b.mass, a.length + b.length, is_shared
            a.direction = heading_of(spread, a.direction)
    for i, wall in enumerate(walls):
        line = walls[_find(leader, i)]
        wall.direction = line.direction if (line.direction / wall.direction).real > 0 else -line.direction
        wall.centre, wall.spread, wall.shared = line.centre, line.spread, line.shared
        wall.mass, wall.length = line.mass, line.length


@jit
def _find(leader: np.ndarray, i: int) -> int:
    while leader[i] != i:
        leader[i] = leader[leader[i]]
        i = leader[i]
    return i
