"""Keeps training, scoring and prediction to one normalisation and one scale, whatever their lists say."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ..ground import SIZE_TOLERANCE, UNZOOMED, Zoom
from ..preprocessing import Preprocessing

if TYPE_CHECKING:
    from .sample import SampleAugmentation

log = logging.getLogger(__name__)

RANDOM_TOLERANCE = 0.25  # Trials miss the ends of a random range, and a network that has seen one minds less.


def covers(zooms: np.ndarray, zoom: Zoom) -> bool:
    """Whether a list that gave those N×2 zooms in trials shows the ground at this one."""
    least, most = zooms.min(axis=0), zooms.max(axis=0)
    slack = 1 + (SIZE_TOLERANCE if np.allclose(least, most, rtol=0.01) else RANDOM_TOLERANCE)
    return bool(((least / slack <= zoom) & (zoom <= most * slack)).all())


def typical(zooms: np.ndarray) -> Zoom:
    down, across = np.median(zooms, axis=0).round(4).tolist()
    return down, across


def trained_at(zooms: np.ndarray, inherited: Zoom) -> Zoom:
    """A model keeps the zoom that it has, unless the list resizes to another."""
    return inherited if covers(zooms, inherited) or covers(zooms, UNZOOMED) else typical(zooms)


def as_scored(preprocessing: Preprocessing, zooms: np.ndarray) -> Preprocessing:
    """Where training shows many scales, prediction takes the one that validation has scored."""
    return preprocessing if covers(zooms, preprocessing.zoom) else replace(preprocessing, zoom=typical(zooms))


def for_scoring(
    augmentation: "SampleAugmentation", size: tuple[int, int], preprocessing: Preprocessing, trained: np.ndarray
) -> "SampleAugmentation":
    """A validation or test list, held to the model's normalisation and to the zooms that it is `trained` at."""
    listed = augmentation.scaling.absorbed_by(preprocessing)
    if not np.allclose([listed.mean, listed.std], [preprocessing.mean, preprocessing.std], rtol=1e-4, atol=0):
        raise ValueError(
            f"augmentation_list normalises with {_told(listed)}, but training does with {_told(preprocessing)}. "
            "A model has one normalisation: put it in the training list, and the same or none in the others."
        )
    augmentation.check(size, preprocessing)
    if augmentation.recolours:
        log.warning("Scores are taken after %s, which prediction doesn't run.", ", ".join(augmentation.recolours))
    zooms = augmentation.geometry(size).zooms
    resizes_as_in_training = not covers(zooms, UNZOOMED) and covers(trained, typical(zooms))
    if covers(zooms, preprocessing.zoom) or resizes_as_in_training or not augmentation.warps:
        return augmentation
    log.warning(
        "%s would score images at %.3g times their size, but the model trains and predicts at %.3g times. "
        "So they are scored at the model's scale instead, in windows of the list's size.",
        ", ".join(augmentation.warps),
        np.mean(typical(zooms)),
        np.mean(preprocessing.zoom),
    )
    return augmentation.without_warps()


def _told(preprocessing: Preprocessing) -> str:
    mean, std = (", ".join(f"{value:.4g}" for value in each) for each in (preprocessing.mean, preprocessing.std))
    return f"mean {mean} and std {std}"
