"""Which axis an angle mask measures from. Nothing marks it, and the wrong one would teach a wrong field in silence."""

import logging
from collections import Counter
from collections.abc import Iterable

import numpy as np

from .errors import DataError
from .pixel_loops import votes_of_steps

log = logging.getLogger(__name__)

ROW, COLUMN = "row", "column"
_ANGLES = np.arange(256) * np.pi / 255
# The (row, column) direction that each byte stands for.
TANGENTS = {
    ROW: np.array([np.cos(_ANGLES), np.sin(_ANGLES)], np.float32),
    COLUMN: np.array([np.sin(_ANGLES), np.cos(_ANGLES)], np.float32),
}
_IS_TELLING = abs(np.cos(2 * _ANGLES)) > 0.3  # Within 9° of a diagonal, both readings are nearly the same.
STEP = 5  # In pixels: enough to leave a thick outline in the wrong direction, and less than a shed's wall.
MOST_PIXELS, LEAST_VOTES, MAJORITY = 1024, 16, 3
TILES_ASKED = 32
_STEPS = np.rint(STEP * np.array(list(TANGENTS.values()))).astype(int)


def count_votes(angles: np.ndarray, outlines: np.ndarray) -> np.ndarray:
    """How many steps along the saved angles stay on the outlines only from the row axis, and only from the other."""
    # 0 also stands for "no angle", so it counts only where there is nothing else.
    has_angle = outlines & (angles > 0)
    pixels = np.flatnonzero(has_angle if has_angle.any() else outlines)
    pixels = pixels[_IS_TELLING[angles.ravel()[pixels]]]
    return votes_of_steps(pixels[:: len(pixels) // MOST_PIXELS + 1], angles, outlines, _STEPS)


def axis_by(votes: np.ndarray) -> str | None:
    """None where the votes don't tell."""
    is_clear = votes.max() >= max(LEAST_VOTES, MAJORITY * votes.min())
    return (ROW, COLUMN)[votes.argmax()] if is_clear else None


def usual_axis(tiles: Iterable[np.ndarray], index: str, stated: str | None) -> str:
    """The axis for the tiles that can't tell their own, from the votes of some that can. Logs what it found."""
    found, total = Counter[str](), np.zeros(2, int)
    for votes in tiles:
        found.update(filter(None, [axis_by(votes)]))
        total += votes
        if found.total() == TILES_ASKED:
            break
    if not found and (pooled := axis_by(total)):  # Small tiles may tell only together.
        found[pooled] = 1
    if stated and (other := next((axis for axis in found if axis != stated), None)):
        raise DataError(
            f"{'Some' if stated in found else 'The'} angles in {index} don't follow the outlines, but would if they "
            f"were measured from the {other} axis. Remove `angles_from`, or set `angles_from: {other}`."
        )
    usual = stated or max(TANGENTS, key=found.__getitem__)
    if len(found) > 1:
        log.info(
            "%s mixes both angle conventions: of %d tiles, %d measure from the row axis and %d from the column axis. "
            "Each is read by its own.", index, found.total(), found[ROW], found[COLUMN],
        )  # fmt: skip
    elif found or stated:
        log.info("%s: angles are measured from the %s axis.", index, usual)
    elif total.sum() < 4 * LEAST_VOTES:
        log.info("%s: too few walls tell the two angle conventions apart, so the row axis is assumed.", index)
    else:
        raise DataError(
            f"The angles in {index} follow the outlines from neither the row axis nor the column axis. They must be "
            "round(255 θ / π). Set `return_crossfield_mask: false` to work them out, or `angles_from` to insist."
        )
    return usual
