"""Keeping passwords and tokens out of everything that a run writes."""

import os
import re
from typing import Any

HIDDEN = "***"
_SECRET_WORDS = r"password|passwd|passphrase|pwd|pass|secret|token|credentials?|apikey|key|signature|sig|auth|sas"
# Keys such as image_key and cls_token are ordinary, so in a config only the plainer words count.
_SECRET_KEY = re.compile(
    r"(?i)pass(word|wd|phrase)|secret|credential|authorization|(api|access|private)[_-]?key|token$"
)
_SECRET_VARIABLE = re.compile(rf"(?i)password|secret|(^|_)({_SECRET_WORDS})($|_)")
_IN_URL = re.compile(r"(?<=://)([^/\s:@]*:)?[^/\s]+(?=@)")
_IN_QUERY = re.compile(rf"(?i)((?:[?&;]|\s(?=password=))(?:[\w.-]*[_.-])?(?:{_SECRET_WORDS})=)[^&\s;'\"]+")
SHORTEST = 6  # Hiding "1" or "true" wherever it occurs would garble everything else.
_known: set[str] = set()


def is_secret_key(key: object) -> bool:
    return bool(_SECRET_KEY.search(str(key)))


def is_secret_variable(name: str) -> bool:
    return name != "PWD" and bool(_SECRET_VARIABLE.search(name))


def remember(value: str) -> None:
    """Hide this value from now on, wherever it turns up."""
    _known.add(value)


def redact(text: str) -> str:
    values = _known | {value for name, value in os.environ.items() if is_secret_variable(name)}
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= SHORTEST and not os.path.exists(value):
            text = text.replace(value, HIDDEN)
    return _IN_QUERY.sub(rf"\1{HIDDEN}", _IN_URL.sub(rf"\1{HIDDEN}", text))


def redact_tree(node: Any) -> Any:
    """A copy of a config that is safe to store."""
    if isinstance(node, dict):
        return {
            key: HIDDEN if is_secret_key(key) and _could_be_secret(value) else redact_tree(value)
            for key, value in node.items()
        }
    if isinstance(node, list):
        return [redact_tree(item) for item in node]
    if isinstance(node, str):
        return HIDDEN if node in _known else redact(node)
    return node


def _could_be_secret(value: Any) -> bool:
    is_placeholder = isinstance(value, str) and re.fullmatch(r"\$\{oc\.env:\w+\}", value)
    return isinstance(value, str | int) and not isinstance(value, bool) and not is_placeholder
