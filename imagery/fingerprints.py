"""A digest of files that changes with their contents, and not with their place or date."""

import hashlib
import os
from collections.abc import Iterable

from .redaction import redact

BYTES_READ = 2**28
FILES_READ = 2048
PIECE = 2**12


def fingerprint(paths: Iterable[str | os.PathLike[str]], settings: object = None) -> str:
    """Small datasets are read whole. Large ones give their files' sizes, and evenly spread pieces of some of them."""
    files = list(dict.fromkeys(os.fspath(path) for path in paths))
    digest = hashlib.sha256(repr(settings).encode())
    pieces = max(BYTES_READ // PIECE // min(len(files) or 1, FILES_READ), 2)
    step = len(files) // FILES_READ + 1
    for number, path in enumerate(files):
        if not os.path.isfile(path):
            digest.update(os.path.basename(redact(path)).encode())
            continue
        size = os.path.getsize(path)
        digest.update(str(size).encode())
        if number % step:
            continue
        with open(path, "rb") as file:
            if size <= pieces * PIECE:
                digest.update(file.read())
                continue
            for piece in range(pieces):
                file.seek((size - PIECE) * piece // (pieces - 1))
                digest.update(file.read(PIECE))
    return digest.hexdigest()[:16]
