"""Building a model to fit the data, and building it again from a checkpoint."""

import inspect
import logging
from collections.abc import Set
from pathlib import Path
from typing import Any

from torch import nn

import models
from engine import checkpoint, secrets
from engine.config import targets
from engine.config.peer.weights import as_starting_point
from engine.errors import ConfigError

log = logging.getLogger(__name__)
LIBRARIES = "models.", "segmentation_models_pytorch.", "timm.", "torchvision.models.", "torch.nn.", "transformers."
DETECTORS = "torchvision.models.detection."
# Arguments that fetch weights, and the value that turns each off.
_DOWNLOADS = {"encoder_weights": None, "weights": None, "weights_backbone": None, "pretrained": False}
# Arguments that would make a library read a file, or fetch code, of the checkpoint's choosing.
_LOADERS = "checkpoint_path", "pretrained_cfg", "pretrained_path", "_implementation", "trust_remote_code", "auto_map"


def fitted_to_data(block: dict[str, Any], bands: int | None, classes: int, where: str = "model") -> dict[str, Any]:
    """Fill in the numbers of bands and classes where the config leaves them out."""
    block = {
        key: fitted_to_data(value, bands, classes, f"{where}.{key}") if _is_block(value) else value
        for key, value in block.items()
    }
    name = block["_target_"]
    if name.startswith(LIBRARIES) and not name.startswith("torch.nn."):
        known = {*targets.parameters_of(targets.locate(name, where)), *["in_chans"] * (name == "timm.create_model")}
        defaults = {"in_channels": bands, "in_chans": bands, "classes": 1 if classes == 2 else classes}
        block |= {key: value for key, value in defaults.items() if value and key in known and key not in block}
    return block


def fitted_to_objects(block: dict[str, Any], class_names: list[str]) -> dict[str, Any]:
    """Fill in `num_classes`. torchvision refuses it beside pretrained weights, so there `build_model` fits the head."""
    if (given := block.get("num_classes")) not in (None, len(class_names)):
        raise ConfigError(
            f"model.num_classes is {given}, but there are {len(class_names)}: {', '.join(class_names)}. Leave it out."
        )
    if "ssdlite" in block["_target_"] and not block.get("weights") and block.get("weights_backbone", True):
        raise ConfigError(
            "model: with weights_backbone, torchvision gives SSDlite another shape, which a checkpoint couldn't "
            "rebuild without a download. Set `weights: DEFAULT`, or `weights_backbone: null`."
        )
    if block["_target_"].startswith(DETECTORS) and block.get("weights"):
        return {key: value for key, value in block.items() if key != "num_classes"}
    takes_it = "num_classes" in targets.parameters_of(targets.locate(block["_target_"], "model"))
    return block | {"num_classes": len(class_names)} if takes_it and "box_predictor" not in block else block


def _is_block(value: Any) -> bool:
    return isinstance(value, dict) and "_target_" in value


def without_downloads(node: Any, where: str = "model") -> Any:
    """The same network with random weights, for when a checkpoint is about to supply them."""
    if isinstance(node, list):
        return [without_downloads(item, where) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: without_downloads(value, f"{where}.{key}") for key, value in node.items()}
    if not _is_block(node):
        return node
    known = targets.parameters_of(targets.locate(node["_target_"], where))
    switches = _DOWNLOADS if node["_target_"].startswith(LIBRARIES) else ("encoder_weights", "pretrained")
    for key in switches:
        if key in node or (key in known and known[key].default not in (None, False, inspect.Parameter.empty)):
            node[key] = None if key in known and known[key].default is None else _DOWNLOADS[key]
    return node


def build_model(block: dict[str, Any], kind: str | None, classes: int) -> nn.Module:
    model = targets.build(block, "model")
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model: {block['_target_']} gives a {type(model).__name__}, not a torch.nn.Module.")
    if kind == "classification" and block["_target_"].startswith(("timm.", "torchvision.models.", "models.")):
        with targets.blaming("model"):
            models.fit_head(model, classes)
    if kind and any(base.__module__.startswith(DETECTORS) for base in type(model).__mro__):
        with targets.blaming("model"):
            return models.Detector(model, classes)
    return model


def check_bands(model: nn.Module, block: dict[str, Any], band_names: tuple[str, ...]) -> None:
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    # A user's own network may treat its bands in any way, so only the libraries' are checked here.
    if block["_target_"].startswith(LIBRARIES) and first and first.in_channels != len(band_names):
        raise ConfigError(
            f"model takes {first.in_channels} bands (in_channels), but train_dataset has {len(band_names)}: "
            f"{', '.join(band_names)}. Change in_channels, or choose with selected_bands."
        )


def recipe(block: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """What a checkpoint stores in order to build this network again, with no download and no secret."""
    kind, settings = type(model), getattr(model, "config", None)
    if kind.__module__.startswith("transformers.") and settings is not None:
        config = {"_target_": f"transformers.{type(settings).__name__}", **settings.to_diff_dict()}
        block = {"_target_": f"transformers.{kind.__name__}", "config": config}
    elif hasattr(model, "transform_input"):  # torchvision's Inceptions change shape with their pretrained weights.
        block = block | {
            "transform_input": model.transform_input,
            "aux_logits": model.aux_logits,
            "init_weights": False,
        }
    return secrets.redact_tree(without_downloads(block), secrets.hide_secrets)


def trusted(block: dict[str, Any], source: Path, vouched_for: Set[str] = frozenset()) -> dict[str, Any]:
    """A stored recipe, if it builds nothing but networks from the libraries that we name."""
    for inner, where in targets.blocks_in(block, "model"):
        name = str(inner["_target_"])
        if name in vouched_for:
            continue
        if not (name.startswith(LIBRARIES) and _is_network(name, where)) or inner.get("_partial_"):
            raise ConfigError(
                f"{source} wants to build {name}, which is not a network of Mansard, smp, timm, torchvision, torch.nn "
                "or transformers' SegFormer. That runs its code: pass --trust if you trust the file."
            )
    return _without_loaders(block)


def _is_network(name: str, where: str) -> bool:
    if "__" in name or (name.startswith("transformers.") and not name.startswith("transformers.Segformer")):
        return False
    target = targets.locate(name, where)
    home = f"{getattr(target, '__module__', '')}."
    if inspect.isclass(target):
        return home.startswith(LIBRARIES) and (issubclass(target, nn.Module) or name == "transformers.SegformerConfig")
    if home.startswith("torchvision.models."):
        return target.__name__ in targets.locate("torchvision.models.list_models", where)()
    return name in ("timm.create_model", "segmentation_models_pytorch.create_model")


def _without_loaders(node: Any) -> Any:
    if isinstance(node, dict):
        return {k: _without_loaders(v) for k, v in node.items() if not any(word in str(k) for word in _LOADERS)}
    return [_without_loaders(item) for item in node] if isinstance(node, list) else node


def read_starting_point(path: Path, model: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights in a checkpoint or a bare state dict, and as much of a card as is known."""
    if foreign := as_starting_point(path, model):
        return foreign
    content = checkpoint.read_weights_file(path)
    if not isinstance(content, dict):
        raise ConfigError(f"init_from: {path} holds no weights.")
    nested = next((content[key] for key in ("state_dict", "model") if isinstance(content.get(key), dict)), content)
    return nested, content.get("card") or {}


def renew_head(model: nn.Module) -> None:
    """Forget the old classes, even where there are as many new ones."""
    if isinstance(model, models.ObjectModel):
        model.renew_head()
    else:
        *_, head = (module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear))
        head.reset_parameters()
    log.info("The classes differ from those of init_from, so the head starts afresh.")
