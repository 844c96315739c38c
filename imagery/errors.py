"""The error for bad files and data."""

from .redaction import redact


class DataError(ValueError):
    """A file or its contents can't be used. The message names the file and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))
