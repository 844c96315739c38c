"""Scores a map or a layer of polygons against the truth, from files of any size."""

from os import PathLike
from typing import Any

from imagery import is_vector_file

from .options import Options

__all__ = ["Options", "evaluate"]


def evaluate(truth: str | PathLike[str], prediction: str | PathLike[str], **options: Any) -> dict[str, Any]:
    """Return polygon scores for two vector files, and otherwise pixel scores. The keywords are those of `Options`."""
    if is_vector_file(truth) and is_vector_file(prediction):
        from .polygons import score_layers

        return score_layers(str(truth), str(prediction), Options(**options))
    from .pixels import score_pixels

    return score_pixels(str(truth), str(prediction), Options(**options))
