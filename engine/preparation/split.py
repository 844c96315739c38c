"""Sending whole tiles to training or validation, so that the two share no ground on any date or in any CRS."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from engine.preparation.records import TRAIN, UNUSED, VAL, Scene, Tile
from imagery.ground import apply_affine
from imagery.places import SPLIT_BLOCKS, moved

# In pixels. Tiles that only adjoin must not seem to overlap through rounding.
INSET = 0.25


class _Tiles(NamedTuple):
    """Those of one CRS."""

    crs: CRS | None
    tiles: list[Tile]
    footprints: np.ndarray

    def having(self, split: str | None) -> np.ndarray:
        return np.array([tile.split == split for tile in self.tiles], bool)


def assign_splits(new: list[Scene], scenes: list[Scene], share: float, seed: int) -> None:
    """Give a split to the tiles of `new`, which are among `scenes`, that have none. Others keep theirs.

    A tile on ground that one side has already joins that side, and one on the ground of both is not used.
    """
    waiting = {id(tile) for scene in new for tile in scene.finished_tiles}
    frames = _by_crs(scenes, waiting)
    alike = [tile for scene in scenes if scene.validation == share for tile in scene.tiles]
    rng = np.random.default_rng(seed)
    for frame in frames:
        if not (is_open := frame.having(None)).any():
            continue
        on_train, on_val = (_overlaps(frame, frames, split) for split in (TRAIN, VAL))
        _set(frame, is_open & on_train & on_val, UNUSED)
        _set(frame, is_open & on_train & ~on_val, TRAIN)
        _set(frame, is_open & on_val & ~on_train, VAL)
        if (free := frame.having(None)).any():
            _set(frame, _choose(frame, np.flatnonzero(free), alike, share, rng), VAL)
            _set(frame, frame.having(None) & _overlaps(frame, frames, VAL), UNUSED)
            _set(frame, frame.having(None), TRAIN)


def _by_crs(scenes: list[Scene], waiting: set[int]) -> list[_Tiles]:
    groups: dict[str | None, list[tuple[Tile, np.ndarray]]] = defaultdict(list)
    for number, scene in enumerate(scenes):
        transform, key = Affine(*scene.transform), scene.crs
        if key is None and transform.is_identity:  # Plain pictures share no ground: lay them side by side.
            transform, key = Affine.translation(number * 2**24, 0), ""
        for tile in scene.tiles:
            if tile.split or id(tile) in waiting:
                (top, bottom), (left, right) = np.add(tile.window.ranges, (INSET, -INSET))
                corners = apply_affine(transform, [left, right, right, left], [top, top, bottom, bottom])
                groups[key].append((tile, np.column_stack(corners)))
    return [
        _Tiles(CRS.from_wkt(key) if key else None, [tile for tile, _ in group], shapely.polygons([c for _, c in group]))
        for key, group in groups.items()
    ]


def _overlaps(frame: _Tiles, frames: list[_Tiles], split: str) -> np.ndarray:
    comparable = [other for other in frames if other is frame or (other.crs and frame.crs)]
    ground = [moved(other.footprints[other.having(split)], other.crs, frame.crs) for other in comparable]
    found = shapely.STRtree(np.concatenate(ground)).query(frame.footprints, predicate="intersects")[0]
    return np.bincount(found, minlength=len(frame.tiles)) > 0


def _choose(frame: _Tiles, free: np.ndarray, alike: list[Tile], share: float, rng: np.random.Generator) -> np.ndarray:
    """Random blocks of the free tiles, which bring the share of validation among the `alike` closest to `share`."""
    centres = shapely.get_coordinates(shapely.centroid(frame.footprints))
    blocks = list(_blocks(free, centres, len(free) / SPLIT_BLOCKS))
    areas = np.array([sum(_area(frame.tiles[number]) for number in block) for block in blocks])
    train, val = (sum(_area(tile) for tile in alike if tile.split == split) for split in (TRAIN, VAL))
    lacking, chosen = share * (train + val + areas.sum()) - val, []
    for number in rng.permutation(len(blocks)):
        if areas[number] < 2 * lacking:
            chosen.append(number)
            lacking -= areas[number]
    if 0 < share < 1:  # Neither side stays empty if there is enough for both.
        chosen = (chosen or [areas.argmin()] * (not val))[: len(blocks) - (not train)]
    return np.isin(np.arange(len(frame.tiles)), np.concatenate([[], *(blocks[number] for number in chosen)]))


def _blocks(numbers: np.ndarray, centres: np.ndarray, most: float) -> Iterator[np.ndarray]:
    """Halve the tiles across their longer side until the blocks are small. Tiles of one place stay together."""
    along = centres[numbers, np.ptp(centres[numbers], axis=0).argmax()]
    places = np.unique(along)
    if len(numbers) <= most or len(places) == 1:
        yield numbers
        return
    is_before = along < places[len(places) // 2]
    yield from _blocks(numbers[is_before], centres, most)
    yield from _blocks(numbers[~is_before], centres, most)


def _area(tile: Tile) -> int:
    return tile.window.height * tile.window.width


def _set(frame: _Tiles, which: np.ndarray, split: str) -> None:
    for number in np.flatnonzero(which):
        frame.tiles[number].split = split
