"""Ground that sites are cut to or kept from, whatever their CRS."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import shapely
from rasterio.crs import CRS

from .classes import some
from .ground import Bounds, apply_affine, reproject
from .sites import NOWHERE, Site
from .vectors import read_vectors

File = str | os.PathLike[str]
# A vector file, several, or {"path": ..., "layer": ..., "where": ...}.
Polygons = File | dict[str, str] | Sequence[File | dict[str, str]]

SPLIT_BLOCKS = 20


class Places:
    """Polygons, which `polygons_in` gives in a CRS. A picture with no georeference may have ground of its own."""

    def __init__(
        self, polygons_in: Callable[[CRS | None], np.ndarray], pictures: dict[str, shapely.Geometry] | None = None
    ) -> None:
        self._polygons_in, self._pictures = polygons_in, pictures
        self._trees: dict[CRS | None, shapely.STRtree] = {}

    @classmethod
    def from_files(cls, argument: str, polygons: Polygons, bounds: Mapping[CRS | None, Bounds]) -> "Places":
        """`bounds` may say, by the time they are read, which part of them is needed."""
        entries = [polygons] if isinstance(polygons, str | os.PathLike | dict) else polygons
        selections = [entry if isinstance(entry, dict) else {"path": os.fspath(entry)} for entry in entries]
        for keys in map(list, selections):
            if "path" not in keys or set(keys) - {"path", "layer", "where"}:
                raise ValueError(f"{argument} takes a vector file, or the keys path, layer and where, not {some(keys)}")
        return cls(partial(_read, selections, bounds))

    @classmethod
    def under(cls, sites: Sequence[Site]) -> "Places":
        groups = _by_frame(sites)
        grounds = {frame: np.array([site.ground for site in group]) for frame, group in groups.items()}
        pictures = {frame: shapely.union_all(each) for frame, each in grounds.items() if isinstance(frame, str)}
        return cls(partial(_gathered, {crs: each for crs, each in grounds.items() if crs not in pictures}), pictures)

    def on(self, site: Site) -> shapely.Geometry:
        """The union of the polygons that reach into a site's image."""
        if self._pictures is not None and isinstance(frame := _frame_of(site), str):
            return self._pictures.get(frame, NOWHERE)
        if (crs := site.image.crs) not in self._trees:
            self._trees[crs] = shapely.STRtree(self._polygons_in(crs))
        footprint, tree = site.image.grid.footprint(), self._trees[crs]
        near = tree.geometries[tree.query(footprint, predicate="intersects")]
        near = near[~shapely.touches(near, footprint)]
        return NOWHERE if not len(near) else near[0] if len(near) == 1 else shapely.union_all(near)

    def keep(self, site: Site) -> Site | None:
        return site.within(self.on(site))

    def remove(self, site: Site) -> Site | None:
        return site.without(self.on(site))

    def hide(self, site: Site) -> Site | None:
        return site.without(self.on(site), hide=True)


def _read(selections: list[dict[str, str]], bounds: Mapping[CRS | None, Bounds], crs: CRS | None) -> np.ndarray:
    found = [read_vectors(crs=crs, field=None, bounds=bounds.get(crs), **each) for each in selections]
    return np.concatenate([vectors.polygons for vectors in found])


def _frame_of(site: Site) -> CRS | str | None:
    """What coordinates are relative to: a CRS, an unknown one, or the path of a picture that has no georeference."""
    return site.image.crs if site.image.grid.is_placed else os.path.realpath(site.image.source)


def _by_frame(sites: Sequence[Site]) -> dict[CRS | str | None, list[Site]]:
    groups = defaultdict(list)
    for site in sites:
        groups[_frame_of(site)].append(site)
    return groups


def _gathered(grounds: dict[CRS | None, np.ndarray], crs: CRS | None) -> np.ndarray:
    return np.concatenate([np.empty(0, object), *(moved(polygons, own, crs) for own, polygons in grounds.items())])


def moved(polygons: np.ndarray, source: CRS | None, target: CRS | None) -> np.ndarray:
    if source == target:
        return polygons
    # Straight sides bend in another CRS, and far ground may have no place in it.
    dense = shapely.segmentize(polygons, shapely.length(polygons) / 64)
    points, owners = shapely.get_coordinates(dense, return_index=True)
    lost = np.isnan(shapely.get_x(reproject(shapely.points(points), source, target)))
    moved = reproject(np.delete(dense, owners[lost]), source, target)
    return shapely.make_valid(moved, method="structure", keep_collapsed=False)


def choose_blocks(sites: Sequence[Site], fraction: float, seed: int) -> Places:
    """Random pieces of the sites that hold about that share of their ground. Small scenes stay whole."""
    distinct = [site for group in _by_frame(sites).values() for site in _first_visits(group)]
    side = math.sqrt(sum(site.pixel_ground.area for site in distinct) / SPLIT_BLOCKS)
    blocks = [block for site in distinct for block in _blocks(site, side)]
    order = np.random.default_rng(seed).permutation(len(blocks))
    areas = np.cumsum([blocks[number].pixel_ground.area for number in order])
    count = np.abs(areas[: max(len(areas) - 1, 1)] - fraction * areas[-1]).argmin() + 1
    return Places.under([blocks[number] for number in order[:count]])


def _first_visits(sites: list[Site]) -> list[Site]:
    """Leave out the sites that show an earlier one's place again, as on another date."""
    grounds = [site.ground for site in sites]
    inner, outer = shapely.STRtree(grounds).query(shapely.point_on_surface(grounds), predicate="within")
    again = set(inner[outer < inner].tolist())
    return [site for number, site in enumerate(sites) if number not in again]


def _blocks(site: Site, side: float) -> list[Site]:
    top, left, bottom, right = site.extent()
    spans = (top, bottom), (left, right)
    rows, cols = (np.linspace(low, high, max(round((high - low) / side), 1) + 1).round() for low, high in spans)
    if len(rows) == len(cols) == 2:
        return [site]
    corners = np.dstack(apply_affine(site.image.transform, *np.meshgrid(cols, rows)))
    cells = shapely.polygons(np.stack([corners[:-1, :-1], corners[:-1, 1:], corners[1:, 1:], corners[1:, :-1]], axis=2))
    return [block for cell in cells.ravel() if (block := site.within(cell))]
