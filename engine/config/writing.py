"""A config in our own names, as short as it can be."""

import math
import re
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

import yaml

from engine import secrets
from engine.config import interpolation, schema, yaml_file
from engine.config.loading import VARIABLE, Document, Tree, known_keys
from engine.config.peer.notes import Notes
from engine.errors import ConfigError

_WIDTH = 120


def converted(document: Document) -> str:
    """The same job in our terms, under comments that say what was translated."""
    notes = Notes()
    if document.job:
        text = document.job.convert(document.storable(), notes)
    else:
        tree = _short_tree(document, notes)
        safe = _without_secrets(tree)
        text = "\n".join(_lines(safe))
        if safe != tree:
            text = f"# Secrets are written as {secrets.HIDDEN}. Put ${{oc.env:NAME}} in their place.\n{text}"
    comments = [f"# {part}" for line in notes.lines() for part in secrets.redact(line).splitlines()]
    return "\n".join([*comments, text.rstrip("\n")])


def _short_tree(document: Document, notes: Notes) -> Tree:
    portable = None
    for read in document.storable, partial(document.resolved, _keep_open):  # The second keeps more, if it works.
        with suppress(ConfigError):
            portable = document.translated(read(), Notes())
    try:
        resolved = document.resolved()
    except ConfigError:  # The variables need not be set on this machine.
        if portable is None:
            raise
        resolved, portable = document.resolved(_keep_open), None
    tree = document.translated(resolved, notes)
    config = schema.validate(tree, document.interpolated)
    tree = _prefer(portable, tree)
    if tree["output_dir"] == document.default_output_dir:
        del tree["output_dir"]
    tree = _without_defaults(known_keys(tree, config), config)
    return {key: tree[key] for key in schema.Config.model_fields if key in tree}


def _keep_open(text: str) -> str:
    """Variables and the time are read when the new config runs. A secret's default is a secret too."""

    def mask(match: re.Match[str]) -> str:
        return f"@{{oc.env:{match[1]}{'' if secrets.is_secret_variable(match[1]) else match[2] or ''}}}@"

    return re.sub(r"\$(\{now:[^{}]*\})", r"@\1@", VARIABLE.sub(mask, text))


def _prefer(portable: Any, resolved: Any) -> Any:
    """Keep each interpolation that gives the value. One that the translation had to read, as in `gpus`, does not."""
    if isinstance(portable, dict) and isinstance(resolved, dict):
        return {key: _prefer(portable.get(key), value) for key, value in resolved.items()}
    if isinstance(portable, list) and isinstance(resolved, list) and len(portable) == len(resolved):
        return list(map(_prefer, portable, resolved))
    if isinstance(portable, str) and "${" in portable:
        with suppress(ConfigError):
            if "${now:" in portable or interpolation.resolve({"": portable}, datetime.now())[""] == resolved:
                return portable
        if any(secrets.is_secret_variable(name) for name, _ in VARIABLE.findall(portable)):
            return portable
    return resolved


def _without_defaults(tree: Any, block: Any) -> Any:
    if isinstance(block, list) and isinstance(tree, list):
        return list(map(_without_defaults, tree, block))
    if not isinstance(block, schema.BaseModel) or not isinstance(tree, dict):
        return tree
    short = {}
    for key, value in tree.items():
        if field := type(block).model_fields.get(key):
            value = _without_defaults(value, getattr(block, key))
            is_default = value == field.default or (value == {} and isinstance(field.default, schema.BaseModel))
            if value is None or is_default:
                continue
        short[key] = value
    return short


def _without_secrets(node: Any, key: object = "") -> Any:
    """A variable's name is no secret, even where a password would stand."""
    if isinstance(node, dict):
        return {name: _without_secrets(v, key if secrets.is_secret_key(key) else name) for name, v in node.items()}
    if isinstance(node, list):
        return [_without_secrets(item, key) for item in node]
    if isinstance(node, str) and VARIABLE.search(node):
        rest = VARIABLE.sub(lambda match: (match[2] or "")[1:], node)
        if not rest or secrets.redact_tree(rest, key=key) == rest:
            return node
    return secrets.redact_tree(node, key=key)


class _Dumper(yaml.SafeDumper):
    """Quotes what our reader, or a plainer one, would not take for text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [*pairs, *yaml_file.Loader.yaml_implicit_resolvers.get(first, ())]
        for first, pairs in yaml.SafeDumper.yaml_implicit_resolvers.items()
    }


def _inline(node: Any) -> str:
    options: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "allow_unicode": True, "width": math.inf}
    return yaml.dump([node], Dumper=_Dumper, **options).strip()[1:-1]


def _lines(node: Any, indent: str = "") -> list[str]:
    """Each block on one line, where it fits."""
    lines = []
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        head = f"{indent}{_inline(key)}:" if isinstance(node, dict) else f"{indent}-"
        line = f"{head} {_inline(value)}"
        if len(line) <= _WIDTH or not value or not isinstance(value, dict | list):
            lines.append(line)
            continue
        first, *rest = _lines(value, f"{indent}  ")
        lines += [head, first, *rest] if isinstance(node, dict) else [f"{head} {first.lstrip()}", *rest]
    return lines
