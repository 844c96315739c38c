"""The peer's modes `predict` and `predict-from-batch`."""

import logging
import os
import shlex
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from engine.config import targets
from engine.config.peer.arguments import without_passwords
from engine.config.peer.networks import translate_model
from engine.config.peer.notes import Notes
from engine.config.peer.predicting_blocks import Top
from engine.config.peer.predicting_request import Request, read_request
from engine.errors import ConfigError

if TYPE_CHECKING:
    from engine.prediction import Predictor

log = logging.getLogger(__name__)
KEYS = Top.model_fields.keys()


def run(tree: dict[str, Any], notes: Notes) -> int:
    started, request = time.monotonic(), read_request(tree, notes)
    notes.log()

    from engine.config.peer.predicting_outputs import Delivery
    from engine.prediction import Products, conclude, predict_files
    from imagery import find_rasters

    delivery = Delivery(request, find_rasters(request.reader.inputs()))
    predictor = _predictor(request, tree)
    handlers = _polygonizers(request, predictor)
    # A config that names no output at all gets ours.
    polygons = True if handlers else False if request.folder else None
    maps = request.processor.output_probs_dir is not None
    products = Products(maps, polygons, separate=request.layer_for_each_image, boxes=request.top.boxes)
    names_all = request.folder and (request.layer or request.table or not handlers)
    output = request.folder / ".mansard" / "predicted" if request.folder and names_all else request.top.output_dir
    report = predict_files(predictor, delivery.sources, output, products, handlers)
    if os.environ.get("RANK", "0") == "0" and request.folder:
        delivered = delivery.deliver(report)
        if names_all:
            report, output = replace(report, written=delivered, skipped=[]), request.folder
    conclude(report, output, time.monotonic() - started)
    return 0


def convert(tree: dict[str, Any], notes: Notes) -> str:
    """Our command for the same job."""
    request = read_request(without_passwords(tree, notes), notes)
    polygonizer = dict(request.polygonizer or {})
    output = request.folder or request.top.output_dir
    suffix = request.layer.suffix.lower()[1:] if request.layer else ""
    options = request.settings | {
        "threshold": polygonizer.pop("threshold", request.top.inference_threshold),
        "method": polygonizer.pop("method", None),
        "format": {"json": "geojson"}.get(suffix, suffix),
        "table": request.table,
        "no-polygons": bool(request.folder) and request.polygonizer is None,
        "maps": request.processor.output_probs_dir is not None,
        "separate": request.layer_for_each_image,
        "boxes": request.top.boxes,
        "device": request.device != "auto" and request.device,
    }
    words = ["mansard", "predict", str(request.top.checkpoint_path), *request.reader.inputs(), "--output", str(output)]
    for name, value in options.items():
        if value is not False and value not in (None, ""):
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    lines = ["# The command names its outputs after the images."]
    if polygonizer:
        given = ", ".join(f"{key}: {value}" for key, value in polygonizer.items())
        lines.append(f"# For {given}, list a polygonizer handler under --config.")
    if _description(tree).get("inference_processor"):
        lines.append("# It normalises images as the checkpoint says, not as inference_processor does.")
    return "\n".join([*lines, shlex.join(words), ""])


def _description(tree: dict[str, Any]) -> dict[str, Any]:
    """What the config says of the checkpoint's network and input."""
    processor = tree.get("inference_processor") or {}
    normalizing = {key: value for key, value in processor.items() if key.startswith("normalize_") and value is not None}
    return {"model": tree.get("model"), "train_dataset": tree.get("train_dataset"), "inference_processor": normalizing}


def _predictor(request: Request, tree: dict[str, Any]) -> "Predictor":
    from engine.prediction import Predictor, load_network

    # The config is the user's own, so what it names may be built. A checkpoint gains no other trust by that.
    model = translate_model({"model": request.top.model}, Notes())
    names = {str(block["_target_"]) for block, _ in targets.blocks_in(model, "model")}
    own_code = {name for name in names if not name.startswith(("models.", "segmentation_models_pytorch."))}
    network = load_network(request.top.checkpoint_path, request.device, trust=own_code, described=_description(tree))
    settings, card = request.settings, network.card
    if card.task == "polygon_rnn" and not request.top.boxes:
        raise ConfigError("A PolygonRNN outlines boxes, and doesn't find them. Add `boxes: LAYER`, a vector file.")
    one_probability = len(card.class_names) == 2 or card.finds_objects
    if settings["threshold"] and (not one_probability or card.task in ("polygon_rnn", "classification")):
        log.info("inference_threshold is not used: this model gives its likeliest class.")
        settings["threshold"] = None
    return Predictor(network, **settings)


def _polygonizers(request: Request, predictor: "Predictor") -> list[Any]:
    from engine.prediction.plan import polygonizer_class

    if predictor.gives_objects and (request.rasters or request.processor.output_probs_dir):
        raise ConfigError("export_strategy: an object model gives no rasters. Use VectorFileExportInferenceStrategy.")
    if request.polygonizer is None:
        return []
    options = request.object_options if predictor.gives_objects else request.polygonizer
    if request.polygonizer and (predictor.gives_objects or not predictor.legend.finds_objects):
        log.info("The polygonizer's method is not used: it is for maps of one kind of object.")
    return [polygonizer_class(predictor)(**options, table=request.table)]
