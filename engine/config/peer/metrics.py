"""Metrics as older libraries named them, and the names under which the peer logs values."""

import re
from typing import Any

from engine.config.peer.blocks import Block, as_list, class_of, discard, retarget, target_of
from engine.config.peer.networks import draws_polygons, finds_objects
from engine.config.peer.notes import Notes

_FORMER_HOMES = "pytorch_lightning.metrics.", "segmentation_models_pytorch.utils.metrics."
_RENAMED = {
    "IoU": "JaccardIndex",
    "F1": "F1Score",
    "Fscore": "F1Score",
    "Dice": "F1Score",
    "FBeta": "FBetaScore",
    "Fbeta": "FBetaScore",
    "MatthewsCorrcoef": "MatthewsCorrCoef",
    "Hinge": "HingeLoss",
    "MAP": "detection.MeanAveragePrecision",
}
_GONE = "compute_on_step", "mdmc_average", "mdmc_reduce", "multiclass", "is_multiclass", "absent_score"
_GONE_FROM_SMP = "eps", "activation", "ignore_channels", "name"
_PHASES = {"val": "val", "valid": "val", "validation": "val", "train": "train", "training": "train"}
_PHASE = "|".join(_PHASES)
_MONITOR = re.compile(
    rf"(?:metrics/|avg_)?(?:(?P<before>{_PHASE})[_/](?P<last>\w+?)|(?P<first>\w+?)[_/](?P<after>{_PHASE}))"
    r"(?P<unit>_epoch|_step)?"
)
# Every task on pixels has these scores, whatever `metrics` lists.
_SCORES = {"io_u": "iou", "iou_score": "iou", "miou": "iou", "fscore": "f1", "dice": "f1", "acc": "accuracy"}
_SCORES |= {"jaccard_index": "iou", "f1_score": "f1"}


def translate_metrics(tree: Block, notes: Notes) -> None:
    if tree.get("metrics") is None:
        return
    tree["metrics"] = as_list(tree["metrics"])
    for block in tree["metrics"]:
        target, name = target_of(block), class_of(block)
        if not target.startswith((*_FORMER_HOMES, "torchmetrics.")):
            continue
        discard(block, _GONE + _GONE_FROM_SMP * (".utils." in target), name, notes)
        if name in _RENAMED or target.startswith(_FORMER_HOMES):
            if block.pop("reduction", None) == "none":
                block["average"] = "none"
            if "beta" in block or name.lower() == "fbeta":
                beta = block.get("beta", 1)  # torchmetrics now insists on a float.
                name, block["beta"] = "FBeta", float(beta) if isinstance(beta, int) else beta
            retarget(block, f"torchmetrics.{_RENAMED.get(name, name)}", notes)


def drop_pixel_metrics(tree: Block, notes: Notes) -> None:
    if finds_objects(tree.get("model")) and tree.get("metrics"):
        on_pixels = [each for each in tree["metrics"] if re.match(r"torchmetrics\.(?!detection)", target_of(each))]
        tree["metrics"] = [each for each in tree["metrics"] if each not in on_pixels]
        for each in on_pixels:
            notes.ignored(f"the metric {class_of(each)}")


def our_monitor(name: Any, tree: Block, notes: Notes) -> Any:
    """`val_loss`, `val/loss`, `validation_loss` and the like are `loss/val`."""
    if not (match := _MONITOR.fullmatch(str(name))):
        return name
    words = re.sub("^(Binary|Multiclass)", "", match["last"] or match["first"])
    score = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", words).lower() if words[:1].isupper() else words
    listed = {class_of(each).removeprefix("Binary").removeprefix("Multiclass") for each in as_list(tree.get("metrics"))}
    phase = _PHASES[match["before"] or match["after"]]
    # A listed metric may have settings of its own, but covers only validation.
    if phase != "val" or score.title().replace("_", "") not in listed:
        score = _SCORES.get(score, score)
    if score == "iou" and finds_objects(tree.get("model")) and class_of(tree["model"]) != "PolygonRNN":
        score = "mask_ap_50" if draws_polygons(tree["model"]) else "ap_50"
        notes.differs(f"{name} is replaced by {score}/val, which also counts the objects that are missed or false.")
    ours = f"{'step_' * (match['unit'] == '_step' and score == 'loss')}{score}/{phase}"
    if ours != name:
        notes.translated(f"{name} (now {ours})")
    return ours
