"""Zip and tar files, whose members GDAL reads in place under names such as /vsizip/{a.zip}/b.tif."""

import os
import re
import tarfile
import zipfile
from pathlib import Path

from .errors import DataError
from .paths import suffix_of

_MEMBER = re.compile(r"/vsi(?:zip|tar)/\{(.+)\}/(.+)")


def is_archive(path: str) -> bool:
    return suffix_of(path) in (".zip", ".tar") and os.path.isfile(path)


def members(archive: str) -> list[str]:
    try:
        if suffix_of(archive) == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                return [f"/vsizip/{{{os.path.abspath(archive)}}}/{name}" for name in zipped.namelist()]
        with tarfile.open(archive) as tarred:
            return [f"/vsitar/{{{os.path.abspath(archive)}}}/{name.removeprefix('./')}" for name in tarred.getnames()]
    except (zipfile.BadZipFile, tarfile.TarError) as error:
        raise DataError(f"{archive} can't be unpacked; it may be truncated or damaged: {error}") from None


def file_on_disk(path: str) -> str:
    """The archive that holds a member, or else the path itself."""
    match = _MEMBER.fullmatch(path)
    return match[1] if match else path


def read_bytes(path: str) -> bytes | None:
    """The contents of a file or a member, or None if there is none of that name."""
    match = _MEMBER.fullmatch(path)
    if not match:
        return Path(path).read_bytes() if os.path.isfile(path) else None
    archive, name = match.groups()
    if suffix_of(archive) == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            return zipped.read(name) if name in zipped.namelist() else None
    with tarfile.open(archive) as tarred:
        files = (tarred.extractfile(member) for member in tarred if member.name.removeprefix("./") == name)
        return next((file.read() for file in files if file), None)
