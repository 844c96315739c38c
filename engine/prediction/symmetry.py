"""Test-time augmentation: the mean of a network's answers to the eight flips and turns of its input."""

import itertools
from collections.abc import Callable

import numpy as np


def average_views(run: Callable[[np.ndarray], np.ndarray], images: np.ndarray, has_field: bool) -> np.ndarray:
    total = np.zeros((), np.float32)
    for transposed, flipped in itertools.product((False, True), ((), (2,), (3,), (2, 3))):
        view = np.flip(images.swapaxes(2, 3) if transposed else images, flipped)
        answer = run(np.ascontiguousarray(view))
        if answer.ndim == 4:
            answer = np.flip(answer, flipped)
            answer = answer.swapaxes(2, 3) if transposed else answer
        if has_field:
            answer[:, -4:] *= _field_signs(transposed, mirrored=len(flipped) == 1)
        total = total + answer
    return total / 8


def _field_signs(transposed: bool, mirrored: bool) -> np.ndarray:
    """What a view does to Re c0, Im c0, Re c2 and Im c2, which go with the fourth and second power of a direction z.

    A mirror sends z to ±conj(z), and a transpose to i·conj(z).
    """
    conjugate = -1 if transposed != mirrored else 1
    turn = -1 if transposed else 1
    return np.array([1, conjugate, turn, turn * conjugate], np.float32)[:, None, None]
