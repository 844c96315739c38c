"""Small edits of a config's tree. They pass over what has the wrong shape, and leave it to the schema to say so."""

from collections.abc import Iterable, Mapping
from typing import Any

from engine.config.peer.notes import Notes, unsupported
from engine.errors import ConfigError

Block = dict[str, Any]


def block_at(node: Any, *keys: str) -> Block:
    """The block under these keys, or else an empty one that belongs to nothing."""
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}


def section(tree: Block, key: str) -> Block:
    """The block under this key, which is made if there is none."""
    if tree.get(key) is None:
        tree[key] = {}
    return block_at(tree, key)


def target_of(block: Any) -> str:
    return str(block_at(block).get("_target_", "")).strip()


def class_of(block: Any) -> str:
    return target_of(block).rpartition(".")[2]


def as_list(node: Any, marker: str = "_target_") -> list[Any]:
    """Hydra can't merge lists, so its users often name the items, and switch one off with null."""
    is_named = isinstance(node, dict) and marker not in node and all(isinstance(v, dict | None) for v in node.values())
    items = node.values() if is_named else node if isinstance(node, list) else [node]
    return [item for item in items if item is not None]


def discard(block: Block, keys: Iterable[str], where: str, notes: Notes) -> None:
    for key in keys:
        if block.pop(key, None) is not None:
            notes.ignored(f"{where}.{key}".removeprefix("."))


def discard_usual(block: Block, usual: Mapping[str, tuple[Any, str]], where: str, notes: Notes) -> None:
    """`usual` has each key's one value that we follow, and the nearest thing to any other."""
    for key, (value, nearest) in usual.items():
        if block.get(key) not in (None, value):
            raise unsupported(f"{where}.{key}", target_of(block[key]) or str(block[key]), nearest)
    discard(block, usual, where, notes)


def move(source: Block, old: str, destination: Block, new: str) -> None:
    if (value := source.pop(old, None)) is not None:
        if destination.get(new) not in (None, value):
            raise ConfigError(f"{old} and {new} are both given, in two places or spellings. Keep one.")
        destination[new] = value


def rename(block: Block, names: Mapping[str, str]) -> None:
    for old, new in names.items():
        move(block, old, block, new)


def retarget(block: Block, target: str, notes: Notes) -> None:
    notes.translated(class_of(block))
    block["_target_"] = target
