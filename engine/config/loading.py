"""Reading a config: YAML, overrides, interpolation, translation, and the schema."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine import secrets
from engine.config import interpolation, peer, schema, yaml_file


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> schema.Config:
    tree, interpolated, environment = read_tree(Path(path), overrides)
    tree.setdefault("output_dir", f"runs/{Path(path).stem}")
    config = schema.validate(tree, interpolated)
    # Keys that only interpolations used have done their job, and would be unknown to a second reading.
    config._stored = secrets.redact_tree(_without_variables(_known(tree, config), environment))
    return config


def read_tree(path: Path, overrides: Sequence[str] = ()) -> tuple[dict[str, Any], set[tuple[str, ...]], dict[str, str]]:
    """The resolved tree in our spelling, the keys that interpolations used, and the environment that they read."""
    tree = yaml_file.read(path)
    interpolated = interpolation.references(tree)
    interpolation.apply_overrides(tree, overrides)
    interpolated |= interpolation.references(tree)
    resolved = interpolation.resolve(tree)
    for keys, value in interpolation.walk(resolved):
        if keys and secrets.is_secret_key(keys[-1]) and isinstance(value, str):
            secrets.remember(value)
    # Targets may name a file in the working folder or beside the config.
    sys.path += [folder for folder in (os.getcwd(), str(path.resolve().parent)) if folder not in sys.path]
    return peer.translate(resolved), interpolated, interpolation.environment_used(tree)


def _known(tree: Any, block: Any) -> Any:
    if not isinstance(block, schema.BaseModel) or not isinstance(tree, dict) or isinstance(block, schema.Data):
        return tree
    return {key: _known(value, getattr(block, key)) for key, value in tree.items() if key in type(block).model_fields}


def _without_variables(node: Any, environment: dict[str, str]) -> Any:
    """Put `${oc.env:NAME}` back for every variable that isn't plainly harmless, since any may be a secret."""
    if isinstance(node, dict):
        return {key: _without_variables(value, environment) for key, value in node.items()}
    if isinstance(node, list):
        return [_without_variables(item, environment) for item in node]
    if isinstance(node, str):
        for name, value in sorted(environment.items(), key=lambda pair: -len(pair[1])):
            if not _is_harmless(name, value) and (node == value or len(value) >= secrets.SHORTEST):
                node = node.replace(value, f"${{oc.env:{name}}}")
    return node


def _is_harmless(name: str, value: str) -> bool:
    is_path = os.path.exists(value) or (len(Path(value).parts) > 2 and os.path.isdir(Path(value).parent))
    return not secrets.is_secret_variable(name) and (is_path or (len(value) < secrets.SHORTEST and value.isdecimal()))
