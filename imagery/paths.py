"""Paths as GDAL takes them: local files, URLs and its own virtual names."""

import errno
import glob
import os
import re
from pathlib import PurePath

from .errors import DataError
from .redaction import redact


def is_virtual(path: str) -> bool:
    """Whether only GDAL can find it: a URL, a /vsi path, or a part of a file such as NETCDF:a.nc:b."""
    return re.match(r"/vsi|[A-Za-z][\w+]+:", path) is not None and not os.path.exists(path)


def existing_path(path: str | os.PathLike[str]) -> str:
    path = os.path.expanduser(path)
    if not os.path.exists(path) and not is_virtual(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), redact(path))
    return path


def matching_paths(pattern: str) -> list[str]:
    # Brackets are more often part of a name than a set of characters.
    return sorted(glob.glob(pattern.replace("[", "[[]"), recursive=True) or glob.glob(pattern, recursive=True))


def check_for_pyogrio(path: str) -> None:
    """pyogrio parses every path as a URL, and would open another file than the one that is named."""
    if not is_virtual(path) and ("!" in path or ";" in os.path.basename(path)):
        raise DataError(f"{path}: the path of a vector file can't hold a ! nor its name a ; so please rename it")


def without_query(path: str | os.PathLike[str]) -> PurePath:
    path = os.fspath(path)
    return PurePath(path.partition("?")[0] if "://" in path else path)


def suffix_of(path: str | os.PathLike[str]) -> str:
    path = os.fspath(path)  # Without pathlib, which is slow for a folder of 10,000 tiles.
    return os.path.splitext((path.partition("?")[0] if "://" in path else path).rstrip("/"))[1].lower()


def is_hidden(path: str | os.PathLike[str]) -> bool:
    """What file managers, notebooks and network drives leave among users' files."""
    return os.path.basename(path).startswith((".", "__MACOSX", "@eaDir"))


def natural_order(path: str | os.PathLike[str]) -> list[str | int]:
    """A sort key that puts 2 before 10, and band 8A between 8 and 9."""
    return [int(part) if i % 2 else part.casefold() for i, part in enumerate(re.split(r"(\d+)", os.fspath(path)))]
