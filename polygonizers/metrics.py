"""Scores of predicted polygons against true ones. Coordinates, distances and areas are in pixels."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from itertools import islice

import numpy as np
import shapely

from .matching import DETECTION, Pairs, coco_scores, detections, match
from .nearest import Segments
from .outline_errors import max_tangent_angle, mean_angle, polis

MIN_AREA = 20
_BLOCK = 4096


@dataclass
class PolygonTally:
    """Counts and sums that add up, with `+`, over blocks, tiles and ranks."""

    true: int = 0
    predicted: int = 0
    invalid: int = 0
    pairs: int = 0
    pairs_75: int = 0
    true_vertices: int = 0
    predicted_vertices: int = 0
    c_iou: float = 0.0
    polis: float = 0.0
    angle: float = 0.0
    max_angle: float = 0.0
    max_angle_count: int = 0
    true_area: float = 0.0
    predicted_area: float = 0.0
    common_area: float = 0.0
    overlap: float = 0.0
    detections: list[np.ndarray] = field(default_factory=list)

    def __add__(self, other: "PolygonTally") -> "PolygonTally":
        return PolygonTally(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def scores(self) -> dict[str, float | None]:
        """Give every figure by name. One that has nothing to average over is None."""
        mean_count = (self.true + self.predicted) / 2
        return {
            "quality": _ratio(self.c_iou, mean_count) or 0.0,
            "iou": _ratio(self.common_area, self.true_area + self.predicted_area - self.common_area),
            "f1_50": _ratio(self.pairs, mean_count) or 0.0,
            "f1_75": _ratio(self.pairs_75, mean_count) or 0.0,
            "precision": _ratio(self.pairs, self.predicted),
            "recall": _ratio(self.pairs, self.true),
            "c_iou": _ratio(self.c_iou, self.pairs),
            "vertex_ratio": _ratio(self.predicted_vertices, self.true_vertices),
            "polis": _ratio(self.polis, self.pairs),
            "angle": _ratio(self.angle, self.pairs),
            "max_tangent_angle": _ratio(self.max_angle, self.max_angle_count),
            **coco_scores(np.concatenate([np.empty(0, DETECTION), *self.detections]), self.true),
            "overlap": self.overlap,
            "true": self.true,
            "predicted": self.predicted,
            "matched": self.pairs,
            "missed": self.true - self.pairs,
            "new": self.predicted - self.pairs,
            "invalid": self.invalid,
        }


@dataclass(frozen=True)
class Comparison:
    """A tally, and a row for each matched pair, missed polygon and new one.

    The indices are into the layers that were compared, with −1 for none. A pair's polygon is the predicted one.
    """

    tally: PolygonTally
    polygons: np.ndarray
    true_index: np.ndarray
    predicted_index: np.ndarray
    iou: np.ndarray

    @property
    def status(self) -> np.ndarray:
        return np.select([self.true_index < 0, self.predicted_index < 0], ["new", "missed"], "matched").astype(object)


def score_polygons(
    truth: np.ndarray, predicted: np.ndarray, ground: shapely.Geometry | None = None, scores: np.ndarray | None = None
) -> dict[str, float | None]:
    """Score `predicted` against `truth` on `ground`, or everywhere. `scores` rank the predictions for AP."""
    return sum((block.tally for block in compare_layers(truth, predicted, ground, scores)), PolygonTally()).scores()


def compare_layers(
    truth: np.ndarray,
    predicted: np.ndarray,
    ground: shapely.Geometry | None = None,
    scores: np.ndarray | None = None,
    threads: int = 1,
) -> Iterator[Comparison]:
    """Compare layers of any size, in blocks of neighbours. They may be WKB, which takes far less memory."""
    both = np.concatenate([np.asarray(truth, dtype=object), np.asarray(predicted, dtype=object)])
    chunks = np.array_split(both, len(both) // _BLOCK + 1)
    bounds = np.concatenate([shapely.bounds(_decode(chunk)) for chunk in chunks])
    placed = np.flatnonzero(np.isfinite(bounds).all(axis=1))
    border = shapely.to_wkb(ground)  # Each block decodes its own, since threads can't share a prepared geometry.

    def compare(own: np.ndarray, near: np.ndarray) -> Comparison:
        true, found = np.split(near, [np.searchsorted(near, len(truth))])
        block = compare_polygons(
            _decode(both[true]),
            _decode(both[found]),
            shapely.from_wkb(border),
            None if scores is None else np.asarray(scores)[found - len(truth)],
            counted=(np.isin(true, own), np.isin(found, own)),
        )
        true_index = np.append(true, -1)[block.true_index]
        predicted_index = np.append(found - len(truth), -1)[block.predicted_index]
        return replace(block, true_index=true_index, predicted_index=predicted_index)

    with ThreadPoolExecutor(threads, "compare") as pool:
        started = (pool.submit(compare, *block) for block in _blocks(bounds, placed, placed))
        ahead = deque(islice(started, threads))
        while ahead:
            ahead.extend(islice(started, 1))
            yield ahead.popleft().result()


def compare_polygons(
    truth: np.ndarray,
    predicted: np.ndarray,
    ground: shapely.Geometry | None = None,
    scores: np.ndarray | None = None,
    counted: tuple[np.ndarray, np.ndarray] | None = None,
) -> Comparison:
    """Compare the polygons of one tile.

    `counted` marks the true and the predicted polygons that belong to this tile. The others are there only as their
    neighbours. A pair belongs where its true polygon does, so tiles that count each polygon once add up to the whole.
    """
    own_true, own_predicted = counted or (np.ones(len(truth), bool), np.ones(len(predicted), bool))
    invalid = (~shapely.is_valid(shapely.get_parts(predicted[own_predicted]))).sum()
    truth, true_source = clip_polygons(truth, ground)
    predicted, predicted_source = clip_polygons(predicted, ground)
    own_true, own_predicted = own_true[true_source], own_predicted[predicted_source]

    t, p, common = _meetings(truth, predicted)
    meeting = Pairs(t, p, common / (shapely.area(truth)[t] + shapely.area(predicted)[p] - common))
    matched = match(meeting)
    pairs = matched.take(own_true[matched.true])
    missed = np.setdiff1d(np.flatnonzero(own_true), matched.true)
    new = np.setdiff1d(np.flatnonzero(own_predicted), matched.predicted)

    sureness = np.ones(len(predicted)) if scores is None else scores[predicted_source]
    tally = PolygonTally(
        true=int(own_true.sum()),
        predicted=len(pairs.iou) + len(new),
        invalid=int(invalid),
        detections=[detections(meeting, sureness)[np.append(pairs.predicted, new)]],
    )
    tally += _tally_pairs(truth[pairs.true], predicted[pairs.predicted], pairs.iou)
    tally += _tally_cover(truth, predicted, own_true, own_predicted, meeting, common)
    return Comparison(
        tally,
        np.concatenate([predicted[pairs.predicted], truth[missed], predicted[new]]),
        np.concatenate([true_source[pairs.true], true_source[missed], np.full(len(new), -1)]),
        np.concatenate([predicted_source[pairs.predicted], np.full(len(missed), -1), predicted_source[new]]),
        np.append(pairs.iou, np.full(len(missed) + len(new), np.nan)),
    )


def clip_polygons(polygons: np.ndarray, ground: shapely.Geometry | None) -> tuple[np.ndarray, np.ndarray]:
    """Repair polygons and cut them to the ground. Give the pieces that are large enough, and where each came from."""
    parts, source = shapely.get_parts(polygons, return_index=True)
    if not len(parts):
        return parts, source
    parts = shapely.make_valid(parts)
    # Cutting also winds all rings one way, which settles ties between walls. So the ones inside are cut too, by a
    # box, which is much quicker than a detailed border.
    frame = shapely.box(*(shapely.total_bounds(parts) + np.array([-1, -1, 1, 1])))
    cutters = np.full(len(parts), frame)
    if ground is not None:
        shapely.prepare(ground)
        cutters[~shapely.contains_properly(ground, parts)] = ground
        cutters[~shapely.intersects(ground, parts)] = None
    parts = shapely.intersection(parts, cutters)
    for _ in range(2):  # A collection can hold a multipolygon.
        parts, index = shapely.get_parts(parts, return_index=True)
        source = source[index]
    large = shapely.area(parts) >= MIN_AREA
    return parts[large], source[large]


def _tally_pairs(truth: np.ndarray, predicted: np.ndarray, iou: np.ndarray) -> PolygonTally:
    if not len(iou):
        return PolygonTally()
    true, found = Segments.of(truth), Segments.of(predicted)
    return PolygonTally(
        pairs=len(iou),
        pairs_75=int((iou > 0.75).sum()),
        true_vertices=len(true.start),
        predicted_vertices=len(found.start),
        c_iou=float((iou * (1 - np.abs(found.counts - true.counts) / (found.counts + true.counts))).sum()),
        polis=float(polis(found, true).sum()),
        angle=float(mean_angle(predicted, true).sum()),
    )


def _tally_cover(
    truth: np.ndarray,
    predicted: np.ndarray,
    own_true: np.ndarray,
    own_predicted: np.ndarray,
    meeting: Pairs,
    common: np.ndarray,
) -> PolygonTally:
    """Tally what doesn't depend on the matching. Areas are those of each layer's union, which is never built."""
    t, p, _ = meeting
    (true_rest, true_cut), (predicted_rest, predicted_cut) = _without_overlap(truth), _without_overlap(predicted)
    on_truth, shared = common.copy(), common.copy()
    again = true_cut[t]
    on_truth[again] = shared[again] = _common_area(true_rest[t[again]], predicted[p[again]])
    again = predicted_cut[p]
    shared[again] = _common_area(true_rest[t[again]], predicted_rest[p[again]])

    area, rest_area = shapely.area(predicted), shapely.area(predicted_rest)
    judged = predicted[own_predicted & (np.bincount(p, on_truth, len(predicted)) > area / 2)]
    angles = max_tangent_angle(judged, Segments.of(_by_place(truth))) if len(judged) else np.empty(0)
    return PolygonTally(
        max_angle=float(angles.sum()),
        max_angle_count=len(angles),
        true_area=float(shapely.area(true_rest[own_true]).sum()),
        predicted_area=float(rest_area[own_predicted].sum()),
        common_area=float(shared[own_true[t]].sum()),
        overlap=float(np.maximum(area - rest_area, 0)[own_predicted].sum()),
    )


def _without_overlap(polygons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Take from each polygon what a larger one (or an equal, earlier one) covers too. Also mark those that were cut."""
    rank = np.argsort(np.argsort(-shapely.area(polygons), kind="stable"))
    small, large = shapely.STRtree(polygons).query(polygons)
    small, large = small[rank[small] > rank[large]], large[rank[small] > rank[large]]
    overlapping = shapely.relate_pattern(polygons[small], polygons[large], "T********")
    small, large = small[overlapping], large[overlapping]
    rest = polygons.copy()
    turn = np.arange(len(small)) - np.searchsorted(small, small)
    for k in range(turn.max(initial=-1) + 1):
        now = turn == k
        rest[small[now]] = shapely.difference(rest[small[now]], polygons[large[now]])
    return rest, np.bincount(small, minlength=len(polygons)) > 0


def _meetings(truth: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    t, p = shapely.STRtree(predicted).query(truth, predicate="intersects")
    order = np.lexsort((p, t))  # The tree's own order depends on the block, and must not settle ties.
    return t[order], p[order], _common_area(truth[t[order]], predicted[p[order]])


def _common_area(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return shapely.area(shapely.intersection(a, b))


def _by_place(polygons: np.ndarray) -> np.ndarray:
    """Sort along a Z curve, so that neighbours in the array are mostly neighbours on the ground."""
    corner = shapely.bounds(polygons)[:, :2]
    x, y = (corner - corner.min(axis=0)).astype(np.int64).T
    return polygons[np.lexsort([(axis >> bit) & 1 for bit in range(4, 20) for axis in (x, y)])]


def _blocks(bounds: np.ndarray, own: np.ndarray, near: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Halve `own` by place until the blocks are small. Give each with all that can bear on its scores."""
    if not len(own):
        return
    low, high = bounds[own, :2], bounds[own, 2:]
    # A polygon's partner, that one's rivals and the nearest true wall all lie within its diameter.
    reach = np.hypot(*(high - low).T)[:, None]
    around = (bounds[near, 2:] >= (low - reach).min(axis=0)) & (bounds[near, :2] <= (high + reach).max(axis=0))
    near = near[around.all(axis=1)]
    if len(own) <= _BLOCK:
        yield own, near
        return
    centres = low + high
    for half in np.array_split(own[np.argsort(centres[:, np.ptp(centres, axis=0).argmax()])], 2):
        yield from _blocks(bounds, half, near)


def _decode(polygons: np.ndarray) -> np.ndarray:
    return polygons if shapely.is_valid_input(polygons).all() else shapely.from_wkb(polygons)


def _ratio(total: float, count: float) -> float | None:
    return round(total / count, 9) if count else None  # Rounding errors must not lift a perfect score above 1.
