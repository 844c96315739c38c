"""Draws a confusion matrix. It uses no pyplot state, so any thread may call it."""

from collections.abc import Sequence

import numpy as np
import seaborn
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

_MOST_ANNOTATED_CLASSES = 25


def heatmap(values: np.ndarray, names: Sequence[str], title: str, unit: str, size: tuple[float, float]) -> np.ndarray:
    """Counts or shares, with the true classes as rows, as H×W×3 bytes. NaN cells stay blank."""
    figure = Figure(size, dpi=80, layout="constrained")
    canvas, axes = FigureCanvasAgg(figure), figure.subplots()
    shares = values.dtype.kind == "f"
    font = min(14, 45 * min(size) / len(names))
    seaborn.heatmap(
        values,
        ax=axes,
        vmin=0,
        vmax=1 if shares else None,
        cmap="Blues",
        annot=len(names) <= _MOST_ANNOTATED_CLASSES,
        annot_kws={"fontsize": min(14, (16 if shares else 8) * min(size) / len(names))},
        fmt=".2f" if shares else ",d",
        square=True,
        xticklabels=False,
        yticklabels=False,
        cbar_kws={"label": unit, "shrink": 0.7},
    )
    # Matplotlib would read what lies between two dollar signs in a name as a formula.
    middles = np.arange(len(names)) + 0.5
    axes.set_xticks(middles, names, parse_math=False, rotation=40, ha="right", rotation_mode="anchor", fontsize=font)
    axes.set_yticks(middles, names, parse_math=False, rotation=0, fontsize=font)
    axes.set_xlabel("Predicted", fontsize=14)
    axes.set_ylabel("True", fontsize=14)
    axes.set_title(title, fontsize=16)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()
