"""Making one object of the views that overlapping windows have of it.

The middles of the overlaps divide a scene into cores. A window reports the objects that touch its core, so it sees at
least half an overlap of each. Views from two windows are compared only on the ground that both windows see.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from imagery.objects import Objects
from imagery.tiling import Span, Tile

SAME_IOU = 0.5
# Low, because the boxes around two halves of a slanting object have little in common.
CUT_COVER = 0.25
RIVAL_COVER = 0.1
_OUTWARDS = np.array([-1, -1, 1, 1])


@dataclass(frozen=True)
class Frames:
    """A window's rectangles, as x0, y0, x1, y1. They reach far beyond the scene's own border, which is no seam."""

    seen: np.ndarray
    core: np.ndarray
    alone: np.ndarray  # What no other window sees.

    @classmethod
    def of(cls, tile: Tile, overlap: int) -> "Frames":
        def ends(span: Span) -> tuple[float, float]:
            return span.start or -1e9, span.stop if span.handover < span.stop else 1e9

        seen = np.transpose([ends(tile.cols), ends(tile.rows)]).ravel()
        return cls(seen, seen - _OUTWARDS * overlap / 2, seen - _OUTWARDS * overlap)


class Seams:
    """Give it each window's objects, in a Tiling's order. It holds only those in the overlaps of the last rows."""

    def __init__(self, overlap: int, are_boxes: bool) -> None:
        self._overlap, self._are_boxes, self._row = overlap, are_boxes, 0
        # The views that wait, and for each the `seen` of its window.
        self._views, self._windows = [Objects.of([])], [np.empty((0, 4))]

    def add(self, tile: Tile, found: Objects) -> Objects:
        """Take a window's objects, cut to it and in the scene's pixels. Return those that no later one can change."""
        settled = [self.settle(tile.rows.start)] if tile.rows.start > self._row else []
        self._row, frames = tile.rows.start, Frames.of(tile, self._overlap)
        found = found[shapely.intersects(found.polygons, shapely.box(*frames.core))]
        is_shared = _margins(shapely.bounds(found.polygons), frames.alone) < 0
        self._views.append(found[is_shared])
        self._windows.append(np.tile(frames.seen, (is_shared.sum(), 1)))
        return concatenated([*settled, found[~is_shared]])

    def settle(self, row: float = np.inf) -> Objects:
        """The waiting objects that end above that row."""
        views, windows = concatenated(self._views), np.concatenate(self._windows)
        groups, is_linked = self._groups(views, windows)
        count = groups.max(initial=-1) + 1
        extents = np.full((count, 4), -np.inf)
        np.maximum.at(extents, groups, shapely.bounds(views.polygons) * _OUTWARDS)
        extents *= _OUTWARDS
        waits = extents[groups, 3] > row
        self._views, self._windows = [views[waits]], [windows[waits]]

        # Of the windows that see all of an object, the one with most room around it decides. The first wins a tie.
        margins = _margins(extents[groups], windows)
        by_room = np.lexsort((-margins, groups))
        starts = np.flatnonzero(np.diff(groups[by_room], prepend=-1))
        best = by_room[starts]
        is_single = np.bincount(groups, minlength=count) == 1
        in_pieces = (margins[best] < 0) & ~is_single
        lost_to_a_rival = is_linked & is_single[groups]
        chosen = (windows == windows[best[groups]]).all(1) & ~in_pieces[groups] & ~lost_to_a_rival & ~waits
        members = np.split(by_room, starts[1:])
        joined = [self._joined(views[members[group]]) for group in np.flatnonzero(in_pieces & ~waits[best])]
        return concatenated([views[chosen], *joined])

    def _groups(self, views: Objects, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Number the objects, following the best links first, and say which views have a link.

        Two views that overlap in one window are rivals, not pieces. Joining them would let a chain swallow a street.
        """
        pairs = shapely.STRtree(views.polygons).query(views.polygons, "intersects")
        crosses = (windows[pairs[0]] != windows[pairs[1]]).any(1)
        near = pairs[:, ~crosses & (pairs[0] != pairs[1])]
        smaller = shapely.area(views.polygons)[near].min(0)
        rivals = [set[int]() for _ in range(len(views))]
        for one, other in near.T[shapely.area(shapely.intersection(*views.polygons[near])) > RIVAL_COVER * smaller]:
            rivals[one].add(other)
        groups, members = np.arange(len(views)), [[index] for index in range(len(views))]
        links = self._links(views, windows, *pairs[:, crosses])
        for link in links:
            kept, ended = groups[link]
            if kept != ended and rivals[kept].isdisjoint(members[ended]):
                groups[members[ended]] = kept
                members[kept] += members[ended]
                rivals[kept] |= rivals[ended]
        return np.unique(groups, return_inverse=True)[1], np.isin(np.arange(len(views)), links[:, 0])

    def _links(self, views: Objects, windows: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """Of those pairs, the ones from a view to that of the same object in another window, the best first."""
        both_see = shapely.box(*((windows[[ours, theirs]] * _OUTWARDS).min(0) * _OUTWARDS).T)
        our_part, their_part = (shapely.intersection(views.polygons[side], both_see) for side in (ours, theirs))
        our_area = shapely.area(our_part)
        common = shapely.area(shapely.intersection(*views.polygons[[ours, theirs]]))
        iou = common / np.maximum(our_area + shapely.area(their_part) - common, 1e-9)

        # A view that ends at its window's rim is a piece, which the window beyond may see as part of something larger.
        their_core = shapely.box(*(windows[theirs] - _OUTWARDS * self._overlap / 2).T)
        beyond = shapely.difference(their_core, shapely.box(*windows[ours].T))
        is_cut = shapely.dwithin(views.polygons[ours], beyond, self._overlap / 8)
        same = (iou > SAME_IOU) | (is_cut & (common > CUT_COVER * our_area))

        ranked = np.lexsort((views.labels[ours] != views.labels[theirs], -iou))
        _, firsts = np.unique(np.column_stack([ours, windows[theirs]])[ranked], return_index=True, axis=0)
        best = ranked[np.sort(firsts)]
        return np.column_stack([ours, theirs])[best[same[best]]]

    def _joined(self, pieces: Objects) -> Objects:
        """One object from pieces, which vote on its class and score by their areas."""
        whole, areas = shapely.union_all(pieces.polygons), shapely.area(pieces.polygons)
        label = np.bincount(pieces.labels, areas * pieces.scores).argmax()
        shape = whole.envelope if self._are_boxes else whole.simplify(0.5)
        return Objects.of([shape], [label], [np.average(pieces.scores, weights=areas)])


def concatenated(parts: Sequence[Objects]) -> Objects:
    columns = ((part.boxes, part.polygons, part.labels, part.scores) for part in (Objects.of([]), *parts))
    return Objects(*map(np.concatenate, zip(*columns, strict=True)))


def _margins(inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
    """How far each rectangle stays from the nearest side of the one around it. Below 0, it sticks out."""
    return ((outer - inner) * _OUTWARDS).min(-1)
