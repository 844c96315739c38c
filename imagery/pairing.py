"""Which label file belongs to which image."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from .classes import some
from .errors import DataError
from .paths import matching_paths
from .places import File
from .sources import Source, find_rasters
from .vector_file import is_vector_file

Key = tuple[str, ...]


def find_labels(labels: File | Sequence[File], images: list[Source]) -> tuple[list[str], bool]:
    """The label files, and whether they are vectors."""
    vectors, rasters = list[str](), list[str]()
    for entry in [labels] if isinstance(labels, str | os.PathLike) else labels:
        path = os.path.expanduser(entry)
        matches = [path] if os.path.exists(path) else matching_paths(path) or [path]
        if any(map(is_vector_file, matches)):
            vectors += filter(is_vector_file, matches)
            continue
        inside = [
            str(f) for m in matches if os.path.isdir(m) for f in sorted(Path(m).rglob("[!.]*")) if is_vector_file(f)
        ]
        try:
            # Labels may share their folder with the images.
            found = {os.path.abspath(s.path): s.path for s in find_rasters(path)}
        except DataError:
            if not inside:
                raise
            found = {}
        image_paths = {os.path.abspath(image.path) for image in images}
        if not found.keys() < image_paths:  # Otherwise it is `images` that names the whole folder.
            found = {key: file for key, file in found.items() if key not in image_paths}
        # A stray metadata.json doesn't make a folder of masks a folder of vectors.
        vectors += [] if len(found) > len(inside) else inside
        rasters += found.values() if len(found) >= len(inside) else []
    if vectors and rasters:
        raise DataError(f"The labels are both vectors ({vectors[0]}) and rasters ({rasters[0]}). Choose one kind.")
    if not vectors and not rasters:
        raise DataError(f"`labels` ({labels}) names no file that isn't among `images`.")
    return vectors or rasters, bool(vectors)


def pair_by_name(images: Sequence[str], labels: Sequence[str]) -> list[str] | None:
    """The label file of each image, or None if no name matches at all.

    Names match if they are the same, or the same but for what all of one side share: img_7.tif and mask_7.png.
    """
    attempts = [(_stems(images), _stems(labels)), (_distinctive(images), _distinctive(labels))]
    attempts = [(ours, theirs) for ours, theirs in attempts if len(set(theirs)) == len(theirs)]
    if not attempts:
        raise DataError(f"Several label files have the same name, so images can't be paired with them: {some(labels)}.")
    image_keys, label_keys = min(attempts, key=lambda keys: len(set(keys[0]) ^ set(keys[1])))
    files, wanted = dict(zip(label_keys, labels, strict=True)), set(image_keys)
    if wanted.isdisjoint(files):
        return None
    unpaired = {
        "Images without labels": [image for image, key in zip(images, image_keys, strict=True) if key not in files],
        "Labels without an image": [label for key, label in files.items() if key not in wanted],
    }
    if any(unpaired.values()):
        lists = " ".join(f"{kind}: {some(names, 20)}." for kind, names in unpaired.items() if names)
        raise DataError(f"Images and labels are paired by name. {lists}")
    return [files[key] for key in image_keys]


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", os.path.splitext(path)[0]).casefold()


def _stems(paths: Sequence[str]) -> list[Key]:
    return [(os.path.basename(_plain(path)),) for path in paths]


def _distinctive(paths: Sequence[str]) -> list[Key]:
    """Each path's words and numbers, less the words that all have. Numbers stay: they tell years and tiles apart."""
    paths = [os.path.abspath(path) for path in paths]
    folder = len(os.path.commonpath([os.path.dirname(path) for path in paths]))
    words = [re.findall(r"\d+|[^\W\d_]+", _plain(path[folder:])) for path in paths]
    shared = {word for word in set(words[0]).intersection(*words) if not word.isdigit()}
    return [tuple(word for word in each if word not in shared) for each in words]
