"""Splits a block of adjoining buildings along the ridges of a height map."""

import numpy as np

from .jit import jit

LEVELS, PER_UNIT = 256, 128
"""Heights are counted in so many steps."""
FLAT = 0.05
"""Anything lower is level ground, which saves flooding a puddle for every speck of noise."""
MIN_RIDGE, MIN_SHARE = 0.15, 0.5
"""A ridge divides if it stands this high above the shallower basin, and reaches this share of its own highest point."""
SOFTNESS = 0.05
"""A ridge's height is a soft minimum along it: the outer walls at its ends don't count, and one low pixel barely."""


def split(height: np.ndarray, mask: np.ndarray, min_pixels: float) -> np.ndarray:
    """Label the basins of `height`, from 0 to 2, within `mask`, whose rim must be False."""
    levels = (height * PER_UNIT).clip(FLAT * PER_UNIT, LEVELS - 1).astype(np.uint8)
    labels, floor, size, borders = _flood(levels.ravel(), mask.ravel(), mask.shape[1])
    count, floor = len(floor), floor / PER_UNIT
    owner = np.arange(count, dtype=np.int32)
    deep, shallow, peak = borders[:, 0], borders[:, 1], borders[:, 2] / PER_UNIT
    leak = np.exp(-peak / SOFTNESS)
    length: np.ndarray = np.ones(len(peak))
    while len(deep):
        # Basins are numbered from the deepest. Each joins one deeper neighbour, so a puddle never bridges two houses.
        pairs = np.maximum(deep, shallow).astype(np.int64) * count + np.minimum(deep, shallow)
        pairs, pair = np.unique(pairs, return_inverse=True)
        shallow, deep = np.divmod(pairs, count)
        leak, length, peaks = np.bincount(pair, leak), np.bincount(pair, length), np.zeros(len(pairs))
        np.maximum.at(peaks, pair, peak)
        ridge = -SOFTNESS * np.log(leak / length)
        weak = np.flatnonzero(ridge - floor[shallow] < np.maximum(MIN_RIDGE, MIN_SHARE * (peaks - floor[shallow])))
        if not len(weak):  # Size only tells once the basins have grown.
            weak = np.flatnonzero(size[shallow] < min_pixels)
        if not len(weak):
            break
        weak = weak[np.argsort(ridge[weak], kind="stable")]
        weak = weak[np.unique(shallow[weak], return_index=True)[1]]
        target = np.arange(count, dtype=np.int32)
        target[shallow[weak]] = deep[weak]
        while (target != target[target]).any():
            target = target[target]
        owner, size, deep, shallow = target[owner], np.bincount(target, size, count), target[deep], target[shallow]
        apart = deep != shallow
        deep, shallow, leak, length, peak = (column[apart] for column in (deep, shallow, leak, length, peaks))
    return owner.take(labels).reshape(mask.shape)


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
