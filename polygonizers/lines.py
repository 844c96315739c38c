"""From the samples of rings to a table of walls, each ring on its own. Lines and costs are as in runs.py."""

import numpy as np

from .detail import cut_outline, run_of
from .jit import Record, jit
from .runs import heading_of, place_before
from .samples import CUT, FORBIDDEN, FORCED, SAMPLE, SHARED

WALL = np.dtype(
    [
        ("ring", "i8"),
        ("bottom", "i8"),  # The last row of its ring.
        ("row", "i8"),  # The same, or that of a ring that it touches.
        ("settled", "i8"),  # The last row that its line depends on.
        ("start", "c16"),  # Where the outline comes onto it.
        ("centre", "c16"),
        ("spread", "c16"),
        ("direction", "c16"),
        ("mass", "f8"),
        ("length", "f8"),  # In samples.
        ("blur", "f8"),
        ("stairs", "f8"),  # The share of such samples.
        ("curved", "?"),
        ("on_edge", "?"),  # Of the data.
        ("shared", "?"),  # Whether walls of other rings lie on its line.
    ],
    align=True,
)

LOOSE_END = 3
"""Within this many samples of a junction, each of two neighbours may have a corner of its own."""
ROUNDING = 1.5
"""So many times the blur from a corner, an outline says little about the wall."""
FIELD_PULL = 10.0
"""At a blur of one pixel, the frame field has as much say as the outline in a wall of about 15 px."""
FIELD_VETO = 3.0
"""The field is ignored where following it would cost more than this."""


@jit
def fit_walls(samples: np.ndarray, starts: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the walls, ring by ring, and each sample's wall. `axes` are the steps along a row and down a column."""
    walls, wall_of, count = np.empty(len(samples), WALL), np.empty(len(samples), np.int64), 0
    for index in range(len(starts) - 1):
        start, length = starts[index], starts[index + 1] - starts[index]
        turns = _turns(samples[start : start + length])
        is_box = len(turns) == 4  # A rectangle of pixels, however small, needs no search.
        shift, ring = 0 if is_box else _outermost(samples[start : start + length]), np.empty(length, SAMPLE)
        for i in range(length):
            ring[i] = samples[start + (shift + i) % length]
        for i in range(length):
            if ring[i].junction and ring[i].kind == SHARED:
                _agree_with_neighbour(ring, i)
        cuts = turns if is_box else cut_outline(ring, True)
        for k, cut in enumerate(cuts):
            run, wall = run_of(ring, cuts, k), walls[count]
            wall.ring, wall.start, wall.settled, wall.shared = index, place_before(ring, cut), 0, False
            _fit_line(wall, run, axes)
            for i in range(cut, cut + len(run)):
                wall_of[start + (shift + i) % length] = count
            count += 1
    return walls[:count], wall_of


@jit
def _outermost(ring: np.ndarray) -> int:
    """Return the place farthest from the middle, once the ring is stretched to be round: a corner, all but surely."""
    middle, spread, inertia = 0j, 0j, 0.0
    for sample in ring:
        offset = sample.point - ring[0].point
        middle += offset / len(ring)
        spread += offset * offset / len(ring)
        inertia += (offset.real**2 + offset.imag**2) / len(ring)
    spread, inertia = spread - middle * middle, inertia - middle.real**2 - middle.imag**2
    best, most = 0, 0.0
    for i in range(len(ring)):
        offset = place_before(ring, i) - ring[0].point - middle
        reach = inertia * (offset.real**2 + offset.imag**2) - (spread.conjugate() * offset * offset).real
        if reach > most * (1 + 1e-6):
            best, most = i, reach
    return best


@jit
def _turns(ring: np.ndarray) -> np.ndarray:
    turns, count = np.empty(len(ring), np.int64), 0
    for i in range(len(ring)):
        turns[count] = i
        count += ring[i].side != ring[i - 1].side
    return turns[:count]


@jit
def _agree_with_neighbour(ring: np.ndarray, first: int) -> None:
    """Cut the border that starts at `first` on its own, as the neighbour will, and hold the ring to those cuts."""
    count, length = len(ring), 1
    while not ring[(first + length) % count].junction:
        length += 1
    if length <= 2 * LOOSE_END:
        return
    chord = ring[(first + length - 1) % count].point - ring[first].point
    way = 1 if chord.real + 0.1234 * chord.imag > 0 else -1  # Both walk it the same way; hardly a chord is a tie.
    origin, border = first if way > 0 else first + length - 1, np.empty(length, SAMPLE)
    behind = way < 0  # A cut lies at a crack's start, which is its end when walked backwards.
    for i in range(length):
        at = (origin + way * i) % count
        border[i] = ring[at]
        border[i].side, border[i].price = way * ring[at].side, ring[(at + behind) % count].price
        if LOOSE_END < i < length - LOOSE_END:
            ring[(at + behind) % count].rule = FORBIDDEN
    for cut in cut_outline(border, False):
        if LOOSE_END < cut < length - LOOSE_END:
            ring[(origin + way * cut + behind) % count].rule = FORCED
    for i in range(length):
        sample: Record = border[i]
        if sample.curved:
            own = ring[(origin + way * i) % count]
            own.point, own.weight, own.curved = sample.point, sample.weight, True


@jit
def _fit_line(wall: Record, run: np.ndarray, axes: np.ndarray) -> None:
    count, blur, stairs, cut, curved = len(run), 0.0, 0, 0, 0
    for sample in run:
        blur += sample.blur
        stairs += sample.stairs
        cut += sample.kind == CUT
        curved += sample.curved
    wall.length, wall.blur, wall.stairs = count, blur / count, stairs / count
    wall.on_edge, wall.curved = 2 * cut > count, 2 * curved > count

    trim, origin = 0 if wall.curved else min(int(ROUNDING * wall.blur), count // 3), run[count // 2].point
    mass, first, second, c0, c2 = 0.0, 0j, 0j, 0j, 0j
    for i, sample in enumerate(run):
        if sample.kind == CUT if wall.on_edge else trim <= i < count - trim:
            offset = sample.point - origin
            mass += sample.weight
            first += sample.weight * offset
            second += sample.weight * (offset * offset + sample.side * sample.side / 12)
            c0 += sample.weight * sample.c0
            c2 += sample.weight * sample.c2
    wall.mass, wall.centre, wall.spread = mass, origin + first / mass, (second - first * first / mass) / 2
    wall.direction = heading_of(wall.spread, run[-1].point - run[0].point + run[0].side)

    # A wall that runs dead along the pixels' sides needs no advice.
    exact = abs(wall.spread.imag) < 1e-9 and count > 2
    if c0 and not (exact or wall.on_edge or wall.curved):
        frame = _nearest_frame_direction(c0 / mass, c2 / mass, wall.direction, axes)
        if abs(wall.spread) - (wall.spread / (frame * frame)).real < FIELD_VETO:
            wall.spread += FIELD_PULL * wall.blur**2 * min(abs(c0), mass) * frame * frame
            wall.direction = heading_of(wall.spread, wall.direction)


@jit
def _nearest_frame_direction(c0: complex, c2: complex, direction: complex, axes: np.ndarray) -> complex:
    root = np.sqrt(c2 * c2 - 4 * c0)
    best = 0j
    for square in ((root - c2) / 2, (-root - c2) / 2):
        row_and_col = heading_of(square, 1 + 0j)
        frame = row_and_col.imag * axes[0] + row_and_col.real * axes[1]
        frame /= abs(frame)
        if abs((frame / direction).real) >= abs((best / direction).real):
            best = frame
    return best
