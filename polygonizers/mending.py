"""Repairs and cuts on single polygons, in pixels. Each returns one valid polygon, which may be empty."""

from collections.abc import Callable

import numpy as np
import shapely

SLIVER = 0.5
"""What a cut leaves thinner than this goes too."""
COLLINEAR = 1e-8
MANY_HOLES, MANY_POINTS = 50, 2000
"""Beyond these, GEOS takes more than linear time."""


def repair(polygon: shapely.Polygon) -> shapely.Polygon:
    return _sparing_holes(polygon, _valid, [])


def clip(polygon: shapely.Polygon, frame: shapely.Polygon) -> shapely.Polygon:
    return _sparing_holes(polygon, lambda part: _trim(part & frame), [frame.exterior])


def cut_away(polygon: shapely.Polygon, others: np.ndarray) -> shapely.Polygon:
    return _sparing_holes(polygon, lambda part: _trim(part - shapely.union_all(others)), others)


def _sparing_holes(
    polygon: shapely.Polygon, mend: Callable[[shapely.Polygon], shapely.Polygon], nearby: np.ndarray | list
) -> shapely.Polygon:
    """Set aside the holes that touch nothing while the rest is mended: a mask's background can have a million."""
    if shapely.get_num_interior_rings(polygon) < MANY_HOLES:
        return mend(polygon)
    rings = shapely.get_rings(polygon)
    holes = shapely.polygons(rings[1:])
    tree, involved = shapely.STRtree(holes), ~shapely.is_valid(holes)
    one, other = tree.query(holes, predicate="intersects")
    involved[one[one != other]] = True
    involved[tree.query([rings[0], *nearby], predicate="intersects")[1]] = True
    mended = mend(shapely.Polygon(rings[0], list(rings[1:][involved])))
    shapely.prepare(mended)
    spared = rings[1:][~involved][shapely.contains_properly(mended, holes[~involved])]
    return shapely.Polygon(mended.exterior, [*shapely.get_rings(mended)[1:], *spared]) if len(spared) else mended


def _valid(geometry: shapely.Geometry) -> shapely.Polygon:
    if not geometry.is_valid:
        geometry = shapely.make_valid(geometry, method="structure", keep_collapsed=False)
    return _largest(geometry)


def _trim(geometry: shapely.Geometry) -> shapely.Polygon:
    """Take away slivers and needless vertices, and add no ground."""
    whole = _largest(geometry)
    if shapely.get_num_coordinates(whole) > MANY_POINTS:
        return whole
    body = _valid(whole.buffer(-SLIVER / 2, join_style="mitre").buffer(SLIVER / 2, join_style="mitre"))
    return _valid(_largest(body & whole).simplify(COLLINEAR))


def _largest(geometry: shapely.Geometry) -> shapely.Polygon:
    parts = (part for part in shapely.get_parts(geometry) if isinstance(part, shapely.Polygon))
    return max(parts, key=shapely.area, default=shapely.Polygon())
