"""Reading a config: YAML, overrides, interpolation, translation, and the schema."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from engine import secrets
from engine.config import interpolation, peer, schema, yaml_file
from engine.errors import ConfigError

_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)['\"]?\s*(?:,(?:[^{}]|\$\{[^{}]*\})*)?\}")


class Trees(NamedTuple):
    resolved: dict[str, Any]
    storable: dict[str, Any]  # The same, with `${oc.env:NAME}` left in place of what may be a secret.
    interpolated: set[tuple[str, ...]]  # The keys that interpolations use.


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> schema.Config:
    trees = read_trees(Path(path), overrides)
    for tree in trees.resolved, trees.storable:
        tree["output_dir"] = tree.get("output_dir") or f"runs/{Path(path).stem}"
    config = schema.validate(trees.resolved, trees.interpolated)
    config._stored = secrets.redact_tree(_known(trees.storable, config))
    return config


def read_trees(path: Path, overrides: Sequence[str] = ()) -> Trees:
    tree, now = yaml_file.read(path), datetime.now()
    interpolated = interpolation.references(tree)
    interpolation.apply_overrides(tree, overrides)
    resolved = interpolation.resolve(tree, now)
    for keys, value in interpolation.walk(resolved):
        if keys and secrets.is_secret_key(keys[-1]) and isinstance(value, str):
            secrets.remember(value)
    storable = resolved
    if (masked := _masked(tree)) != tree:
        with suppress(ConfigError):  # A variable that chooses a block has to be read, and is no secret.
            storable = _unmasked(interpolation.resolve(masked, now))
    # Targets may name a file in the working folder or beside the config.
    sys.path += [folder for folder in (os.getcwd(), str(path.resolve().parent)) if folder not in sys.path]
    return Trees(peer.translate(resolved), peer.translate(storable), interpolated | interpolation.references(tree))


def _known(tree: Any, block: Any) -> Any:
    """Keys that only interpolations used have done their job, and would be unknown to a second reading."""
    if not isinstance(block, schema.BaseModel) or not isinstance(tree, dict) or isinstance(block, schema.Data):
        return tree
    return {key: _known(value, getattr(block, key)) for key, value in tree.items() if key in type(block).model_fields}


def _masked(tree: Any) -> Any:
    def mask(match: re.Match[str]) -> str:
        return match[0] if _is_harmless(match[1]) else f"@env@{match[1]}@"

    return _map_text(tree, lambda text: _VARIABLE.sub(mask, text))


def _unmasked(tree: Any) -> Any:
    return _map_text(tree, lambda text: re.sub(r"@env@(\w+)@", r"${oc.env:\1}", text))


def _map_text(node: Any, change: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {key: _map_text(value, change) for key, value in node.items()}
    if isinstance(node, list):
        return [_map_text(item, change) for item in node]
    return change(node) if isinstance(node, str) else node


def _is_harmless(variable: str) -> bool:
    """Unset, a path or a small number."""
    value = os.environ.get(variable, "")
    is_path = os.path.exists(value) or (len(Path(value).parts) > 2 and os.path.isdir(Path(value).parent))
    is_small = len(value) < secrets.SHORTEST and value.isdecimal()
    return not value or ((is_path or is_small) and not secrets.is_secret_variable(variable))
