"""A trained model, ready to predict, from its checkpoint alone."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from engine import checkpoint
from engine.card import Card
from engine.config import network
from engine.errors import ConfigError
from engine.tasks.classification import logits_of
from engine.tasks.maps import as_maps, final_activation, size_multiple
from imagery import Normalize, Preprocessing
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
        return _RawToProbabilities(self).eval()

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


def load_bundle(path: str | Path, trust: bool = False) -> Bundle:
    """Without `trust`, no code named by the file is run, beyond the constructors of known networks."""
    content = checkpoint.read(path, mmap=True)
    if not content.get("card"):
        reason = content.get("no_card", "it was trained without a config, so it doesn't describe its model and input")
        raise ConfigError(f"{path} can't predict by itself: {reason}. Load its state_dict in Python.")
    card = Card.from_dict(content["card"])
    if trust and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    recipe = card.model if trust else network.trusted(card.model, Path(path))
    model = network.build_model(recipe, card.task, len(card.class_names))
    try:
        model.load_state_dict(content["state_dict"])
    except RuntimeError as error:
        raise ConfigError(f"The weights in {path} don't fit the model that it describes: {error}") from error
    return Bundle(model.eval(), card)
