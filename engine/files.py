"""Writing files so that a crash or a full disk never leaves half of one under its final name."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_path(path: str | Path, writer: str = "", durable: bool = True) -> Iterator[Path]:
    """Give a hidden path to write to, which replaces `path` once the block has succeeded.

    Processes that may write the same path at once each give their own `writer` name.
    A file that needn't be `durable` doesn't wait for the disk, and a power cut may leave it empty.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # A fixed name, so that the next attempt clears away what a killed one left.
    draft = path.with_name(f".{path.name}{writer}.partial")
    draft.unlink(missing_ok=True)
    try:
        yield draft
        if durable:
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: str | Path, text: str, writer: str = "") -> None:
    with atomic_path(path, writer) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def safe_name(text: str) -> str:
    """Turn users' text into one file name that names no other folder."""
    return re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", text).lstrip(".") or "_"


def config_text(text: str, keep_variables: bool = False) -> str:
    """Keep a config's reader from taking `${` for the start of an interpolation."""
    start = r"(\\*)\$\{" + (r"(?!oc\.env:\w+\})" if keep_variables else "")
    return re.sub(start, r"\1\1\\${", text)


def spreadsheet_text(text: str) -> str:
    """Keep a spreadsheet from reading a CSV cell as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
