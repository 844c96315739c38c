"""From counts of stored values to a confusion matrix of classes, and its scores."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from imagery import NO_LABEL, DataError
from imagery.classes import BACKGROUND, FOREGROUND, IGNORE, MOST_INFERRED, Value, in_order, some

log = logging.getLogger(__name__)

Meaning = dict[int, Value]
"""The class of each stored value. One that is missing is left out of the scores."""


@dataclass(frozen=True)
class Labels:
    """What a file says about its own values."""

    name: str
    class_names: dict[int, str] = field(default_factory=dict)
    nodata: int | None = None
    drawn: Sequence[Value | None] | None = None
    """For polygons, the values that were drawn as 1, 2..."""
    has_field: bool = False


def confusion_scores(
    counts: Mapping[tuple[int, int], int], truth: Labels, predicted: Labels, ignore: Sequence[int] = ()
) -> dict[str, Any]:
    """Score counts of (true, predicted) values. A class that neither side has is absent: its scores are None."""
    stored = [{pair[side] for pair in counts} - {NO_LABEL} for side in range(2)]
    true_class, found_class = _meanings(truth, predicted, stored[0], stored[1], set(ignore))
    names: dict[Value, str] = {}
    for labels, meaning in ((truth, true_class), (predicted, found_class)):
        names |= {meaning.get(value, value): name for value, name in labels.class_names.items()}
    classes = {*true_class.values(), *found_class.values(), *names}
    binary = _is_mask(classes)
    if binary:
        foreground = max(classes - {0}, default=1)
        classes, names = {0, foreground}, {0: BACKGROUND, foreground: FOREGROUND} | names

    index = {value: i for i, value in enumerate(in_order(classes))}
    matrix, unpredicted = np.zeros((len(index), len(index)), np.int64), 0
    for (true, found), count in counts.items():
        if true in true_class and found in found_class:
            matrix[index[true_class[true]], index[found_class[found]]] += count
        elif true in true_class:
            unpredicted += count
    if not matrix.any():
        raise DataError(f"{truth.name} and {predicted.name} have no scored pixel where both have data")
    if unpredicted:
        log.warning("%s has no data on %d labelled pixels, which are left out", predicted.name, unpredicted)

    rows: list[dict[str, Any]] = [
        {"value": value, "name": names.get(value, str(value)), **_class_scores(matrix, i)} for value, i in index.items()
    ]
    present = [row for row in rows if row["iou"] is not None]
    means = {f"mean_{name}": float(np.mean([row[name] for row in present])) for name in ("iou", "f1")}
    return {
        **{name: rows[1][name] if binary else means[f"mean_{name}"] for name in ("iou", "f1")},
        **means,
        "accuracy": float(matrix.trace() / matrix.sum()),
        "pixels": int(matrix.sum()),
        "unpredicted_pixels": unpredicted,
        "classes": rows,
        "confusion": matrix.tolist(),
    }


def _class_scores(matrix: np.ndarray, i: int) -> dict[str, float | None]:
    hits, true, found = int(matrix[i, i]), int(matrix[i].sum()), int(matrix[:, i].sum())
    totals = {"iou": true + found - hits, "f1": (true + found) / 2, "precision": found, "recall": true}
    scores = {name: hits / total if total else None for name, total in totals.items()}
    return {**scores, "true_pixels": true, "predicted_pixels": found}


def _meanings(
    truth: Labels, predicted: Labels, true: set[int], found: set[int], ignore: set[int]
) -> tuple[Meaning, Meaning]:
    if predicted.drawn is not None:
        true_class = _of_raster(truth, true - ignore, set(predicted.drawn))
        return true_class, _of_polygons(predicted, truth, true_class)
    if truth.drawn is not None:
        found_class = _of_raster(predicted, found, set(truth.drawn))
        true_class = _of_polygons(truth, predicted, found_class)
        return {code: value for code, value in true_class.items() if value not in ignore}, found_class

    true -= ignore
    predictable = {*found, *predicted.class_names} - {predicted.nodata}
    is_class = IGNORE in truth.class_names or (IGNORE in predictable and not _is_mask(predictable))
    if IGNORE in true and truth.nodata != IGNORE and not is_class and not _is_mask(true):
        log.warning("%s: the value 255 is taken to mean 'ignore', as in training", truth.name)
        true.remove(IGNORE)
    true_class = _of_raster(truth, true, predictable)
    found_class = _of_raster(predicted, found, true - {truth.nodata})
    for mask, other, labels in ((true_class, found_class, predicted), (found_class, true_class, truth)):
        if _is_mask(set(mask)) and len(other) > MOST_INFERRED:
            raise DataError(
                f"{labels.name} holds {len(other)} different values, and the other raster is a mask. "
                "If it holds probabilities, or was saved as JPEG, apply a threshold first."
            )
        if IGNORE in mask and _is_mask(set(mask)) and _is_mask(others := {*other, *labels.class_names}):
            mask[IGNORE] = max({other.get(value, value) for value in others} - {0, IGNORE}, default=1)
    return true_class, found_class


def _of_raster(labels: Labels, stored: set[int], others: set[Any]) -> Meaning:
    """Leave out the declared nodata value, unless it is all the background that a mask has."""
    if labels.nodata == 0 and 0 in stored and _is_mask(stored) and _is_mask(others):
        log.warning("%s is a mask that declares 0 as nodata. It is scored as background.", labels.name)
        return {value: value for value in stored}
    if labels.nodata == IGNORE and stored == {0, IGNORE} and not labels.class_names:
        log.warning(
            "%s holds only 0 and its nodata value, 255. If 255 marks the objects, unset that: gdal_edit -unsetnodata",
            labels.name,
        )
    return {value: value for value in stored if value != labels.nodata}


def _of_polygons(layer: Labels, raster: Labels, raster_class: Meaning) -> Meaning:
    classes = {*raster_class.values(), *raster.class_names}
    if not layer.has_field:
        if not _is_mask(classes):
            raise DataError(
                f"{raster.name} has the classes {some(in_order(classes))}. "
                f"Give --class-field, the field that holds the class of each polygon in {layer.name}."
            )
        return {0: 0, 1: max(classes - {0}, default=1)}
    by_name: dict[Value, Value] = {name: value for value, name in raster.class_names.items()}
    meaning = {code: by_name.get(value, value) for code, value in enumerate(layer.drawn or (), 1) if value is not None}
    if unknown := [value for value in meaning.values() if isinstance(value, str)]:
        known = some(list(by_name), 30) or "none, so the field must hold its values"
        raise DataError(f"{layer.name} has the classes {some(unknown)}. The class names in {raster.name} are: {known}")
    # As in training, the ground between polygons is unlabelled unless there is a background class.
    if BACKGROUND in by_name:
        meaning[0] = by_name[BACKGROUND]
    elif 0 in classes and 0 not in meaning.values() and 0 not in raster.class_names:
        meaning[0] = 0
    return meaning


def _is_mask(values: set[Any]) -> bool:
    return len(values - {0}) <= 1
