"""Which way a monitored metric improves."""

import logging
import re
from typing import Literal

log = logging.getLogger(__name__)
Mode = Literal["min", "max", "auto"]
_LOWER = "loss losses error mse mae rmse polis angle hamming"
_HIGHER = "iou miou accuracy acc precision recall f1 ap ar map quality dice jaccard kappa auroc specificity matthews r2"
_SIGNS = dict.fromkeys(_LOWER.split(), -1) | dict.fromkeys(_HIGHER.split(), 1)


def sign_of(monitor: str, mode: str) -> int:
    """1 where higher is better, and -1 where lower is. "auto" goes by the name's first known word."""
    if mode not in ("min", "max", "auto"):
        raise ValueError(f"mode must be 'min', 'max' or 'auto', not {mode!r}")
    if mode != "auto":
        return 1 if mode == "max" else -1
    # "dice_loss" is a loss, but "iou_forest_loss" is the IoU of a class.
    words = re.split(r"[^a-z0-9]+", monitor.lower())
    known = [word for word in words if word in _SIGNS]
    if not known:
        log.warning("Lower values of %r count as better. Give mode: max if they aren't, or mode: min.", monitor)
        return -1
    return -1 if words[1:2] == ["loss"] else _SIGNS[known[0]]
