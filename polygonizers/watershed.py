"""Splits a block of adjoining buildings along the ridges of a height map."""

import numpy as np

from .jit import jit

LEVELS = 256


def split(height: np.ndarray, mask: np.ndarray, contrast: float, min_pixels: float, P) -> np.ndarray:
    """Label the basins of `height` (uint8) within `mask`, whose rim must be False.

    Two basins stay apart if the ridge between them stands `contrast` above the floor of the shallower one. It is the
    ridge's mean that counts, so a wall with a weak stretch still divides.
    """
    labels, floor, size, borders = _flood(height.ravel(), mask.ravel(), mask.shape[1])
    count = len(floor)
    owner = np.arange(count, dtype=np.int32)
    low, high, ridge = borders.T.astype(np.int64)
    peak = ridge
    ridge, length = np.exp(-ridge / P[1]), np.ones(len(ridge))
    while len(low):
        # Basins are numbered from the deepest. Each joins one deeper neighbour, so a puddle never bridges two houses.
        pairs, pair = np.unique(np.maximum(low, high) * count + np.minimum(low, high), return_inverse=True)
        ridge, length = np.bincount(pair, ridge), np.bincount(pair, length)
        pk = np.zeros(len(pairs)); np.maximum.at(pk, pair, peak); peak = pk
        high, low = np.divmod(pairs, count)
        mean = -P[1] * np.log(ridge / length)
        weak = np.flatnonzero(mean - P[0]*floor[high] < np.maximum(contrast, P[2]*(peak-floor[high])))
        if not len(weak):  # Size only tells once the basins have grown.
            weak = np.flatnonzero(size[high] < min_pixels)
        if not len(weak):
            break
        weak = weak[np.argsort(mean[weak], kind="stable")]
        weak = weak[np.unique(high[weak], return_index=True)[1]]
        target = np.arange(count, dtype=np.int32)
        target[high[weak]] = low[weak]
        while (target != target[target]).any():
            target = target[target]
        owner, size, low, high = target[owner], np.bincount(target, size, count), target[low], target[high]
        low, high, ridge, length, peak = (values[low != high] for values in (low.astype(np.int64), high, ridge, length, peak))
    return owner[labels].reshape(mask.shape)


@jit
def _flood(height: np.ndarray, mask: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return labels, each basin's floor and size, and (basin, basin, height) for each pixel side between two."""
    starts = np.zeros(LEVELS + 1, np.int64)
    for pixel in range(len(mask)):
        starts[height[pixel] + 1] += mask[pixel]
    for level in range(LEVELS):
        starts[level + 1] += starts[level]
    total = starts[LEVELS]
    by_level, ends = np.empty(total, np.int32), starts.copy()
    for pixel in range(len(mask)):
        if mask[pixel]:
            by_level[ends[height[pixel]]] = pixel
            ends[height[pixel]] += 1

    labels = np.zeros(len(mask), np.int32)
    floor, size = np.zeros(total + 1, np.int32), np.zeros(total + 1, np.int32)
    borders = np.empty((2 * total, 3), np.int32)
    # One queue a level, first in first out, so that a flat ridge is split down its middle.
    queue, ends = np.empty(total, np.int32), starts.copy()
    basins = sides = 0
    for level in range(LEVELS):
        unseen = starts[level]
        for at in range(starts[level], starts[level + 1]):
            if at == ends[level]:  # The water has stopped, so what is still dry at this level is a new basin.
                while labels[by_level[unseen]]:
                    unseen += 1
                basins += 1
                labels[by_level[unseen]], floor[basins], queue[at] = basins, level, by_level[unseen]
                ends[level] += 1
            pixel = queue[at]
            basin = labels[pixel]
            size[basin] += 1
            for near in (pixel - width, pixel - 1, pixel + 1, pixel + width):
                if mask[near] and not labels[near]:
                    labels[near] = basin
                    queue[ends[height[near]]] = near
                    ends[height[near]] += 1
    for pixel in by_level:
        for near in (pixel + 1, pixel + width):
            if labels[near] and labels[near] != labels[pixel]:
                borders[sides, 0], borders[sides, 1] = labels[pixel], labels[near]
                borders[sides, 2] = max(height[pixel], height[near])
                sides += 1
    return labels, floor[: basins + 1], size[: basins + 1], borders[:sides]
