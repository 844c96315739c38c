"""Reading a config: YAML, overrides, interpolation, translation, and the schema."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from engine import secrets
from engine.config import interpolation, schema
from engine.config.peer import composing, modes
from engine.config.peer.notes import Notes
from engine.config.peer.training import translate
from engine.errors import ConfigError

VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)['\"]?\s*(,(?:[^{}]|\$\{[^{}]*\})*)?\}")
Tree = dict[str, Any]


class Document:
    """A config's files and overrides put together, with the interpolations still in it."""

    def __init__(self, path: str | Path, overrides: Sequence[str] = ()) -> None:
        self.path, self._now = Path(path), datetime.now()
        tree, overrides = composing.compose(self.path, overrides)
        self.interpolated = interpolation.references(tree)
        interpolation.apply_overrides(tree, overrides)
        self._tree = tree = composing.fill_in_hydra(tree, self.path)
        self.interpolated |= interpolation.references(tree)
        self.mode, self.job = modes.mode_of(tree), modes.job_of(tree)
        self.default_output_dir = f"runs/{self.path.stem}"
        # Targets may name a file in the working folder or beside the config.
        sys.path += [folder for folder in (os.getcwd(), str(self.path.resolve().parent)) if folder not in sys.path]

    def resolved(self, mask: Callable[[str], str] = str) -> Tree:
        """`mask` may turn `${...}` into `@{...}@`, which keeps it from being resolved."""
        tree = interpolation.resolve(
            interpolation.map_text(self._tree, mask), self._now, partial(modes.is_read, self.job)
        )
        tree = interpolation.map_text(tree, lambda text: re.sub(r"@\{((?:oc\.env|now):.*?)\}@", r"${\1}", text))
        for keys, value in interpolation.walk(tree):
            if keys and secrets.is_secret_key(keys[-1]) and isinstance(value, str) and "${" not in value:
                secrets.remember(value)
        return tree

    def storable(self) -> Tree:
        """With `${oc.env:NAME}` left in place of what may be a secret."""
        with suppress(ConfigError):  # A variable that chooses a block has to be read, and is no secret.
            return self.resolved(_mask_secrets)
        return self.resolved()

    def translated(self, tree: Tree, notes: Notes) -> Tree:
        return translate(tree, self.default_output_dir, self.interpolated, notes)

    def config(self) -> schema.Config:
        if self.job:
            raise ConfigError(f"{self.path} has `mode: {self.mode}`, so it describes no training.")
        notes = Notes()
        config = schema.validate(self.translated(self.resolved(), notes), self.interpolated)
        try:
            storable = self.translated(self.storable(), Notes())
        except ConfigError:  # The translation depends on a variable, which is then no secret.
            storable = self.translated(self.resolved(), Notes())
        config._stored, config._notes = secrets.redact_tree(known_keys(storable, config)), notes.lines()
        return config

    def run_job(self) -> int:
        """Do what a mode other than training asks for."""
        return self.job.run(self.resolved(), Notes())


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> schema.Config:
    return Document(path, overrides).config()


def known_keys(tree: Any, block: Any) -> Any:
    """Keys that only interpolations used have done their job, and would be unknown to a second reading."""
    if not isinstance(block, schema.BaseModel) or not isinstance(tree, dict) or isinstance(block, schema.Data):
        return tree
    fields = type(block).model_fields
    return {key: known_keys(value, getattr(block, key)) for key, value in tree.items() if key in fields}


def _mask_secrets(text: str) -> str:
    return VARIABLE.sub(lambda match: match[0] if _is_harmless(match[1]) else f"@{{oc.env:{match[1]}}}@", text)


def _is_harmless(variable: str) -> bool:
    """Unset, a path or a small number."""
    value = os.environ.get(variable, "")
    is_path = os.path.exists(value) or (len(Path(value).parts) > 2 and os.path.isdir(Path(value).parent))
    is_small = len(value) < secrets.SHORTEST and value.isdecimal()
    return not value or ((is_path or is_small) and not secrets.is_secret_variable(variable))
