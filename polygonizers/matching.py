"""Pairing predictions with true objects one to one, and COCO's average precision and recall."""

from typing import NamedTuple

import numpy as np

THRESHOLDS = np.linspace(0.5, 0.95, 10)
DETECTION = np.dtype([("score", np.float64), ("hits", np.bool_, len(THRESHOLDS))])


class Pairs(NamedTuple):
    """Indices of true and predicted objects that meet, and how well."""

    true: np.ndarray
    predicted: np.ndarray
    iou: np.ndarray

    def take(self, which: np.ndarray) -> "Pairs":
        return Pairs(self.true[which], self.predicted[which], self.iou[which])

    def one_to_one(self) -> "Pairs":
        """Go through the pairs in order, and keep those whose two members are still free."""
        keep = (np.bincount(self.true)[self.true] == 1) & (np.bincount(self.predicted)[self.predicted] == 1)
        taken_true, taken_predicted = set(), set()
        for k in np.flatnonzero(~keep):
            if self.true[k] not in taken_true and self.predicted[k] not in taken_predicted:
                keep[k] = True
                taken_true.add(self.true[k])
                taken_predicted.add(self.predicted[k])
        return self.take(keep)


def match(pairs: Pairs) -> Pairs:
    """Match at an IoU above 0.5, the best fit first."""
    pairs = pairs.take(pairs.iou > 0.5)
    return pairs.take(np.argsort(-pairs.iou, kind="stable")).one_to_one()


def detections(pairs: Pairs, scores: np.ndarray) -> np.ndarray:
    """Match as COCO does, the surest prediction first, and say at which thresholds each one is a hit."""
    found = np.zeros(len(scores), DETECTION)
    found["score"] = scores
    pairs = pairs.take(np.lexsort((-pairs.iou, -scores[pairs.predicted])))
    for column, threshold in enumerate(THRESHOLDS):
        found["hits"][pairs.take(pairs.iou >= threshold).one_to_one().predicted, column] = True
    return found


def coco_scores(found: np.ndarray, n_true: int) -> dict[str, float | None]:
    """Give AP at 101 recalls and AR, with no limit on the number of detections.

    Predictions of equal score enter the curve together, so that their order in a file or among ranks changes nothing.
    """
    names = "ap", "ap_50", "ap_75", "ar", "ar_50", "ar_75"
    if not n_true or not len(found):
        return dict.fromkeys(names, 0.0 if n_true else None)
    found = found[np.argsort(-found["score"])]
    steps = np.flatnonzero(np.append(found["score"][1:] != found["score"][:-1], True))
    ap, ar = [], []
    for column in found["hits"].T:
        hits = column.cumsum()[steps]
        best_from_here = np.maximum.accumulate(np.append(hits / (steps + 1), 0)[::-1])[::-1]
        ap.append(best_from_here[np.searchsorted(hits / n_true, np.linspace(0, 1, 101))].mean())
        ar.append(hits[-1] / n_true)
    values = np.mean(ap), ap[0], ap[5], np.mean(ar), ar[0], ar[5]
    return dict(zip(names, map(float, values), strict=True))
