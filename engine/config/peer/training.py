"""A training config of the peer, as one of ours."""

from typing import Any

from engine.errors import ConfigError


def translate(tree: dict[str, Any]) -> dict[str, Any]:
    tree = dict(tree)
    _translate_trainer(tree)
    if isinstance(tree.get("loss_params"), dict):
        tree["loss_params"] = dict(tree["loss_params"])
        _move(tree["loss_params"], "multi_loss", tree["loss_params"], "multiloss")
    return tree


def _translate_trainer(tree: dict[str, Any]) -> None:
    blocks = [tree.get(name) or {} for name in ("pl_trainer", "trainer")]
    if not all(isinstance(block, dict) for block in blocks):
        return  # The schema says what is wrong with it.
    tree.pop("pl_trainer", None)
    # Ours wins, so that `trainer.max_epochs=1` overrides a file that says pl_trainer.
    tree["trainer"] = trainer = blocks[0] | blocks[1]
    trainer.pop("_target_", None)
    if str(trainer.get("strategy")).startswith("ddp"):
        trainer["strategy"] = "ddp"
    if (gpus := trainer.pop("gpus", None)) is not None:
        trainer.setdefault("accelerator", "cuda" if gpus else "cpu")
        if gpus:
            trainer.setdefault("devices", gpus)
    if folder := trainer.pop("default_root_dir", None):
        tree.setdefault("output_dir", folder)
    for key in "callbacks", "logger":
        _move(trainer, key, tree, key)


def _move(source: dict[str, Any], old: str, destination: dict[str, Any], new: str) -> None:
    if old in source:
        if destination.get(new):
            raise ConfigError(f"{old} and {new} are both given, in two places or spellings. Keep one.")
        destination[new] = source.pop(old)
