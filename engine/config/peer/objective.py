"""The peer's losses, optimizers and schedulers."""

from typing import Any

from engine.config.interpolation import walk
from engine.config.peer.blocks import Block, as_list, block_at, class_of, discard, move, retarget, section, target_of
from engine.config.peer.networks import finds_objects
from engine.config.peer.notes import Notes, peer_class
from engine.errors import ConfigError

LOSSES = (
    "SegLoss",
    "CrossfieldAlignLoss",
    "CrossfieldAlign90Loss",
    "CrossfieldSmoothLoss",
    "SegCrossfieldLoss",
    "SegEdgeInteriorLoss",
    "ComputeSegGrads",
    "LossWrapper",
    "MultiLoss",
)
_OPTIMIZERS = "Adam", "AdamW", "RAdam", "SGD"
NORMS_HANDLER = "callbacks.ComputeWeightNormLossesCallback"


def translate_loss(tree: Block, notes: Notes) -> None:
    if "compound_loss" in tree:
        move(tree, "compound_loss", section(tree, "loss_params"), "compound_loss")
    params = block_at(tree, "loss_params")
    move(params, "multi_loss", params, "multiloss")
    discard(block_at(params, "seg_loss_params"), ["use_mixed_precision"], "loss_params.seg_loss_params", notes)
    if peer_class(tree.get("loss")) == "LossWrapper" and "loss_func" in tree["loss"]:
        tree["loss"] = tree["loss"]["loss_func"]
    if peer_class(tree.get("loss")) == "MultiLoss" and not params:
        params = tree["loss_params"] = {"compound_loss": _as_compound(tree.pop("loss"))}
    compound = block_at(params, "compound_loss")
    if compound.keys() == {"normalize_losses"}:
        _normalize_other_loss(tree, params.pop("compound_loss")["normalize_losses"], notes)
    elif "losses" in compound:
        compound["losses"] = [_unwrapped(item) for item in as_list(compound["losses"], "loss")]
    for _, block in walk([tree.get("loss"), params]):
        if (name := peer_class(block)) in LOSSES:
            retarget(block, f"losses.{name}", notes)


def drop_needless_loss(tree: Block, notes: Notes) -> None:
    """The peer's object models have their own loss too, and pass over the config's."""
    if finds_objects(tree.get("model")):
        discard(tree, ["loss", "loss_params"], "", notes)


def asks_for_norms(tree: Block) -> bool:
    params = block_at(tree, "loss_params")
    if compound := block_at(params, "compound_loss"):
        return bool(compound.get("normalize_losses", "normalization_params" in compound))
    return "multiloss" in params


def _normalize_other_loss(tree: Block, normalize: Any, notes: Notes) -> None:
    notes.differs("compound_loss lists no losses, so the config's other loss, or else the task's, stands in.")
    if normalize:
        tree["callbacks"] = [*as_list(tree.get("callbacks")), {"_target_": NORMS_HANDLER}]


def _as_compound(block: Block) -> Block:
    terms, weights = as_list(block.pop("loss_funcs", None)), as_list(block.pop("weights", None))
    if len(terms) != len(weights):
        raise ConfigError(f"loss: MultiLoss has {len(weights)} weights for {len(terms)} loss_funcs.")
    del block["_target_"]
    return block | {"losses": [{"loss": term, "weight": weight} for term, weight in zip(terms, weights, strict=True)]}


def _unwrapped(item: Any) -> Any:
    """We wrap a loss ourselves, once its class weights are a tensor."""
    loss = block_at(item, "loss")
    if peer_class(loss) != "LossWrapper" or "loss_func" not in loss:
        return item
    return item | {"loss": loss["loss_func"]} | ({"name": loss["name"]} if loss.get("name") else {})


def translate_optimization(tree: Block, notes: Notes) -> None:
    optimizer = block_at(tree, "optimizer")
    if peer_class(optimizer) in _OPTIMIZERS:
        retarget(optimizer, f"torch.optim.{class_of(optimizer)}", notes)
        discard(optimizer, ["gc_loc"], "optimizer", notes)
        only_convolutions = optimizer.pop("gc_conv_only", False)
        if optimizer.pop("use_gc", False):
            section(tree, "hyperparameters")["centralize_gradients"] = "convolutions" if only_convolutions else True
    if tree.get("scheduler_list") is None:
        return
    tree["scheduler_list"] = as_list(tree["scheduler_list"], "scheduler")
    for index, item in enumerate(tree["scheduler_list"]):
        discard(block_at(item), ["strict", "reduce_on_plateau"], f"scheduler_list.{index}", notes)
        for _, block in list(walk(item)):
            if target_of(block).startswith("torch.optim."):
                discard(block, ["verbose"], class_of(block), notes)
