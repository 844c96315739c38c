"""The error for bad files and data, and the care that its messages need."""

import re


class DataError(ValueError):
    """A file or its contents can't be used. The message names the file and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


def redact(text: str) -> str:
    """Hide the credentials and query strings of the URLs in a text: signed links keep their tokens there."""
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    return re.sub(r"((?:://|/vsi)[^\s?]*\?)[^\s'\"]*[^\s'\":,.;)]", r"\1***", text)
