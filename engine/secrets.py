"""Keeping passwords and tokens out of everything that a run writes."""

import os
import re
from collections.abc import Callable
from typing import Any

from imagery.redaction import HIDDEN, SECRET_WORDS, hide_secrets

# Keys such as image_key and cls_token are ordinary, so in a config only the plainer words count.
_PASSWORD_KEY = re.compile(r"(?i)pass(word|wd|phrase)|(^|[_.])(pwd|pass)$")
_SECRET_KEY = re.compile(r"(?i)secret|credential|(api|access|account|private)[_-]?key|token$|(^|[_.])auth(orization)?$")
_SECRET_VARIABLE = re.compile(rf"(?i)password|secret|(^|_)({SECRET_WORDS})($|_)")
_PLACEHOLDER = re.compile(r"\$\{oc\.env:\w+\}")
SHORTEST = 6  # Hiding "1" or "true" wherever it occurs would garble everything else.
_known: set[str] = set()


def is_secret_key(key: object) -> bool:
    return bool(_PASSWORD_KEY.search(str(key)) or _SECRET_KEY.search(str(key)))


def is_secret_variable(name: str) -> bool:
    return name != "PWD" and bool(_SECRET_VARIABLE.search(name))


def remember(value: str) -> None:
    """Hide this value from now on, wherever it turns up."""
    _known.add(value)


def redact(text: str) -> str:
    values = _known | {value for name, value in os.environ.items() if is_secret_variable(name)}
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= SHORTEST and value in text and not os.path.exists(value):
            # A short one may be an ordinary word, and part of a longer name by chance.
            pattern = re.escape(value) if len(value) >= 2 * SHORTEST else rf"(?<!\w){re.escape(value)}(?!\w)"
            text = re.sub(pattern, HIDDEN, text)
    return hide_secrets(text)


def redact_tree(node: Any, clean: Callable[[str], str] = redact, key: object = "") -> Any:
    """A copy of a config that is safe to store. A secret key hides everything under it."""
    if isinstance(node, dict):
        return {name: redact_tree(value, clean, key if is_secret_key(key) else name) for name, value in node.items()}
    if isinstance(node, list):
        return [redact_tree(item, clean, key) for item in node]
    if isinstance(node, str):
        return node if _PLACEHOLDER.fullmatch(node) else HIDDEN if is_secret_key(key) else clean(node)
    return HIDDEN if type(node) in (int, float) and _PASSWORD_KEY.search(str(key)) else node
