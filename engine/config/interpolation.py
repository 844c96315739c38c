"""Overrides and `${...}`."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import cache
from typing import Any

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from engine.config import yaml_file
from engine.errors import ConfigError, suggestion

KeyPath = tuple[str, ...]
_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")


def apply_overrides(tree: dict[str, Any], overrides: Sequence[str]) -> None:
    """`a.b=v` sets a value, `a.0.b=v` one in a list, and `a={...}` adds to a block unless it names a `_target_`.

    `+a=v` and `++a=v` are `a=v`, and `~a` removes a key or a list's item.
    """
    for override in overrides:
        key, equals, text = override.partition("=")
        removes = key.startswith("~")
        if not equals and not removes:
            raise ConfigError(f"The override {override!r} is not of the form key=value.")
        path = _split(key.lstrip("+~"))
        value = text if text.startswith("${") else _value(text, key)
        if not 0 < len(path) <= yaml_file.MAX_DEPTH:
            raise ConfigError(f"An override needs a key of 1 to {yaml_file.MAX_DEPTH} parts.")
        node: Any = tree
        for depth, part in enumerate(path):
            slot = _slot(node, part, ".".join(path[:depth]))
            present = node[slot] if isinstance(node, list) else node.get(slot)
            if depth < len(path) - 1:
                # A copy, since a YAML alias may share the block with another key.
                node[slot] = node = present.copy() if isinstance(present, dict | list) else present or {}
            elif removes:
                if isinstance(node, dict) and slot not in node:
                    raise ConfigError(f"Can't remove {key[1:]}: there is no such key.{suggestion(part, node)}")
                del node[slot]
            elif isinstance(value, dict) and isinstance(present, dict) and value and "_target_" not in value:
                node[slot] = present | value
            else:
                node[slot] = value


def _value(text: str, key: str) -> Any:
    def spaced(node: Any) -> Any:
        """A shell splits at spaces, so `{a:1}` stands for `{a: 1}`. To YAML it is one key with no value."""
        if not isinstance(node, dict):
            return list(map(spaced, node)) if isinstance(node, list) else node
        block = {}
        for name, value in node.items():
            if value is None and ":" in str(name):
                name, _, rest = name.partition(":")
                value = yaml_file.parse(rest, f"The override of {key}")
            block[name] = spaced(value)
        return block

    return spaced(yaml_file.parse(text, f"The override of {key}"))


def _split(key: str) -> KeyPath:
    return tuple(filter(None, re.split(r"[.\[\]]", key.strip())))


def _slot(node: Any, part: str, where: str) -> Any:
    if isinstance(node, dict):
        return int(part) if part.isdecimal() and part not in node else part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    holds = f"a list of {len(node)}, numbered from 0" if isinstance(node, list) else "a single value"
    raise ConfigError(f"Can't override {where}.{part}: {where} is {holds}.")


def walk(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    yield path, node
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        yield from walk(child, (*path, str(key)))


def map_text(node: Any, change: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {key: map_text(value, change) for key, value in node.items()}
    if isinstance(node, list):
        return [map_text(item, change) for item in node]
    return change(node) if isinstance(node, str) else node


def _references_in(text: Any, at: KeyPath) -> list[KeyPath]:
    found = _REFERENCE.findall(text) if isinstance(text, str) else []
    return [(at[: -len(dots)] if dots else ()) + _split(key) for dots, key in found]


def references(tree: dict[str, Any]) -> set[KeyPath]:
    """The keys that interpolations use."""
    return {reference for path, value in walk(tree) for reference in _references_in(value, path)}


def _refuse_explosion(tree: dict[str, Any]) -> None:
    nodes = dict(walk(tree))

    @cache
    def size(path: KeyPath) -> int:
        while path not in nodes:  # Inside a block that is itself an interpolation, or missing.
            path = path[:-1]
            if not isinstance(nodes.get(path, ""), str):
                return 1
        node = nodes[path]
        keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
        parts = [*((*path, str(key)) for key in keys), *_references_in(node, path)]
        return 1 + (len(node) // 100 if isinstance(node, str) else 0) + sum(map(size, parts))

    try:
        too_large = size(()) > yaml_file.MAX_VALUES
    except RecursionError:
        raise ConfigError("The config's interpolations refer to one another in a circle, or too deeply.") from None
    if too_large:
        raise ConfigError(f"The config's interpolations expand to over {yaml_file.MAX_VALUES} values.")


def _values(node: Any, at: KeyPath, is_read: Callable[[KeyPath], bool]) -> Any:
    def value(key: Any) -> Any:
        path = (*at, str(key))
        try:
            child = node[key]
        except OmegaConfBaseException:
            if is_read(path):
                raise
            return MISSING
        return _values(child, path, is_read) if OmegaConf.is_config(child) else child

    return list(map(value, range(len(node)))) if OmegaConf.is_list(node) else {key: value(key) for key in node}


def resolve(tree: dict[str, Any], now: datetime, is_read: Callable[[KeyPath], bool] = bool) -> dict[str, Any]:
    """A value that can't be worked out is an error where it `is_read`, and `???` elsewhere."""
    _refuse_explosion(tree)
    OmegaConf.register_resolver("now", lambda form: now.strftime(form), replace=True)
    try:
        return _values(OmegaConf.create(tree), (), is_read)
    except OmegaConfBaseException as error:
        problem = str(error).splitlines()[0].rpartition("resolving interpolation: ")[2].strip('"')
        missing = re.match(r"Interpolation key '(.*)' not found", problem)
        hint = suggestion(missing[1], (".".join(path) for path, _ in walk(tree))) if missing else ""
        raise ConfigError(f"{error.full_key or 'The config'}: {problem}.{hint}") from None
