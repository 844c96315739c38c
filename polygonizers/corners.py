"""Squares the walls of a ring where the evidence allows it, and puts corners where they meet."""

import numpy as np

from .jit import Record, jit
from .runs import join

SQUARING = 0.4
"""What turning a wall square may cost, as in runs.py."""
NEARLY_SQUARE, SHORT = np.cos(2 * np.radians(22.5)), 4.0
"""A wall turns by more than 22.5° only if it is shorter than so many times its blur."""
WINDOW = 12
"""A wall is squared with at most this many on each side: far parts of a huge outline have nothing in common."""

MAX_MISFIT, MAX_REACH = 3.0, 9.0
"""Where two lines would meet at a higher cost, or more pixels away, the outline steps across instead of spiking."""
NEEDLESS = 2.0
"""A wall goes if its neighbours can meet, or one of them can run on, at a lower cost."""
MIN_STEP, MIN_WALL, HAIR = 0.5, 0.2, 0.25
"""In pixels: the least step between two walls, the shortest wall, and an offset that isn't worth a corner."""


def square(walls: np.ndarray, starts: np.ndarray) -> None:
    """Turn walls parallel or square to the strongest ones of their ring, where that is cheap."""
    ring = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    order = np.lexsort((-np.abs(walls["spread"]), ~walls["shared"]))
    order = order[~(walls["on_edge"] | walls["curved"])[order]]
    _square(walls, order, starts[ring], starts[ring + 1])


@jit
def _square(walls: np.ndarray, leaders: np.ndarray, ring_start: np.ndarray, ring_stop: np.ndarray) -> None:
    taken, family = np.zeros(len(walls), np.int64), np.empty(2 * WINDOW + 1, np.int64)
    for index in leaders:
        if taken[index]:
            continue
        leader, start, count = walls[index], ring_start[index], ring_stop[index] - ring_start[index]
        pooled, members = 0j, 0
        for step in range(-min(WINDOW, count // 2), min(WINDOW, (count - 1) // 2) + 1):
            i = start + (index - start + step) % count
            wall = walls[i]
            agreement = (wall.direction * wall.direction / (leader.direction * leader.direction)).real
            cheap = abs(wall.spread) * (1 - abs(agreement)) < SQUARING
            near = abs(agreement) > NEARLY_SQUARE or wall.length < SHORT * wall.blur
            if cheap and near and not (taken[i] or wall.shared or wall.on_edge or wall.curved):
                pooled += wall.spread if agreement > 0 else -wall.spread
                taken[i], family[members] = True, i
                members += 1
        axis = leader.direction if leader.shared or not pooled else np.sqrt(pooled / abs(pooled))
        for i in family[:members]:
            wall = walls[i]
            turn = wall.direction / axis
            quarter = complex(np.sign(turn.real), 0) if abs(turn.real) > abs(turn.imag) else 1j * np.sign(turn.imag)
            wall.direction = axis * quarter
            wall.spread = abs(wall.spread) * wall.direction * wall.direction


@jit
def place_corners(walls: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the corners of all rings, and the offset of each ring among them."""
    corners, offsets = np.empty(2 * len(walls), np.complex128), np.zeros(len(starts), np.int64)
    for ring in range(len(starts) - 1):
        found = _ring_corners(walls[starts[ring] : starts[ring + 1]], corners[offsets[ring] :])
        offsets[ring + 1] = offsets[ring] + found
    return corners[: offsets[-1]], offsets


@jit
def _ring_corners(walls: np.ndarray, corners: np.ndarray) -> int:
    """Fill `corners` and return their number. The walls are used up."""
    count, begins, ends = len(walls), np.empty(len(walls), np.complex128), np.empty(len(walls), np.complex128)
    while count > 1:
        for i in range(count):
            ends[(i - 1) % count], begins[i] = _meet(walls[(i - 1) % count], walls[i])
        goes, gone = np.zeros(count, np.int64), 0
        for i in range(count):
            wall, following = walls[i], walls[(i + 1) % count]
            if goes[i - 1] or goes[(i + 1) % count]:  # Its corners are out of date.
                continue
            if _runs_on(wall, following):
                goes[i], following.start = True, wall.start
            elif _is_needless(walls[(i - 1) % count], wall, following, begins[i], ends[i], count - gone):
                goes[i], following.start = True, (wall.start + following.start) / 2
            gone += goes[i]
        if not gone:
            break
        count = 0
        for i in range(len(goes)):
            walls[count] = walls[i]
            count += not goes[i]
    found = 0
    for i in range(count if count > 1 else 0):
        corners[found], corners[found + 1] = begins[i], ends[i]
        found += 1 if ends[i] == begins[(i + 1) % count] else 2
    return found


@jit
def _runs_on(wall: Record, following: Record) -> bool:
    """Whether two walls are as good as one. If so, `following` is put on the line of the firmer."""
    firm, loose = (wall, following) if _firmness(wall) > _firmness(following) else (following, wall)
    turn, shift = loose.direction / firm.direction, _foot(firm, loose.centre) - loose.centre
    misfit = abs(shift) ** 2 + (turn.imag * loose.length) ** 2 / 12  # The mean square of the distance to go.
    limit = 1e-12 if loose.shared or loose.on_edge or loose.curved else max(NEEDLESS / loose.mass, HAIR**2)
    if turn.real < NEARLY_SQUARE or misfit > limit:
        return False
    give = 0.0 if firm.shared or firm.on_edge else loose.mass / (loose.mass + firm.mass)
    following.centre, following.direction = firm.centre - give * shift, firm.direction
    following.shared, following.on_edge = firm.shared, firm.on_edge
    following.mass, following.length = wall.mass + following.mass, wall.length + following.length
    return True


@jit
def _firmness(wall: Record) -> float:
    return np.inf if wall.shared or wall.on_edge else wall.mass


@jit
def _is_needless(before: Record, wall: Record, after: Record, begin: complex, end: complex, count: int) -> bool:
    if ((end - begin) / wall.direction).real < MIN_WALL:  # Its corners have met, or passed each other.
        return True
    middle = (begin + end) / 2
    if count <= 4 or wall.shared or wall.on_edge or wall.curved:
        return False
    meeting, misfit = join(before.centre - middle, before.direction, after.centre - middle, after.direction)
    return misfit * wall.mass / wall.length < NEEDLESS and abs(meeting) < MAX_REACH / 2


@jit
def _meet(a: Record, b: Record) -> tuple[complex, complex]:
    """Return the end of wall `a` and the start of `b`: one corner, or two if the outline has to step across."""
    meeting, misfit = join(a.centre - b.start, a.direction, b.centre - b.start, b.direction)
    if misfit * (a.mass + b.mass) / (a.length + b.length) < MAX_MISFIT and abs(meeting) < MAX_REACH:
        return b.start + meeting, b.start + meeting
    end, begin = _foot(a, b.start), _foot(b, b.start)
    keep_end, keep_begin = a.shared or a.on_edge, b.shared or b.on_edge
    if abs(end - begin) < MIN_STEP and not (keep_end and keep_begin):
        corner = end if keep_end else begin if keep_begin else (end + begin) / 2
        return corner, corner
    return end, begin


@jit
def _foot(wall: Record, point: complex) -> complex:
    return wall.centre + ((point - wall.centre) / wall.direction).real * wall.direction
