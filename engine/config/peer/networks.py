"""The peer's Lightning modules and networks."""

import copy
from typing import Any

from engine.config.interpolation import walk
from engine.config.peer.blocks import Block, block_at, class_of, discard, discard_usual, rename, retarget, target_of
from engine.config.peer.notes import Notes, peer_class, unsupported

_MODULES = (
    "Model",
    "FrameFieldSegmentationPLModel",
    "ObjectDetectionPLModel",
    "InstanceSegmentationPLModel",
    "PolygonRNNPLModel",
    "GenericPolyMapperPLModel",
)
_DETECTORS = "torchvision.models.detection."
_POLYGON_MODELS = "models.PolygonRNN", "models.ModPolyMapper"
_CHANNELS = "compute_interior", "compute_edge", "compute_vertex"
_USUAL_HEADS = {
    "replace_seg_head": (True, "the usual two-layer head, or an smp model alone"),
    "module_activation": (None, "the usual ELU"),
    "frame_field_activation": (None, "the usual tanh"),
}


def translate_model(tree: Block, notes: Notes) -> Any:
    """Our `model` block for a config of the peer. The tree is left as it is."""
    model: Any = copy.deepcopy(tree.get("model"))
    module = tree.get("pl_model")
    if module is not None:
        if peer_class(module) not in _MODULES:
            nearest = (
                "a `task` of your own, derived from engine.Task. Without pl_model, the task follows from the model"
            )
            raise unsupported("pl_model", target_of(module) or "a block with no _target_", nearest)
        notes.translated("pl_model")
        discard(dict(module), [key for key in module if key != "_target_"], "pl_model", notes)
    name = peer_class(model)
    if name == "PolygonRNN" or (peer_class(module) == "PolygonRNNPLModel" and not target_of(model)):
        return _polygon_rnn(block_at(model), notes)
    if name in ("ModPolyMapper", "NaiveModPolyMapper"):
        return _polymapper(model, notes)
    if name in ("ObjectDetectionModel", "InstanceSegmentationModel"):
        model = _detector(model, notes)
    if name == "FrameFieldModel":
        retarget(model, "models.FrameFieldModel", notes)
    if target_of(model) == "models.FrameFieldModel":
        _frame_field(model, tree, notes)
    for _, block in list(walk(model)):
        _follow_libraries(block, notes)
    return model


def finds_objects(model: Any) -> bool:
    return target_of(model).startswith(_DETECTORS) or draws_polygons(model)


def draws_polygons(model: Any) -> bool:
    return target_of(model) in _POLYGON_MODELS


def _frame_field(model: Block, tree: Block, notes: Notes) -> None:
    """The top level switches the losses of each output, and the model its heads. An output needs both."""
    discard_usual(model, _USUAL_HEADS, "model", notes)
    for key in "compute_seg", "compute_crossfield":
        if model.pop(key, True) is False or tree.get(key) is False:
            model[key] = False
    own, shared = block_at(model, "seg_params"), block_at(tree, "seg_params")
    if own and any(own.get(key, True) != shared[key] for key in shared.keys() & _CHANNELS):
        notes.differs("seg_params and model.seg_params disagree, so the model's also choose the losses.")
    channels = {key: value for key, value in (own or shared).items() if key not in _CHANNELS or value is not True}
    model.pop("seg_params", None)
    if channels:
        model["seg_params"] = channels


def _detector(model: Block, notes: Notes) -> Block:
    notes.translated(class_of(model))
    base = block_at(model, "base_model")
    if not target_of(base).startswith(_DETECTORS):
        raise unsupported("model.base_model", target_of(base) or "leaving it out", "models.FasterRCNN or MaskRCNN")
    for key in "head", "box_predictor", "mask_predictor":
        if class_of(model.get(key)) not in ("", "FastRCNNPredictor", "MaskRCNNPredictor"):
            raise unsupported(f"model.{key}", target_of(model[key]), "the detector's own head: leave this block out")
    if block_at(model, "mask_predictor").get("dim_reduced", 256) != 256:
        notes.differs("the mask head keeps torchvision's 256 channels, whatever model.mask_predictor.dim_reduced is.")
    known = "_target_", "base_model", "head", "box_predictor", "mask_predictor"
    discard(model, [key for key in model if key not in known], "model", notes)
    base.pop("num_classes", None)
    notes.differs("the detector's classes are those of the data, and it neither resizes nor normalises a second time.")
    return base


def _polygon_rnn(model: Block, notes: Notes) -> Block:
    notes.translated("PolygonRNN")
    notes.differs("PolygonRNN has a ResNet-18 (`model.backbone: vgg16` gives VGG) and no dense LSTM on top.")
    rename(model, {"load_vgg": "pretrained"})
    return {"_target_": "models.PolygonRNN", **{key: value for key, value in model.items() if key != "_target_"}}


def _polymapper(model: Block, notes: Notes) -> Block:
    notes.differs("ModPolyMapper has a ResNet-18 (see model.backbone), and its classes are those of the data.")
    if class_of(model) == "NaiveModPolyMapper":
        notes.differs("NaiveModPolyMapper's detector and PolygonRNN are replaced by one network with one backbone.")
        switches = [value for path, value in walk(model) if path[-1:] in (("pretrained",), ("load_vgg",))]
        model = {"_target_": model["_target_"]} | ({"pretrained": any(switches)} if switches else {})
    model.pop("num_classes", None)
    retarget(model, "models.ModPolyMapper", notes)
    return model


def _follow_libraries(block: Any, notes: Notes) -> None:
    """Arguments that smp and torchvision have renamed."""
    if target_of(block).startswith("segmentation_models_pytorch."):
        rename(block, {"decoder_use_batchnorm": "decoder_use_norm", "psp_use_batchnorm": "decoder_use_norm"})
    elif target_of(block).startswith("torchvision.models."):
        for old, new in {"pretrained": "weights", "pretrained_backbone": "weights_backbone"}.items():
            if old in block:
                block.setdefault(new, "DEFAULT" if block.pop(old) else None)
                notes.translated(old)
