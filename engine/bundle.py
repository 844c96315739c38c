"""A trained model, ready to predict, from its checkpoint alone."""

import os
import sys
import textwrap
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engine import checkpoint
from engine.card import Card
from engine.config import network
from engine.config.peer.weights import as_checkpoint
from engine.errors import ConfigError
from engine.tasks.classification import logits_of
from engine.tasks.found import as_objects, box_tensors
from engine.tasks.maps import as_maps, final_activation, size_multiple
from imagery import Normalize, Objects, Preprocessing
from models.object_model import MIN_SCORE
from polygonizers.maps import FIELD_BANDS, FRAME_FIELD_BANDS


@dataclass(frozen=True)
class Bundle:
    model: nn.Module
    card: Card

    @property
    def multiple(self) -> int:
        """What the height and width given to `network()` must be divisible by."""
        return 1 if self.card.task == "classification" else size_multiple(self.model)

    def network(self) -> nn.Module:
        """From raw N×C×H×W pixels, with NaN for nodata, to class probabilities and then any frame field."""
        if self.finds_objects:
            raise ValueError(f"A model of the task {self.card.task} gives objects, and has no maps to give or export.")
        return _RawToProbabilities(self).eval()

    @property
    def finds_objects(self) -> bool:
        return self.card.finds_objects

    @torch.no_grad()
    def find(self, pixels: Tensor, boxes: Sequence[Any] | None = None, min_score: float = MIN_SCORE) -> list[Objects]:
        """The objects in raw N×C×H×W pixels of any size. A PolygonRNN needs `boxes`: K×4 for each image."""
        image = Normalize(Preprocessing.from_dict(self.card.preprocessing)).to(pixels.device)(pixels)
        given = None if boxes is None else box_tensors(boxes, pixels.device)
        found = self.model(image.contiguous(memory_format=torch.channels_last), given, min_score)
        return [as_objects(each) for each in found]

    def frame_field_bands(self) -> list[str]:
        """The names of a frame-field network's output channels."""
        seg = [FRAME_FIELD_BANDS[channel] for channel in getattr(self.model, "seg_channels", range(3))]
        return [*seg, *(FIELD_BANDS if getattr(self.model, "compute_crossfield", True) else ())]


class _RawToProbabilities(nn.Module):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self.normalize = Normalize(Preprocessing.from_dict(bundle.card.preprocessing))
        self.model, self.classifies = bundle.model, bundle.card.task == "classification"
        self.activated = bool(final_activation(bundle.model))

    def forward(self, pixels: Tensor) -> Tensor:
        image = self.normalize(pixels)
        if self.classifies:
            return logits_of(self.model(image)).float().softmax(1)
        maps = as_maps(self.model(image), image, self.activated)
        return torch.cat([maps[name].float() for name in ("seg", "crossfield") if name in maps], 1)


def load_bundle(path: str | Path, trust: bool | Set[str] = False, described: Mapping[str, Any] | None = None) -> Bundle:
    """No code named by the file is run, beyond the constructors of known networks and of the targets in `trust`.

    `described` is what a user's config says of another tool's checkpoint.
    """
    content = as_checkpoint(Path(path), described or {}) or checkpoint.read(path, mmap=True)
    if not content.get("card"):
        reason = content.get("no_card", "it was trained without a config, so it doesn't describe its model and input")
        raise ConfigError(f"{path} can't predict by itself: {reason}. Load its state_dict in Python.")
    card = Card.from_dict(content["card"])
    if trust and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    recipe = card.model if trust is True else network.trusted(card.model, Path(path), trust or set())
    model = network.build_model(network.without_downloads(recipe), card.task, len(card.class_names))
    try:
        model.load_state_dict(content["state_dict"])
    except RuntimeError as error:
        problem = textwrap.shorten(str(error), 400, placeholder=" ...")  # torch lists every tensor.
        raise ConfigError(f"The weights in {path} don't fit the model that is described for it. {problem}") from error
    return Bundle(model.eval(), card)
