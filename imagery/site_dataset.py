"""What all segmentation datasets do with their sites: samples, classes, splits and checks."""

import copy
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from .augmentation.agreement import covers, for_scoring, trained_at
from .catalogue import Catalogue, attempt_each
from .classes import Classes, ClassSpec, Numbering, Value, some
from .errors import DataError
from .fingerprints import fingerprint
from .ground import UNZOOMED
from .object_samples import OBJECTS
from .places import Places, choose_blocks
from .preprocessing import Preprocessing
from .raster_file import Window
from .rasters import Raster, open_raster
from .samples import Cutout, Cutouts
from .sites import Site
from .sources import SourceLike
from .survey import Survey, read_everything
from .targets import FRAME_FIELD, WEIGHTING

if TYPE_CHECKING:
    from .augmentation.sample import SampleAugmentation

log = logging.getLogger(__name__)

# How many windows of 256 px are read to learn about the labels.
WINDOWS_FOR_SHARES, WINDOWS_FOR_VALUES = 256, 1024


class SiteDataset(Dataset[dict[str, Any]], ABC):
    """Random crops if `samples_per_epoch` is given, or else a grid that counts every pixel once.

    Files are opened on first use, so that a dataset can first be matched to a model.
    """

    def __init__(
        self,
        classes: ClassSpec | None,
        ignore_index: Value | None,
        samples_per_epoch: int | None,
        oversample: float,
        selected_bands: Sequence[int | str] | None,
        pixel_size: float | None,
        nodata: float | None,
        cloud_mask: bool | str = True,
        augmentation_list: Sequence[Any] | None = None,
        bbox_params: Any = None,
    ) -> None:
        require_count("samples_per_epoch", samples_per_epoch)
        if not 0 <= oversample <= 1 or oversample is True:
            raise ValueError(f"oversample is a share of the crops, from 0 to 1, not {oversample!r}")
        if oversample and samples_per_epoch is None:
            raise ValueError("oversample draws random crops, so it needs samples_per_epoch")
        if not isinstance(ignore_index, int | float | str | np.number | None):
            raise ValueError(f"ignore_index is one value, not {ignore_index}. Name several `ignore` under `classes`.")
        if classes is not None:
            Classes.named(classes)
        self.samples_per_epoch, self.oversample = samples_per_epoch, oversample
        self.selected_bands, self.pixel_size = selected_bands, pixel_size
        self._open_options: dict[str, Any] = {"nodata": nodata, "cloud_mask": cloud_mask, "expand_palette": True}
        self._numbering = Numbering(classes, ignore_index)
        self._targets: set[str] = set()
        self._problems: list[str] | None = None
        self._weights: np.ndarray | None = None
        self._is_for_training = False
        self._scored_shape: tuple[int, int] | None = None
        self._augmentation: SampleAugmentation | None = None
        if augmentation_list:
            from .augmentation import sample  # Albumentations is an extra.

            self._augmentation = sample.SampleAugmentation(augmentation_list, bbox_params)

    @abstractmethod
    def _find_sites(self) -> Catalogue:
        """The sites on their files' own grids."""

    @property
    @abstractmethod
    def _files(self) -> Iterable[str | os.PathLike[str]]: ...

    @property
    @abstractmethod
    def _shape(self) -> tuple[int, int]: ...

    @property
    def _sample_shape(self) -> tuple[int, int]:
        return self._scored_shape or self._shape

    @abstractmethod
    def hold_out(self, others: Iterable[object]) -> None:
        """Keep the ground of validation and test sets from inflating their scores."""

    def __len__(self) -> int:
        # A loader asks for this before it starts its workers, which then inherit all that has been worked out.
        return len(self._cutouts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        cutout = self._cutouts[index]
        read = partial(cutout.sample, self.classes, self._targets)
        if self._augmentation:
            sample = self._augmentation(read, self._sample_shape, self._preprocessing)
        else:
            sample = read(Window(0, 0, *self._sample_shape))
        return sample | {"index": torch.tensor(index)} if cutout.counted else sample

    @property
    def crop_size(self) -> int:
        return max(self._augmentation.geometry(self._sample_shape).size if self._augmentation else self._sample_shape)

    @property
    def zooms(self) -> np.ndarray:
        """N×2: how much some samples' rows and columns are enlarged, beyond being brought to the pixel size."""
        listed = self._augmentation.geometry(self._sample_shape).zooms if self._augmentation else np.ones((1, 2))
        return listed * self._preprocessing.zoom

    @property
    def classes(self) -> Classes:
        return self._classes[1]

    @property
    def class_names(self) -> list[str]:
        return list(self.classes.names)

    @property
    def label_values(self) -> list[int]:
        """The user's own value for each class index."""
        return self.classes.label_values

    def class_counts(self) -> np.ndarray:
        """The pixels of each class, in a bounded sample of the ground."""
        return Survey(self._sites, WINDOWS_FOR_SHARES).counts(self.classes, with_imagery=True)[: len(self.class_names)]

    def request(self, targets: Iterable[str]) -> None:
        """Add targets to every sample: `gt_polygons_image`, `gt_field`, `distances`, `sizes` or `objects`."""
        wanted = set(targets) - {"image", "mask", "valid"}
        if unknown := sorted(wanted - (known := {*FRAME_FIELD, *WEIGHTING, OBJECTS})):
            raise ValueError(f"There is no target {some(unknown)}. There are {some(sorted(known))}.")
        if wanted - {OBJECTS} and not self.classes.binary:
            raise DataError(
                f"{some(sorted(wanted))} need one class of objects, but the labels have {some(self.class_names)}. "
                "Under `classes`, give the objects' values one name, and the others `background` or `ignore`."
            )
        self._targets |= wanted
        if OBJECTS in wanted:  # They may need a class more.
            self.__dict__.pop("_classes", None)
            self._use(self._found)
        corner = Window(0, 0, 8, 8)  # Compile now, and not in every worker.
        Cutout(self._sites.sites[0], corner).sample(self.classes, self._targets - {OBJECTS}, corner)

    def measure(self) -> Preprocessing:
        """Describe this training data's imagery, and refuse labels that nothing can be learnt from."""
        Survey(self._sites, WINDOWS_FOR_SHARES).vet(self.classes)
        return self.absorb(self._preprocessing)

    def absorb(self, preprocessing: Preprocessing) -> Preprocessing:
        """That preprocessing, made to normalise and to resize as `augmentation_list` does."""
        self._is_for_training = True
        if not self._augmentation:
            return preprocessing
        self._read_as(replace(preprocessing, zoom=UNZOOMED))
        self._augmentation.check(self._sample_shape, preprocessing)
        zoom = trained_at(self.zooms, preprocessing.zoom)
        return self._augmentation.scaling.absorbed_by(replace(preprocessing, zoom=zoom))

    def match(self, preprocessing: Preprocessing, train_dataset: object = None) -> None:
        """Read the model's bands at its pixel size, and number the classes as the training set does."""
        train = train_dataset if isinstance(train_dataset, SiteDataset) and train_dataset is not self else None
        if train is not None:
            self._numbering = replace(self._numbering, training=train._classes)
            self.__dict__.pop("_classes", None)
            self._use(self._found.whole())  # Scores count every pixel once.
        if self._augmentation:
            self._read_as(replace(preprocessing, zoom=UNZOOMED))
            if train is not None:
                listed, shape = self._augmentation, self._sample_shape
                self._augmentation = for_scoring(listed, shape, preprocessing, train.zooms)
                if self._augmentation is not listed:  # Whole tiles might fit neither the memory nor the network.
                    self._scored_shape = listed.geometry(shape).size
                    self._use(self._found)
            if covers(self.zooms, preprocessing.zoom) or not covers(self.zooms, UNZOOMED):
                return  # The list itself resizes.
        self._read_as(preprocessing)

    def _read_as(self, preprocessing: Preprocessing) -> None:
        before, self._preprocessing = self.__dict__.get("_preprocessing"), preprocessing
        if before is None or replace(before, mean=preprocessing.mean, std=preprocessing.std) != preprocessing:
            self._use(self._found)

    def split(self, fraction: float, seed: int = 0) -> tuple[Self, Self]:
        """A training and a validation set that share no ground. The second gets about `fraction` of it, as a grid."""
        if not 0 < fraction < 1:
            raise ValueError(f"The share of the ground to validate on must lie between 0 and 1, not {fraction}")
        self._use(self._found.whole())
        self._numbering = replace(self._numbering, training=self._classes)
        blocks, train, val = choose_blocks(self._found.sites, fraction, seed), self._copy(), self._copy()
        train._use(self._found.then(blocks.hide))
        val._use(self._found.then(blocks.keep))
        val.samples_per_epoch, val.oversample, val._augmentation, val._weights = None, 0, None, None
        if not train._found.sites:
            raise DataError(f"{self._found.sites[0].image.name} has too little labelled ground to split.")
        return train, val

    def check(self) -> list[str]:
        """Read everything, log each class's share, and return every problem."""
        probe, problems = self._copy(), list[str]()
        probe._problems = problems

        def read(probe: SiteDataset) -> None:
            probe._use(replace(probe._found, problems=problems).whole())
            read_everything(probe._sites.sites, probe.classes, problems)

        attempt_each([probe], read, problems)
        return list(dict.fromkeys(problems))

    def fingerprint(self) -> str:
        """Changes when the files, bands, classes or ground do, and stays when their folder moves."""
        sites = self._found.sampled()
        grounds = [site and (site.image.positions, site.part and site.summary()) for site in sites]
        classes = self.class_names, sorted(self.classes.indices.items(), key=repr)
        options = self.pixel_size, self._open_options["nodata"], self._found.sites[0].labels.settings
        weights = () if self._weights is None else (self._weights.tolist(),)
        return fingerprint(self._files, (grounds, classes, options, *weights))

    @cached_property
    def _found(self) -> Catalogue:
        return self._find_sites()

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        images = [site.visible_image() for site in self._found.sites]
        # A check goes on past a bad file, to name them all.
        choices = [images, *([image] for image in images)]
        attempts = (attempt_each([choice], Preprocessing.measure, self._problems)[0] for choice in choices)
        if (measured := next(filter(None, attempts), None)) is None:
            raise DataError("No image can be read.")
        return replace(measured, pixel_size=self.pixel_size) if self.pixel_size else measured

    @cached_property
    def _sites(self) -> Catalogue:
        """The sites with the model's bands and pixel size."""
        found = self._found.whole() if self._needs_every_site else self._found
        matched = found.then(partial(_matched, self._preprocessing, bool(self.selected_bands)))
        if resampled := [site.image for site in matched.sites if site.image.grid != site.image.native.grid]:
            names = some([image.name for image in resampled], 3)
            size = resampled[0].pixel_size
            log.info("Resampled to %s: %s", f"{size:.3g} m a pixel" if size else "the scale of training", names)
        return matched

    @property
    def _needs_every_site(self) -> bool:
        return self.samples_per_epoch is None or self.oversample > 0

    @cached_property
    def _classes(self) -> tuple[Classes, Classes]:
        named = self._numbering.spec is not None or self._numbering.training
        survey = Survey(self._found, WINDOWS_FOR_SHARES if named else WINDOWS_FOR_VALUES)
        return survey.classes(self._numbering, for_objects=OBJECTS in self._targets)

    @cached_property
    def _cutouts(self) -> Cutouts:
        sites = self._sites.read_ahead() if self._is_for_training or self.samples_per_epoch else self._sites
        return Cutouts(sites, self._sample_shape, self.classes, self.samples_per_epoch, self.oversample, self._weights)

    def _open_image(self, source: SourceLike) -> Raster:
        return open_raster(source, self.selected_bands, **self._open_options)

    def _copy(self) -> Self:
        twin = copy.copy(self)
        twin._targets = set(self._targets)
        return twin

    def _use(self, found: Catalogue) -> None:
        self._found = found
        for derived in ("_sites", "_shape", "_cutouts"):
            self.__dict__.pop(derived, None)


def ground_under(datasets: Iterable[object]) -> Places:
    """The ground that our own among these datasets count."""
    ours = [dataset for dataset in datasets if isinstance(dataset, SiteDataset)]
    for dataset in ours:
        dataset._use(dataset._found.whole())
    return Places.under([site for dataset in ours for site in dataset._found.sites])


def _matched(preprocessing: Preprocessing, bands_are_selected: bool, site: Site) -> Site:
    image = preprocessing.open(site.image)
    if bands_are_selected and image.positions != site.image.positions:
        raise DataError(
            f"{image.name}: `selected_bands` gives {some(site.image.band_names, 20)}, "
            f"but the model takes {some(preprocessing.band_names, 20)}."
        )
    return replace(site, image=image, labels=site.labels.on(image.grid))


def require_count(name: str, value: object) -> None:
    if value is not None and (not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1):
        raise ValueError(f"{name} must be a whole number from 1, not {value!r}")
