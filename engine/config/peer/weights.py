"""A checkpoint of the peer, as a model that predicts here or as weights to train on from."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.utils import fuse_conv_bn_weights

from engine import secrets
from engine.card import Card
from engine.config import targets
from engine.config.peer import weights_file, weights_input
from engine.config.peer.blocks import block_at, class_of
from engine.config.peer.nearest import refuse_the_rest
from engine.config.peer.networks import translate_model
from engine.config.peer.notes import Notes
from engine.config.peer.weights_file import Saved
from imagery import Preprocessing

log = logging.getLogger(__name__)

_FIELD_HEAD = "crossfield_module."
# A frame-field model keeps these and never runs them.
_IDLE_HEADS = "segmentation_model.segmentation_head.", "segmentation_model.classification_head."
_OBJECT_LAYERS = re.compile(r"roi_heads\.|rpn\.|head\.regression_head\.|lstm", re.IGNORECASE)
_PORTED_TO_TIMM = "timm-regnet", "timm-res2", "timm-resnest", "timm-mobilenetv3", "timm-gernet"
_WHY_NO_FIELD = "pytorch-segmentation-models-trainer trained it on wrong angles"


def as_checkpoint(path: Path, config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The `card` and `state_dict` to predict with, or None for a file that isn't Lightning's.

    `config` is the user's own, untranslated. The card's model is as untrusted as any other.
    """
    if not weights_file.is_peer_checkpoint(path):
        return None
    saved = weights_file.read(path)
    with targets.blaming(str(path)):
        if _finds_objects(saved):
            raise ValueError(
                "it is a detector or PolygonRNN of pytorch-segmentation-models-trainer, of whose models only smp and "
                f"frame-field ones predict here. Train on from the weights that fit: mansard train CFG init_from={path}"
            )
        block = _model_in(config) or _model_in(saved.config)
        if block is None:
            raise ValueError(
                "it doesn't say which network it holds. Give it as the checkpoint_path of a config with "
                "`mode: predict` and the `model` block that trained it."
            )
        preprocessing, caveats = _input_of(saved, config)
        is_frame_field = block["_target_"] == "models.FrameFieldModel"
        if is_frame_field:
            block = block | {"compute_crossfield": False}
        if _has_field_head(saved):
            caveats.append(f"The frame field of this model is left out, also from polygons: {_WHY_NO_FIELD}.")
        weights = _usable_weights(saved, block)
        outputs = 2 if is_frame_field else len(_convolutions(weights)[-1])
    names = [str(value) for value in range(outputs)] if outputs > 2 else ["background", "foreground"]
    card = Card(
        "frame_field" if is_frame_field else "segmentation",
        secrets.redact_tree(block, secrets.hide_secrets),
        preprocessing.to_dict(),
        names,
        list(range(len(names))),
        weights_input.crop_size(_dataset_in(saved.config) or _dataset_in(config)),
        caveats,
    )
    return {"card": card.to_dict(), "state_dict": weights}


def as_starting_point(path: Path, model: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """The weights to train our `model` on from, and the parts of a card that are known."""
    if not weights_file.is_peer_checkpoint(path):
        return None
    saved = weights_file.read(path)
    known: dict[str, Any] = {}
    with targets.blaming(str(path)):
        if _dataset_in(saved.config) and not _finds_objects(saved):
            trained, _ = _input_of(saved, {})
            known["preprocessing"] = {"mean": trained.mean, "std": trained.std}
            bands = f" They saw {', '.join(trained.band_names)}, in that order." * bool(trained.band_numbers)
            log.info("The normalisation of images comes with the weights in %s.%s", path, bands)
        else:
            log.warning("%s doesn't say how its images were normalised: see that train_dataset does the same.", path)
    if _has_field_head(saved):
        log.info("The field head starts afresh: %s.", _WHY_NO_FIELD)
    if _network_names(saved.config.get("model")) == _network_names(model):
        known["model"] = model  # So that its encoder isn't downloaded.
    return _usable_weights(saved, model), known


def _model_in(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The top level's seg_params and compute_* chose only losses."""
    block = config.get("model")
    if not isinstance(block, dict) or "_target_" not in block:
        return None
    ours = translate_model({"model": block}, Notes())
    refuse_the_rest({"model": ours})
    return ours


def _dataset_in(config: Mapping[str, Any]) -> dict[str, Any]:
    return block_at(config, "train_dataset")


def _network_names(block: Any) -> list[tuple[str, str]]:
    blocks = targets.blocks_in(block, "")
    return [(class_of(each), str(each.get("encoder_name", ""))) for each, _ in blocks]


def _finds_objects(saved: Saved) -> bool:
    return any(map(_OBJECT_LAYERS.search, saved.weights))


def _has_field_head(saved: Saved) -> bool:
    return any(name.startswith(_FIELD_HEAD) for name in saved.weights)


def _input_of(saved: Saved, config: Mapping[str, Any]) -> tuple[Preprocessing, list[str]]:
    """With what was assumed. The checkpoint knows best how it was trained, unless the user spells out otherwise."""
    dataset, caveats = _dataset_in(saved.config) or _dataset_in(config), []
    steps = weights_input.processor_steps(config.get("inference_processor"))
    if not steps and dataset:
        steps = weights_input.training_steps(dataset)
    elif not steps:
        steps = [weights_input.Normalize()]
        caveats.append("This model doesn't say how its images were normalised, so ImageNet's values are assumed.")
    if weights_input.resizes(dataset):
        caveats.append("This model was trained on resized images: give it scenes with the pixel size that those had.")
    bands = _convolutions(saved.weights)[0].shape[1]
    return weights_input.preprocessing(steps, bands, dataset), caveats


def _convolutions(weights: Mapping[str, Tensor]) -> list[Tensor]:
    found = [value for name, value in weights.items() if value.ndim == 4 and name.endswith("weight")]
    if not found:
        raise ValueError("it holds no convolutional network.")
    return found


def _usable_weights(saved: Saved, model: dict[str, Any]) -> dict[str, Tensor]:
    renamings = [pair for network in _network_names(model) for pair in _renamings(*network)]
    weights = {}
    for name, value in saved.weights.items():
        for old, new in renamings:
            name = re.sub(rf"^((?:segmentation_model\.)?){old}", rf"\1{new}", name)
        if not name.startswith((_FIELD_HEAD, *_IDLE_HEADS)):
            weights[name] = value
    if model.get("use_batchnorm") is False and "seg_module.1.running_var" in weights:
        _fold_norm(weights)
    return weights


def _fold_norm(weights: dict[str, Tensor]) -> None:
    """The peer's `use_batchnorm: false` leaves the norm in this head. The convolution before it can do its work."""
    mean, variance, scale, shift, _ = (
        weights.pop(f"seg_module.1.{part}")
        for part in ("running_mean", "running_var", "weight", "bias", "num_batches_tracked")
    )
    kernel, bias = "seg_module.0.weight", "seg_module.0.bias"
    folded = fuse_conv_bn_weights(weights[kernel], weights[bias], mean, variance, 1e-5, scale, shift)
    weights[kernel], weights[bias] = folded


def _renamings(architecture: str, encoder: str) -> list[tuple[str, str]]:
    """Since smp 0.4. It mends old names itself only when it is the whole network, and is loaded whole."""
    pairs = []
    if architecture == "DeepLabV3":
        pairs += [(rf"decoder\.{index}\.", f"decoder.{part}.") for index, part in enumerate(("aspp", "conv", "bn"))]
    if encoder.startswith(_PORTED_TO_TIMM):
        pairs.append((r"encoder\.(?!model\.)", "encoder.model."))
    if encoder.startswith("timm-gernet"):
        pairs.append((r"encoder\.model\.stages\.", "encoder.model.stages_"))
    return pairs
