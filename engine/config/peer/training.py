"""A training config of the peer, as one of ours. A config that is already ours comes out as it went in."""

import copy
import difflib
from collections.abc import Collection
from pathlib import Path, PurePath
from typing import Any

from engine.config import schema
from engine.config.interpolation import KeyPath, walk
from engine.config.peer import datasets, handlers, metrics, modes, networks, objective
from engine.config.peer.augmentations import translate_augmentations
from engine.config.peer.blocks import Block, as_list, block_at, class_of, discard, section, target_of
from engine.config.peer.nearest import refuse_the_rest
from engine.config.peer.notes import PACKAGE, Notes
from engine.config.peer.trainer import translate_trainer
from engine.config.peer.weights_file import is_peer_checkpoint

_LIGHTNINGS_EPOCHS = 1000


def translate(tree: Block, default_output_dir: str, interpolated: Collection[KeyPath], notes: Notes) -> Block:
    """`interpolated` are the keys that interpolations have used, which therefore had their effect."""
    tree = copy.deepcopy(tree)
    is_peers, has_peers_data = _is_peers(tree), _names_their_classes(tree.get("train_dataset"))
    _drop_hydras_keys(tree)
    hydra_folder = block_at(tree.pop("hydra", None), "run").get("dir")
    translate_trainer(tree, notes)
    if hydra_folder:
        notes.ignored("hydra" if tree.get("output_dir") else "hydra (but for its run.dir, as output_dir)")
    tree["output_dir"] = tree.get("output_dir") or hydra_folder or default_output_dir
    if is_peers and (model := networks.translate_model(tree, notes)) is not None:
        tree["model"] = model
        objective.drop_needless_loss(tree, notes)
    if has_peers_data:  # So it was written for the peer, and isn't one of ours with a few of its spellings.
        _follow_their_defaults(tree, interpolated, notes)
    datasets.translate_datasets(tree, notes)
    translate_augmentations(tree, notes)
    objective.translate_loss(tree, notes)
    objective.translate_optimization(tree, notes)
    metrics.translate_metrics(tree, notes)
    handlers.translate_handlers(tree, PurePath(str(tree["output_dir"])).name, notes)
    _spare_peer_checkpoints(tree, notes)
    if is_peers:
        metrics.drop_pixel_metrics(tree, notes)
        handlers.translate_monitors(tree, notes)
        _drop_scratch_keys(tree, interpolated, notes)
        _say_what_differs(tree, notes)
    refuse_the_rest({key: value for key, value in tree.items() if key in schema.Config.model_fields})
    return tree


def _is_peers(tree: Block) -> bool:
    """Only then are unknown keys passed over, and monitors respelt: in a config of ours they would be mistakes."""
    has_their_keys = any(key in tree for key in modes.PEER_KEYS) or tree.get("mode") in (modes.TRAIN, modes.VALIDATE)
    return has_their_keys or _names_their_classes(tree)


def _names_their_classes(node: Any) -> bool:
    return any(target_of(block).startswith((PACKAGE, *handlers.LIGHTNING)) for _, block in walk(node))


def _follow_their_defaults(tree: Block, interpolated: Collection[KeyPath], notes: Notes) -> None:
    trainer = section(tree, "trainer")
    if trainer.get("max_epochs") is None and trainer.get("max_steps") in (None, -1) and not trainer.get("max_time"):
        trainer["max_epochs"] = _LIGHTNINGS_EPOCHS
        notes.translated(f"no limit (Lightning's {_LIGHTNINGS_EPOCHS} epochs)")
    if ("task",) in interpolated:  # There it is a scratch key, as for torchmetrics.
        tree.pop("task", None)


def _drop_hydras_keys(tree: Block) -> None:
    """We always build nested blocks, and pass plain lists and dicts."""
    tree.pop("mode", None)
    for _, node in list(walk(tree)):
        if target_of(node):
            node.pop("_convert_", None)
            node.pop("_recursive_", None)


def _drop_scratch_keys(tree: Block, interpolated: Collection[KeyPath], notes: Notes) -> None:
    """The peer passes over any key. One that looks like a misspelt real one is left, for the schema to name."""
    for key in "pl_model", *modes.FRAME_FIELD_KEYS * _has_frame_field(tree):
        tree.pop(key, None)
    for at, kind in ((), schema.Config), (("hyperparameters",), schema.Hyperparameters):
        block = block_at(tree, *at)
        for key in [key for key in block if key not in kind.model_fields]:
            if any(path[: len(at) + 1] == (*at, key) for path in interpolated):
                del block[key]
            elif not difflib.get_close_matches(str(key), kind.model_fields.keys() - block.keys(), cutoff=0.82):
                discard(block, [key], ".".join(at), notes)


def _spare_peer_checkpoints(tree: Block, notes: Notes) -> None:
    """Theirs can start a run but not continue one, and ours must not be written over them."""
    options = block_at(tree, "hyperparameters")
    if (start := options.get("resume_from_checkpoint")) and is_peer_checkpoint(Path(str(start)).expanduser()):
        del options["resume_from_checkpoint"]
        tree["init_from"] = tree.get("init_from") or start
        notes.differs(f"{start} is the peer's, so training starts from its weights, at epoch 0 with a new optimizer.")
    savers = [each for each in as_list(tree.get("callbacks")) if target_of(each) == "callbacks.ModelCheckpoint"]
    places = [(saver, "dirpath", "") for saver in savers if saver.get("dirpath")]
    for block, key, below in *places, (tree, "output_dir", "checkpoints"):
        folder = Path(str(block[key]), below)
        if any(map(is_peer_checkpoint, folder.expanduser().glob("*.ckpt"))):
            block[key] = str(Path(str(block[key]), "mansard"))
            notes.differs(f"{folder} holds the peer's checkpoints, so {key} is {block[key]}.")


def _has_frame_field(tree: Block) -> bool:
    return target_of(tree.get("model")) == "models.FrameFieldModel"


def _say_what_differs(tree: Block, notes: Notes) -> None:
    if _has_frame_field(tree) and tree["model"].get("compute_crossfield", True):
        notes.differs("angle masks are read as angles and turn with the image, so the field learns true directions.")
    if objective.asks_for_norms(tree):
        notes.differs(
            "a loss norm is a mean over samples, not the last batch's value, and no pixel weight is negative."
        )
    steps = [class_of(node) for _, node in walk(tree.get("train_dataset"))]
    if target_of(tree.get("train_dataset")).startswith("imagery.") and not {"Normalize", "ToFloat"} & set(steps):
        notes.differs("with no Normalize, each band is standardised by the training data's mean and deviation.")
    if tree.get("metrics"):
        notes.differs("metrics count all of an epoch's pixels, and are not means over batches.")
    if any(class_of(handler).endswith("WarmupCallback") for handler in as_list(tree.get("callbacks"))):
        notes.differs("a warm-up freezes all of its epochs, not only the last.")
