"""A config as commented YAML, in which users' text stays text and their secrets don't appear."""

import math
import os
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

from engine.files import config_text
from engine.starter.findings import Because
from imagery.redaction import hide_secrets, redact

WIDTH = 120


def _holds_secret(text: str) -> bool:
    return hide_secrets(text) != text and not os.path.exists(text)


class ConfigText:
    def __init__(self, header: list[str], config: dict[str, Any]) -> None:
        self.variables: dict[str, str] = {}  # The environment variable that stands for each address with a secret.
        body = [line for key, value in config.items() for line in ("", *self._block({key: value}))]
        needs = [
            f"First set ${name} to {redact(address)}, with its secret." for address, name in self.variables.items()
        ]
        self.header = [_printable(line) for line in (*header, *needs)]
        comments = [f"# {part}" for line in self.header for part in textwrap.wrap(line, WIDTH - 2)]
        self.text = "\n".join([*comments, *body, ""])

    def _block(self, block: dict[Any, Any]) -> Iterator[str]:
        for key, value in block.items():
            value, comment = (
                (value.value, f" # {_printable(value.reason)}") if isinstance(value, Because) else (value, "")
            )
            start = f"{_scalar(key)}:"
            line = "" if _is_explained(value) else f"{start} {self._inline(value)}{comment}"
            if 0 < len(line) <= WIDTH or not isinstance(value, dict | list):
                yield line
            else:
                inner = self._block(value) if isinstance(value, dict) else (f"- {self._inline(v)}" for v in value)
                yield from (start + comment, *(f"  {each}" for each in inner))

    def _inline(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{_scalar(key)}: {self._inline(each)}" for key, each in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(map(self._inline, value)) + "]"
        if not isinstance(value, str):
            return _scalar(value)
        if _holds_secret(value):
            name = self.variables.setdefault(value, f"MANSARD_SECRET_{len(self.variables) + 1}")
            return _scalar(f"${{oc.env:{name}}}")
        return _scalar(config_text(value))


def _is_explained(value: Any) -> bool:
    return isinstance(value, Because) or (isinstance(value, dict) and any(map(_is_explained, value.values())))


def _scalar(value: Any) -> str:
    # PyYAML quotes `yes` and `null` by itself, but not all that our reader takes for a number.
    is_plain = not isinstance(value, str) or re.fullmatch(r"(?:[^\W\d]|\.*/)[\w./* -]*", value)
    style = None if is_plain else '"'
    return yaml.safe_dump([value], default_style=style, default_flow_style=True, allow_unicode=True, width=math.inf)[
        1:-2
    ]


def _printable(text: str) -> str:
    """A line break in a name would end a comment."""
    return "".join(character if character.isprintable() else " " for character in text)
