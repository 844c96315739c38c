"""Hydra's way of putting a config together: `defaults` lists, groups, packages, and its own `hydra` block."""

import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from engine.config import interpolation, yaml_file
from engine.config.peer.blocks import Block, block_at
from engine.errors import ConfigError, suggestion

MAX_FILES = 200
_SUFFIXES = ".yaml", ".yml"
_PACKAGE = re.compile(r"\ufeff?(?:\s*(?:#|---|%)[^\r\n]*[\r\n])*?\s*#\s*@package\s+(\S+)")
_SELF = "_self_"
Keys = tuple[str, ...]


class _Entry(NamedTuple):
    """A line of a `defaults` list."""

    group: str  # The folder, from the main file's.
    package: str | None  # What follows an @.
    options: Any  # The files in that folder.
    words: list[str]  # `optional`, `override`, or `fixed` for a file that is named with no choice.

    @property
    def key(self) -> str:
        return self.group if self.package is None else f"{self.group}@{self.package}"


def compose(path: Path, overrides: Sequence[str]) -> tuple[Block, list[str]]:
    """The file merged with those that it lists, and the overrides that choose no file."""
    tree = yaml_file.read(path)
    composer = _Composer(path.parent, overrides)
    is_own_key = any(keys[:1] == ("defaults",) for keys in interpolation.references(tree))
    lines = None if is_own_key else tree.pop("defaults", None)
    parts = composer.expand(tree, lines, path, "", (), composer.added())
    merged: Block = {}
    for part in parts:
        merged = _merge(merged, part)
    return merged, [_in_the_files_spelling(each, merged) for each in composer.overrides]


class _Composer:
    def __init__(self, root: Path, overrides: Sequence[str]) -> None:
        self.root, self.overrides = root, list(overrides)
        self._choices: dict[str, Any] = {}
        self._open: list[Path] = []
        self._files = self._values = 0

    def added(self) -> list[Any]:
        """The lines that `+group=option` adds to the main list."""
        lines = []
        for override in list(self.overrides):
            key, _, text = override.partition("=")
            folder = self.root / key[1:].partition("@")[0]
            if re.fullmatch(r"\+\w[\w/-]*(@[\w.]+)?", key) and any(self._options(folder)):
                self.overrides.remove(override)
                lines.append({key[1:]: _options_in(text, key)})
        return lines

    def expand(self, body: Any, lines: Any, path: Path, group: str, at: Keys, added: Sequence[Any] = ()) -> list[Any]:
        """The contents of a file and of those that it lists, each under its package, in the order of merging."""
        if not isinstance(lines, list | None):
            raise ConfigError(f"{path}: `defaults` must be a list.")
        if path.resolve() in map(Path.resolve, self._open):
            raise ConfigError(f"The defaults lists go in a circle: {' -> '.join(map(str, (*self._open, path)))}.")
        self._count(body, path)
        self._open.append(path)
        lines = lines or []
        parts: list[Any] = []
        # Backwards, so that an `override` is known before the line that it changes.
        for line in reversed([*lines, *[_SELF] * (_SELF not in lines), *added]):
            parts[:0] = [_nested(body, at)] if line == _SELF else self._include(line, path, group, at)
        self._open.pop()
        if not self._open and self._choices:
            raise ConfigError(f"{path}: `override {min(self._choices)}` changes no line of a defaults list.")
        return parts

    def _include(self, line: Any, parent: Path, parent_group: str, parent_at: Keys) -> list[Any]:
        written = _entry(line, parent)
        entry = written._replace(group=posixpath.normpath(posixpath.join("/", parent_group, written.group))[1:])
        if written.group.startswith(".."):
            entry = written._replace(group=posixpath.normpath(posixpath.join(parent_group, written.group)))
        if entry.group.partition("/")[0] == "hydra":  # Its logging, launchers and sweepers.
            return []
        if "override" in entry.words:
            self._choices.setdefault(entry.key, entry.options)
            return []
        options = entry.options if "fixed" in entry.words else self._chosen(entry)
        if options == "???":
            raise ConfigError(f"{parent}: choose one with {entry.key}=NAME.{self._offer(self.root / entry.group, '')}")
        parts = []
        for option in [] if options is None else options if isinstance(options, list) else [options]:
            names = [f"{option}{suffix}" for suffix in (*_SUFFIXES, "")]
            folder = self.root / entry.group
            path = next((folder / name for name in names if (folder / name).is_file()), None)
            if path is None and "optional" in entry.words:
                continue
            if path is None:
                raise ConfigError(f"{parent}, defaults: there is no {folder / names[0]}.{self._offer(folder, option)}")
            body, text = yaml_file.read_any(path)
            lines = body.pop("defaults", None) if isinstance(body, dict) else None
            at = _package(written, _PACKAGE.match(text), entry.group, path.stem, parent_at)
            if not at and not isinstance(body, dict | None):
                raise ConfigError(f"{path} must hold `key: value` lines.")
            parts += self.expand({} if body is None else body, lines, path, entry.group, at)
        return parts

    def _chosen(self, entry: _Entry) -> Any:
        """The command line's choice comes first, and then an `override`'s."""
        options = self._choices.pop(entry.key, entry.options)
        for override in list(self.overrides):
            key, _, text = override.partition("=")
            if key.lstrip("+~") == entry.key and not text.startswith("{"):
                self.overrides.remove(override)
                options = None if key.startswith("~") else _options_in(text, key)
        return options

    def _count(self, body: Any, path: Path) -> None:
        self._files += 1
        self._values += sum(1 for _ in interpolation.walk(body))
        if self._files > MAX_FILES or self._values > yaml_file.MAX_VALUES or len(self._open) >= yaml_file.MAX_DEPTH:
            limits = f"{MAX_FILES} files, {yaml_file.MAX_DEPTH} levels or {yaml_file.MAX_VALUES} values"
            raise ConfigError(f"{path}: the defaults lists come to over {limits}.")

    @staticmethod
    def _options(folder: Path) -> list[str]:
        return sorted(path.stem for suffix in _SUFFIXES for path in folder.glob(f"*{suffix}"))

    def _offer(self, folder: Path, option: Any) -> str:
        options = self._options(folder)
        return suggestion(option, options) or (f" There are: {', '.join(options)}." if options else "")


def _options_in(text: str, key: str) -> Any:
    return yaml_file.parse(text, f"The override of {key}") if text.startswith("[") or text == "null" else text


def _entry(line: Any, path: Path) -> _Entry:
    if isinstance(line, str):
        name, at, package = line.partition("@")
        return _Entry(posixpath.dirname(name), package if at else None, posixpath.basename(name), ["fixed"])
    words = []
    if isinstance(line, dict) and line.pop("optional", None):  # As Hydra 1.0 had it.
        words.append("optional")
    if not isinstance(line, dict) or len(line) != 1 or not str(next(iter(line))).strip():
        raise ConfigError(f"{path}: a line of `defaults` is a file's name or `group: option`.")
    ((key, options),) = line.items()
    *before, name = str(key).split()
    group, at, package = name.partition("@")
    return _Entry(group, package if at else None, options, words + before)


def _package(written: _Entry, header: re.Match[str] | None, group: str, name: str, parent: Keys) -> Keys:
    """Where a file's content goes. An @ and the folder count from the listing file's place, a header from the top."""
    if written.package is not None:
        keys, package = list(parent), written.package
    else:
        keys, package = ([], header[1]) if header else (list(parent), written.group)
    for part in re.split("[./]", package.replace("_group_", group).replace("_name_", name)):
        keys = [] if part == "_global_" else keys if part in ("", "_here_") else [*keys, part]
    return tuple(keys)


def _nested(body: Any, at: Keys) -> Any:
    return {at[0]: _nested(body, at[1:])} if at else body


def _merge(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merge(old[key], value) if key in old else value for key, value in new.items()}
    return old if new == "???" or (new == {} and isinstance(old, list)) else new


def _in_the_files_spelling(override: str, tree: Block) -> str:
    """`trainer` wins over `pl_trainer`, but an override must win over both."""
    match = re.match(r"[+~]*pl_trainer\.(\w+)", override)
    return override.replace("pl_", "", 1) if match and match[1] in block_at(tree, "trainer") else override


def fill_in_hydra(tree: Block, path: Path) -> Block:
    """Answer `${hydra:...}` from a block with what Hydra would know. Of the user's block, only the folder counts."""
    given = block_at(tree, "hydra")
    tree = interpolation.map_text(
        tree, lambda text: text.replace("${hydra:", "${hydra.").replace("${env:", "${oc.env:")
    )
    if "hydra" not in tree and not any(keys[:1] == ("hydra",) for keys in interpolation.references(tree)):
        return tree
    folder = block_at(tree, "hydra", "run").get("dir")
    if folder in (None, ".") or "override_dirname" in str(folder):
        folder = f"runs/{path.stem}"
    job = {"name": block_at(given, "job").get("name", path.stem), "config_name": path.stem, "override_dirname": ""}
    runtime = {"cwd": os.getcwd(), "output_dir": folder}
    return tree | {"hydra": {"run": {"dir": folder}, "job": job, "runtime": runtime}}
