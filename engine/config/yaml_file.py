"""YAML as people expect it to read, within limits."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from engine.errors import ConfigError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 256 * 1024, 32, 20_000
_TAG = "tag:yaml.org,2002:"


class Loader(yaml.SafeLoader):
    """Numbers are read as in YAML 1.2: 1e-4 is a float, 010 is ten, and 12:00:00 and dates are text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [pair for pair in pairs if pair[0].removeprefix(_TAG) not in ("int", "float", "timestamp", "value")]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, stream: bytes | str) -> None:
        super().__init__(stream)
        self._depth = 0
        self._sizes: dict[int, tuple[int, int]] = {}

    def fetch_flow_collection_start(self, token: Any) -> None:
        if self.flow_level >= MAX_DEPTH:  # The scanner runs ahead of the composer, and slows down with depth.
            raise yaml.MarkedYAMLError(None, None, f"it is nested over {MAX_DEPTH} deep", self.get_mark())
        super().fetch_flow_collection_start(token)

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count as if aliases were written out, since a few lines of them can stand for billions of values."""
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth += 1
        node: Any = super().compose_node(parent, index) if self._depth <= MAX_DEPTH else None
        self._depth -= 1
        if node is not None and not is_alias:
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            if isinstance(node, yaml.MappingNode):
                self._refuse_repeated_keys(node)
                children = [value for _, value in children]
            sizes = [self._sizes[id(child)] for child in children]
            self._sizes[id(node)] = 1 + sum(n for n, _ in sizes), 1 + max((depth for _, depth in sizes), default=0)
        count, depth = self._sizes.get(id(node), (0, MAX_DEPTH + 1))  # An alias inside its own anchor has no size yet.
        if depth > MAX_DEPTH or count > MAX_VALUES or len(self._sizes) > 2 * MAX_VALUES:
            problem = f"it is nested over {MAX_DEPTH} deep" if depth > MAX_DEPTH else f"it has over {MAX_VALUES} values"
            raise yaml.MarkedYAMLError(None, None, problem, mark)
        return node

    def _refuse_repeated_keys(self, node: yaml.MappingNode) -> None:
        lines: dict[Hashable, int] = {}
        for key_node, _ in node.value:
            if isinstance(key_node, yaml.ScalarNode) and key_node.tag != f"{_TAG}merge":
                key = str(self.construct_object(key_node))
                if key in lines:
                    problem = f"the key {key!r} is given twice, first on line {lines[key]}"
                    raise yaml.MarkedYAMLError(None, None, problem, key_node.start_mark)
                lines[key] = key_node.start_mark.line + 1


# Underscores only as thousands separators, so that a name such as 2024_01 stays text.
_DIGITS = r"(?:\d{1,3}(?:_\d{3})+|\d+)"
_FLOAT = rf"[-+]?(?:(?:{_DIGITS}\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(?:inf|Inf|INF))|\.(?:nan|NaN|NAN)"
Loader.add_implicit_resolver(f"{_TAG}int", re.compile(rf"[-+]?{_DIGITS}$"), list("-+0123456789"))
Loader.add_implicit_resolver(f"{_TAG}float", re.compile(rf"(?:{_FLOAT})$"), list("-+0123456789."))
Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(node.value))


def parse(text: bytes | str, source: str) -> Any:
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        # The line isn't quoted, because it may hold a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{source}{line}: {error.problem}.{_hint(error)}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{source} is not UTF-8 text (at byte {error.position}). Save it as UTF-8.") from None


def _hint(error: yaml.MarkedYAMLError) -> str:
    problem, context = error.problem or "", error.context or ""
    text = (error.problem_mark and error.problem_mark.buffer) or ""
    if "\xa0" in text:
        line = text.count("\n", 0, text.index("\xa0")) + 1
        return f" Line {line} has a non-breaking space, which YAML doesn't take for a space."
    if "'\\t'" in problem:
        return " YAML takes spaces, not tabs."
    if "double-quoted" in context and "escape" in problem:
        return " Put a Windows path in single quotes, or use forward slashes."
    if "flow" in context and "'{'" in problem:
        return ' Inside {...} or [...], put quotes around "${...}".'
    return f" (This is {context} from line {error.context_mark.line + 1}.)" if error.context_mark else ""


def read_any(path: Path) -> tuple[Any, str]:
    """What the file holds, and its text."""
    if not path.exists() or path.is_dir():
        raise ConfigError(f"There is no config file at {path}")
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES // 1024} KB, the limit for a config.")
    return parse(content, str(path)), yaml.reader.Reader(content).buffer


def read(path: Path) -> dict[str, Any]:
    tree, _ = read_any(path)
    if not isinstance(tree, dict):
        raise ConfigError(f"{path} {'is empty' if tree is None else 'must hold `key: value` lines'}.")
    return tree
