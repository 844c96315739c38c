"""Ready-made sums: the default of each task, and the `multiloss` form of a config."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .base import Loss
from .coupling import SegCrossfieldLoss, SegEdgeInteriorLoss
from .crossfield import CrossfieldAlign90Loss, CrossfieldAlignLoss, CrossfieldSmoothLoss
from .multi import MultiLoss
from .segmentation import SegLoss
from .weights import ComputeSegLossWeights

INTERIOR, EDGE, VERTEX = range(3)
POSITIVE_WEIGHTS = (1.0, 2.5, 5.0)  # Edges and vertices are thin, and would otherwise come out faint.

_PIXEL_WEIGHT_KEYS = ("use_dist", "use_size", "w0", "sigma")
_SEG_KEYS = ("bce_coef", "dice_coef", "tversky_focal_coef", "use_mixup", "mixup_alpha")
_SMOOTHING_KEYS = ("use_label_smooth", "smooth_factor")


def segmentation_loss(n_channels: int) -> MultiLoss:
    """Cross-entropy and Dice, for a model with one channel (binary) or one for each class."""
    seg = SegLoss("seg", 0, max(n_channels, 2), bce_coef=1.0, dice_coef=0.5, dice_over_batch=True, use_mask=True)
    return MultiLoss([seg], [1.0])


def frame_field_loss(channels: int | Sequence[int] = 3, crossfield: bool = True) -> MultiLoss:
    """The default for a frame-field model. Its terms are of like size as they are, and need no norms.

    `channels` is how many of interior (0), edge (1) and vertex (2) the model predicts, or which.
    """
    selected = _indices(channels)
    terms: dict[Loss, float] = {}
    if selected:
        positives = [POSITIVE_WEIGHTS[channel] for channel in selected]
        terms[SegLoss("seg", selected, bce_coef=2.0, dice_coef=1.0, pos_weight=positives, dice_over_batch=True)] = 1.0
    if crossfield:
        terms[CrossfieldAlignLoss("crossfield_align", over_edges=True)] = 0.4
        terms[CrossfieldAlign90Loss("crossfield_align90", over_edges=True)] = 0.2
        terms[CrossfieldSmoothLoss("crossfield_smooth")] = 0.02
    return MultiLoss(list(terms), list(terms.values()))


def weighted_frame_field_loss(
    coefs: Mapping[str, Any],
    seg_loss_params: Mapping[str, Any] | None = None,
    channels: int | Sequence[int] = 3,
    crossfield: bool = True,
) -> MultiLoss:
    """The terms that `coefs` gives a weight, less those whose outputs the model doesn't have."""
    options, selected = dict(seg_loss_params or {}), _indices(channels)
    _check_keys("seg_loss_params", options, (*_PIXEL_WEIGHT_KEYS, *_SEG_KEYS, *_SMOOTHING_KEYS))
    pixel_weights = ComputeSegLossWeights(**{key: options.pop(key) for key in _PIXEL_WEIGHT_KEYS if key in options})
    interior, edge = INTERIOR in selected, EDGE in selected
    possible: dict[Loss, bool] = {
        SegLoss("seg", selected, **{"bce_coef": 1.0, "dice_coef": 0.2, **options}): bool(selected),
        CrossfieldAlignLoss("crossfield_align"): crossfield,
        CrossfieldAlign90Loss("crossfield_align90"): crossfield,
        CrossfieldSmoothLoss("crossfield_smooth"): crossfield,
        SegCrossfieldLoss("seg_interior_crossfield", 0): crossfield and interior,
        SegCrossfieldLoss("seg_edge_crossfield", int(interior)): crossfield and edge,
        SegEdgeInteriorLoss("seg_edge_interior"): interior and edge,
    }
    _check_keys("coefs", coefs, ["epoch_thresholds", *(term.name for term in possible)])
    terms = [term for term, has_outputs in possible.items() if has_outputs and term.name in coefs]
    if not terms:
        raise ValueError(f"coefs has no term that applies to this model: {list(coefs)}")
    pre_processes = [pixel_weights] if isinstance(terms[0], SegLoss) else []
    return MultiLoss(terms, [coefs[term.name] for term in terms], coefs.get("epoch_thresholds"), pre_processes)


def _indices(channels: int | Sequence[int]) -> list[int]:
    indices = list(range(channels) if isinstance(channels, int) else channels)
    if indices != sorted(set(indices) & {INTERIOR, EDGE, VERTEX}):
        raise ValueError(f"A frame-field model predicts interior (0), edge (1) and vertex (2), not channels {indices}")
    return indices


def _check_keys(block: str, given: Collection[str], known: Sequence[str]) -> None:
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            hint = f"Did you mean '{close[0]}'?" if close else f"It takes {', '.join(known)}."
            raise ValueError(f"{block} has no key '{key}'. {hint}")
