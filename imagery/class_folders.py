"""Pictures for classification, in one folder a class."""

import copy
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .classes import some
from .errors import DataError
from .fingerprints import fingerprint
from .paths import existing_path, is_hidden
from .picture_transforms import PictureTransform
from .pictures import measure_pictures, read_picture
from .preprocessing import Preprocessing
from .sources import Source, scenes_inside

log = logging.getLogger(__name__)


class ClassFolders(Dataset[dict[str, Tensor]]):
    """Samples of `image` and `label` from `root_dir/<class>/...`. Classes are numbered in alphabetical order.

    Args:
        size: the side, or the height and width, that every picture is resized to. By default the one that most have.
        bands: names, or numbers from 1.
        transform: a torchvision transform, which then decides the size. It is given a PIL image if the pictures
            are 8-bit grey or colour, and else a tensor.
    """

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        size: int | Sequence[int] | None = None,
        bands: Sequence[int | str] | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        self.root_dir = Path(existing_path(root_dir))
        self.size = None if size is None else _height_and_width(size)
        self.bands = bands
        self.transform = None if transform is None else PictureTransform(transform)
        folders = sorted(path for path in self.root_dir.iterdir() if path.is_dir() and not is_hidden(path))
        found = {folder.name: scenes_inside(str(folder)) for folder in folders}
        self.class_names = [name for name, sources in found.items() if sources]
        if not self.class_names:
            raise DataError(f"{root_dir} needs a folder of pictures for each class, but has none")
        if empty := [name for name, sources in found.items() if not sources]:
            log.warning("%s: these folders hold no picture, and are not classes: %s", root_dir, ", ".join(empty))
        self.sources: list[Source] = [source for sources in found.values() for source in sources]
        self.labels = np.repeat(np.arange(len(self.class_names)), [len(found[name]) for name in self.class_names])
        self._preprocessing: Preprocessing | None = None

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        preprocessing = self._preprocessing or self.measure()
        if self.transform:
            unsized = replace(preprocessing, size=self.size)
            image = self.transform(read_picture(self.sources[index], unsized), preprocessing)
            if image.shape[1:] != preprocessing.size:
                raise DataError(
                    f"{self.sources[index]} is {tuple(image.shape[1:])} px after `transform`, but the model takes "
                    f"{preprocessing.size}. Give every `transform` the same Resize, or set `size`."
                )
        else:
            image = torch.from_numpy(read_picture(self.sources[index], preprocessing))
        return {"image": image, "label": torch.tensor(self.labels[index], dtype=torch.int64)}

    @property
    def label_values(self) -> list[int]:
        return list(range(len(self.class_names)))

    def measure(self) -> Preprocessing:
        """Describe these pictures, and read them so from now on."""
        preprocessing = measure_pictures(self.sources, self.bands, self.size)
        if self.transform:
            example = read_picture(self.sources[0], replace(preprocessing, size=self.size))
            preprocessing = self.transform.absorbed_by(preprocessing, example)
        self._preprocessing = preprocessing
        return preprocessing

    def match(self, preprocessing: Preprocessing, train_dataset: Any = None) -> None:
        """Read pictures as a model takes them, and number the classes as its training set does."""
        self._preprocessing = preprocessing if preprocessing.size else replace(preprocessing, size=self.measure().size)
        if train_dataset is None:
            return
        names = list(train_dataset.class_names)
        if unknown := [name for name in self.class_names if name not in names]:
            raise DataError(
                f"{self.root_dir} has classes that training lacks: {', '.join(unknown)}. It has: {', '.join(names)}"
            )
        self.labels = np.array([names.index(name) for name in self.class_names])[self.labels]
        self.class_names = names

    def class_counts(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=len(self.class_names))

    def hold_out(self, others: Iterable[object]) -> None:
        """Report the pictures that the other datasets have too."""
        theirs = {os.path.realpath(s) for other in others if isinstance(other, ClassFolders) for s in other.sources}
        if theirs and (shared := [source for source in self.sources if os.path.realpath(source) in theirs]):
            log.warning(
                "%d training pictures are validation or test pictures too, so scores will be too high: %s",
                len(shared),
                some(shared),
            )

    def split(self, fraction: float, seed: int = 0) -> tuple[Self, Self]:
        """Hold out that share of each class. The held-out pictures are read as in prediction, with no transform."""
        if not 0 < fraction < 1:
            raise ValueError(f"The share of pictures to hold out must lie between 0 and 1, not {fraction}")
        random = np.random.default_rng(seed)
        held_out = np.zeros(len(self), bool)
        for label, count in enumerate(self.class_counts()):
            if count > 1:
                taken = np.clip(round(count * fraction), 1, count - 1)
                held_out[random.permutation(np.flatnonzero(self.labels == label))[:taken]] = True
        if not held_out.any():
            raise DataError(f"{self.root_dir} can't be split: no class has more than one picture")
        train, val = self._subset(~held_out), self._subset(held_out)
        val.transform = None
        return train, val

    def check(self) -> list[str]:
        """Read every picture, and list the problems."""
        self._preprocessing = self._preprocessing or self.measure()
        problems = []
        for index in range(len(self)):
            try:
                self[index]
            except (DataError, OSError) as error:
                problems.append(str(error))
        return problems

    def fingerprint(self) -> str:
        files = [file for source in self.sources for file in source.files]
        return fingerprint(files, (self.class_names, self.labels.tolist(), self.size, self.bands))

    def _subset(self, chosen: np.ndarray) -> Self:
        subset = copy.copy(self)
        subset.sources = [self.sources[index] for index in np.flatnonzero(chosen)]
        subset.labels = self.labels[chosen]
        return subset


def _height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    sides = (size, size) if isinstance(size, int) else tuple(size)
    if len(sides) != 2 or min(sides) < 1:
        raise ValueError(f"`size` is a number of pixels, or a height and a width, not {size}")
    return sides[0], sides[1]
