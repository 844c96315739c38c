"""Hiding the passwords and tokens that addresses carry."""

import re

HIDDEN = "***"
SECRET_WORDS = r"password|passwd|passphrase|pwd|pass|secret|token|credentials?|apikey|key|signature|sig|auth|sas"
_POSTGRES = r"postgres(?:ql)?://"
_OTHER_URL = r"(?<!postgres)(?<!postgresql)://"
_VARIABLE = r"\$\{[^{}]*\}"
_PORT_AND_DATABASE = r"\d+(?:[/,][^?@]*)?(?:\?[a-z_]+=|$)"
_SECRETS = [
    # People paste a database's password as it is, with its spaces, slashes and @ signs.
    rf"({_POSTGRES}(?:{_VARIABLE}|[^/?\s:\[])*+:)(?!\*\*\*@|{_VARIABLE}@|{_PORT_AND_DATABASE}).+(?=@)",
    rf"({_POSTGRES}.*?[?&](?:ssl)?password=)(?!\*\*\*).+?(?=&[a-z_]+=|$)",
    rf"({_OTHER_URL}[^/\s:@]*:)(?!\d+/)\S+(?=@)",  # user:password@host
    r"(https?://)[^/\s:@]+(?=@)",  # token@host
    rf"([?&;](?:[\w.-]*[_.-])?(?:{SECRET_WORDS})=)[^&\s;'\"]+",
    r"(\b(?:ssl)?password\s*=\s*)(?:'[^']*'|[^\s&;]+)",
]
_PATTERNS = [re.compile(pattern, re.IGNORECASE | re.MULTILINE) for pattern in _SECRETS]


def hide_secrets(text: str) -> str:
    """Hide what URLs and connection strings mark as secret, and leave the rest of them."""
    if ":" in text or "=" in text:  # Most texts are file names, by the thousand.
        for pattern in _PATTERNS:
            text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def redact(text: str) -> str:
    """Also hide a remote file's user and whole query: a signed link has tokens there, and is new each time."""
    if not re.search(r"[:=?]", text):
        return text
    text = re.sub(rf"({_OTHER_URL})[^/\s]*@", rf"\1{HIDDEN}@", hide_secrets(text))
    return re.sub(rf"((?:{_OTHER_URL}|/vsi)[^\s?]*\?)[^\s'\"]*[^\s'\":,.;)]", rf"\1{HIDDEN}", text)
