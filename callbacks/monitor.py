"""Which way a monitored metric improves."""

from typing import Literal

Mode = Literal["min", "max", "auto"]
_LOWER_IS_BETTER = "loss", "error", "polis"


def sign_of(monitor: str, mode: str) -> int:
    """1 where higher is better, and -1 where lower is. "auto" goes by the name."""
    if mode not in ("min", "max", "auto"):
        raise ValueError(f"mode must be 'min', 'max' or 'auto', not {mode!r}")
    if mode == "auto":
        higher = ("iou", "acc", "f1", "precision", "recall", "quality", "dice", "jaccard", "kappa", "auroc")
        name = monitor.lower()
        better_high = any(word in name for word in higher) and not any(word in name for word in _LOWER_IS_BETTER)
        return 1 if better_high else -1
    return 1 if mode == "max" else -1
