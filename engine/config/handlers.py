"""The handlers of a run: the config's, and the default ones that it doesn't replace."""

from pathlib import Path
from typing import Any

import yaml

import callbacks
from engine.config import targets
from engine.config.interpolation import map_text
from engine.config.loading import Document
from engine.config.peer.notes import Notes
from engine.config.schema import Config
from engine.errors import ConfigError
from engine.events import Dispatcher, Event, on
from engine.files import config_text, write_text
from engine.state import State


def load_handlers(path: str | Path) -> list[Any]:
    """The `callbacks` of a YAML file, whatever else it holds."""
    document = Document(path)
    blocks = document.translated(document.resolved(), Notes()).get("callbacks")
    if not isinstance(blocks, list) or not all(isinstance(block, dict) and "_target_" in block for block in blocks):
        raise ConfigError(f"{path} needs a `callbacks` list, with a `_target_` in each item.")
    targets.check(blocks, "callbacks")
    return _build(blocks, "callbacks")


def _build(blocks: list[dict[str, Any]], where: str) -> list[Any]:
    handlers = []
    for index, block in enumerate(blocks):
        target = targets.locate(block["_target_"], f"{where}.{index}")
        is_function = hasattr(target, "subscriptions") and len(block) == 1
        handlers.append(target if is_function else targets.build(block, f"{where}.{index}"))
        with targets.blaming(f"{where}.{index}"):
            Dispatcher(handlers[-1:])
    return handlers


def build_handlers(config: Config, norms: dict[str, int] | None) -> list[Any]:
    handlers = [*_build(config.callbacks, "callbacks"), *_build(config.logger, "logger")]
    if norms is not None:
        # First, so that the config's sample counts win over a listed callback's defaults.
        handlers.insert(0, callbacks.ComputeWeightNormLossesCallback(**norms))
    defaults: list[type] = [callbacks.CSVLogger, callbacks.TensorBoardLogger]
    defaults += [callbacks.Progress] * config.trainer.enable_progress_bar
    defaults += [callbacks.ModelCheckpoint, callbacks.Summary, callbacks.StopOnSignal]
    handlers += [kind() for kind in defaults if not any(isinstance(handler, kind) for handler in handlers)]
    if config.trainer.fast_dev_run:  # Its checkpoints would stand in the real run's way.
        handlers = [handler for handler in handlers if not isinstance(handler, callbacks.ModelCheckpoint)]
    return [*handlers, save_config]


@on(Event.FIT_START, rank_zero=True)
def save_config(state: State) -> None:
    tree = map_text(state.config, lambda text: config_text(text, keep_variables=True))
    write_text(state.output_dir / "config.yaml", yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))
