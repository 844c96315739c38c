"""Reading a Lightning checkpoint without running any of its code."""

import itertools
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.config import interpolation, targets
from engine.config.yaml_file import MAX_DEPTH, MAX_VALUES
from engine.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

MAX_CLASSES = 1000
_SEARCHED_BYTES = 2**24
_DESCRIBING = "model", "train_dataset"
_NO_PLAIN_REFERENCE = re.compile(r"\$\{(?![\w.\[\]-]+\})")


class Saved(NamedTuple):
    weights: dict[str, "Tensor"]  # The network's, without Lightning's prefix.
    config: dict[str, Any]  # The embedded config. It may name any code.


class _Inert(list[Any]):
    """Stands in for any class or function that a pickle names. Calling it does nothing."""

    state: Any = None

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertMapping:
    """The same for kinds of dict, since torch fills only real ones."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def is_peer_checkpoint(path: Path) -> bool:
    """By Lightning's keys among the pickle's bytes, which needs no torch. Ours start with `format_version`."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as file:
                pickled = file.read(_SEARCHED_BYTES)
    except (OSError, zipfile.BadZipFile, StopIteration):
        return False  # The reader of our own checkpoints says what is wrong with it.
    marked = b"pytorch-lightning_version" in pickled or b"hyper_parameters" in pickled
    return marked and b"format_version" not in pickled[:32]


def read(path: Path) -> Saved:
    content = _load(path)
    if not isinstance(content, dict) or not isinstance(content.get("state_dict"), dict):
        raise ConfigError(f"{path} holds no weights: it has no state_dict.")
    weights = {str(name): value for name, value in content["state_dict"].items() if hasattr(value, "ndim")}
    own = {name.removeprefix("model."): value for name, value in weights.items() if name.startswith("model.")}
    weights = {name.replace("_orig_mod.", ""): value for name, value in (own or weights).items()}
    try:
        return Saved(weights, _description(_plain(content.get("hyper_parameters"), itertools.count())))
    except ConfigError as error:
        raise ConfigError(f"The config inside {path} can't be read. {error}") from None


def _load(path: Path) -> Any:
    """With torch's loader of plain data, which is given a stand-in for every name that it would refuse."""
    from torch import serialization

    from engine import checkpoint

    with targets.blaming(f"{path} is damaged"):
        names = serialization.get_unsafe_globals_in_checkpoint(path)
        if len(names) > MAX_CLASSES:
            raise ValueError(f"it names over {MAX_CLASSES} classes.")
        stand_ins: list[Any] = [(_InertMapping if name.lower().endswith("dict") else _Inert, name) for name in names]
        with serialization.safe_globals(stand_ins):
            return checkpoint.read_weights_file(path, mmap=True)


def _plain(node: Any, counter: Iterator[int], depth: int = 0) -> Any:
    """The values that OmegaConf's objects held. Other objects become None."""
    if next(counter) > MAX_VALUES or depth > 2 * MAX_DEPTH:
        raise ConfigError(f"It has over {MAX_VALUES} values, or is nested over {MAX_DEPTH} deep.")
    if isinstance(node, _Inert):
        state = node.state if isinstance(node.state, dict) else {}
        return _plain(state.get("_content", state.get("_val")), counter, depth + 1)
    if isinstance(node, dict):
        return {key: _plain(value, counter, depth + 1) for key, value in node.items() if isinstance(key, str | int)}
    if isinstance(node, list | tuple):
        return [_plain(item, counter, depth + 1) for item in node]
    if isinstance(node, str):
        # A resolver such as oc.env would let the file read this machine's secrets.
        return None if node == "???" else _NO_PLAIN_REFERENCE.sub("$ {", node)
    return node if isinstance(node, int | float) else None


def _description(saved: Any) -> dict[str, Any]:
    """Apart from the network and its input, it may refer to things that existed only while it trained."""
    tree = saved.get("cfg", saved) if isinstance(saved, dict) else None
    if not isinstance(tree, dict):
        return {}
    return interpolation.resolve(tree, datetime.now(), lambda path: path[0] in _DESCRIBING)
