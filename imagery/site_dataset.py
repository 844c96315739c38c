"""What all segmentation datasets do with their sites: samples, classes, splits and checks."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset

from .class_rasters import IGNORE
from .classes import Classes, ClassSpec, Numbering, Value, some
from .errors import DataError
from .fingerprints import fingerprint
from .labels import RasterLabels
from .preprocessing import Preprocessing
from .raster_file import Window
from .rasters import Raster, open_raster
from .sampling import GridWindows, RandomWindows
from .sites import Site, choose_blocks, ground_of, overlay
from .sources import SourceLike
from .survey import Survey, count_pixels, describe_shares
from .targets import FRAME_FIELD, WEIGHTING

log = logging.getLogger(__name__)

Item, Result = TypeVar("Item"), TypeVar("Result")

# How many windows of 256 px are read to learn about the labels.
WINDOWS_FOR_SHARES, WINDOWS_FOR_VALUES, WINDOWS_FOR_ANCHORS = 256, 1024, 4096
MOST_DRAWS = 100


class SiteDataset(Dataset[dict[str, torch.Tensor]], ABC):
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
    ) -> None:
        require_count("samples_per_epoch", samples_per_epoch)
        if not 0 <= oversample <= 1 or oversample is True:
            raise ValueError(f"oversample is a share of the crops, from 0 to 1, not {oversample!r}")
        if oversample and samples_per_epoch is None:
            raise ValueError("oversample draws random crops, so it needs samples_per_epoch")
        if classes is not None:
            Classes.named(classes)
        self.samples_per_epoch, self.oversample = samples_per_epoch, oversample
        self.selected_bands, self.pixel_size = selected_bands, pixel_size
        self._open_options: dict[str, Any] = {"nodata": nodata, "cloud_mask": cloud_mask, "expand_palette": True}
        self._numbering = Numbering(classes, ignore_index)
        self._targets: set[str] = set()
        self._problems: list[str] | None = None

    @abstractmethod
    def _find_sites(self) -> list[Site]:
        """The sites on their files' own grids."""

    @property
    @abstractmethod
    def _shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def hold_out(self, others: Iterable[object]) -> None:
        """Keep the ground of validation and test sets from inflating their scores."""

    def __len__(self) -> int:
        # A loader asks for this before it starts its workers, which then inherit all that has been worked out.
        windows, _, _ = self._windows, self.classes, self._anchors
        return len(windows) if isinstance(windows, GridWindows) else self.samples_per_epoch or 0

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no sample {index} among {len(self)}")
        if isinstance(self._windows, GridWindows):
            number, window, counted = self._windows[index]
            site, mask = self.sites[number], np.full(window[2:], IGNORE, np.uint8)
            mask[counted] = site.mask(window, self.classes)[counted]
            arrays = {"image": site.read(window, mask), "index": np.array(index % len(self), np.int64)}
        else:
            site, window, mask, image = self._draw(self._windows)
            arrays = {"image": image}
        arrays |= {"mask": mask.astype(np.int64), "valid": mask != IGNORE, **self._make_targets(site, window)}
        return {key: torch.from_numpy(array) for key, array in arrays.items()}

    def _draw(self, windows: RandomWindows) -> tuple[Site, Window, np.ndarray, np.ndarray]:
        """A crop with enough labelled ground. Each miss lowers the bar, so that sparse labels are used too."""
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        for misses in range(MOST_DRAWS):
            if self._anchors and rng.random() < self.oversample:
                pixels, odds = self._anchors[rng.integers(len(self._anchors))]
                number, row, col = pixels[odds.searchsorted(rng.random() * odds[-1])].tolist()
                window, enough = windows.around(number, row, col, rng), 0.0
            else:
                number, window, room = windows.draw(rng)
                enough = room / 4 / 2**misses
            site = self.sites[number]
            mask = site.mask(window, self.classes)
            if np.count_nonzero(mask != IGNORE) > enough or misses == MOST_DRAWS - 1:
                image = site.read(window, mask)
                if np.count_nonzero(mask != IGNORE) > enough:
                    break
        return site, window, mask, image

    def _make_targets(self, site: Site, window: Window) -> dict[str, np.ndarray]:
        made = {}
        for keys, make in ((FRAME_FIELD, site.labels.frame_field), (WEIGHTING, site.labels.weighting)):
            if keys & self._targets:
                made |= make(window, self.classes, partial(site.mask, classes=self.classes))
        return {key: array for key, array in made.items() if key in self._targets}

    @property
    def crop_size(self) -> int:
        return max(self._shape)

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
        return Survey(self.sites, WINDOWS_FOR_SHARES).counts(self.classes, with_imagery=True)[: len(self.class_names)]

    def request(self, targets: Iterable[str]) -> None:
        """Add targets to every sample: `gt_polygons_image`, `gt_field`, `distances` or `sizes`."""
        wanted = set(targets) - {"image", "mask", "valid"}
        if unknown := sorted(wanted - FRAME_FIELD - WEIGHTING):
            raise ValueError(f"There is no target {some(unknown)}. There are {some(sorted(FRAME_FIELD | WEIGHTING))}.")
        if wanted and not self.classes.binary:
            raise DataError(
                f"{some(sorted(wanted))} need one class of objects, but the labels have {some(self.class_names)}. "
                "Under `classes`, give the objects' values one name, and the others `background` or `ignore`."
            )
        self._targets |= wanted
        self._make_targets(self.sites[0], Window(0, 0, 8, 8))  # Compile now, and not again in every worker.

    def measure(self) -> Preprocessing:
        """Describe this training data's imagery, and refuse labels that nothing can be learnt from."""
        survey = Survey(self.sites, WINDOWS_FOR_SHARES)
        counts = survey.counts(self.classes, with_imagery=False)
        log.info("Training labels: %s", describe_shares(counts, self.classes))
        labels = self.sites[0].labels
        nodata = labels.raster.nodata if isinstance(labels, RasterLabels) else None
        hint = ""
        if nodata is not None and nodata not in self.classes.indices and counts[IGNORE]:
            hint = f" {labels.name} declares {nodata:g} as nodata. If it is a class, list it under `classes`."
        absent = [name for name, count in zip(self.class_names, counts, strict=False) if not count]
        if survey.complete and len(self.class_names) - len(absent) < 2:
            raise DataError(f"The training labels, such as {labels.name}, hold no pixel of {some(absent)}.{hint}")
        if absent:
            log.warning("No pixel of %s was seen in the training labels.%s", some(absent), hint)
        elif hint:
            log.info(hint.strip())
        return self._preprocessing

    def match(self, preprocessing: Preprocessing, train_dataset: object = None) -> None:
        """Read the model's bands at its pixel size, and number the classes as the training set does."""
        self._preprocessing = preprocessing
        if isinstance(train_dataset, SiteDataset) and train_dataset is not self:
            self._numbering = replace(self._numbering, training=train_dataset._classes)
            self.__dict__.pop("_classes", None)
        self._forget_windows()

    def split(self, fraction: float, seed: int = 0) -> tuple[Self, Self]:
        """A training and a validation set that share no ground. The second gets about `fraction` of it, as a grid."""
        if not 0 < fraction < 1:
            raise ValueError(f"The share of the ground to validate on must lie between 0 and 1, not {fraction}")
        self._numbering = replace(self._numbering, training=self._classes)
        places = overlay(self._sites, ground_of(choose_blocks(self._sites, fraction, seed)))
        train, val = self._copy(), self._copy()
        train._keep(site.without(place, hide=True) for site, place in zip(self._sites, places, strict=True))
        val._keep(site.within(place) for site, place in zip(self._sites, places, strict=True))
        val.samples_per_epoch, val.oversample = None, 0
        if not train._sites:
            raise DataError(f"{self._sites[0].image.name} has too little labelled ground to split.")
        return train, val

    def check(self) -> list[str]:
        """Read everything, log each class's share, and return every problem."""
        probe, problems = self._copy(), list[str]()
        probe._problems = problems
        probe._forget_windows()
        for counts in probe._each([probe], SiteDataset._count_all):
            log.info("Labels: %s", describe_shares(counts, probe.classes))
            if not problems and not counts[:IGNORE].any():
                problems.append(
                    f"No pixel of {some([s.image.name for s in probe.sites], 3)} has both data and a label."
                )
        return list(dict.fromkeys(problems))

    def _count_all(self) -> np.ndarray:
        classes, counts = self.classes, np.zeros(IGNORE + 1, np.int64)

        def count(site: Site) -> None:
            windows = [window for _, window in GridWindows([site], (1024, 1024)).spread()]
            # Apart, so that a bad label file doesn't hide a bad image.
            whole = self._each([windows], lambda each: [site.image.read(*window).size for window in each])
            for window in windows:
                counts[:] += count_pixels(site, window, classes, with_imagery=bool(whole))
                site.labels.check(window)

        self._each(self.sites, count)
        return counts

    def fingerprint(self) -> str:
        """Changes when the files, bands, classes or ground do, and stays when their folder moves."""
        sites = self._sites
        files = [
            file for site in sites for file in (*(site.image.source.files or [site.image.name]), *site.labels.files)
        ]
        grounds = [(site.image.positions, site.extent(), round(site.pixel_ground.area)) for site in sites]
        classes = self.class_names, sorted(self.classes.indices.items(), key=repr)
        return fingerprint(
            files, (grounds, classes, self.pixel_size, self._open_options["nodata"], sites[0].labels.settings)
        )

    @cached_property
    def _sites(self) -> list[Site]:
        return self._find_sites()

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        images = [site.image for site in self._sites]
        try:
            measured = Preprocessing.measure(images)
        except DataError:
            if self._problems is None:
                raise
            # A check goes on, to name every bad file and not only the first.
            measured = next((p for image in images for p in self._each([[image]], Preprocessing.measure)), None)
            if measured is None:
                raise
        return replace(measured, pixel_size=self.pixel_size) if self.pixel_size else measured

    @cached_property
    def sites(self) -> list[Site]:
        """The sites with the model's bands and pixel size."""
        preprocessing = self._preprocessing

        def matched(site: Site) -> Site:
            image = preprocessing.open(site.image)
            if self.selected_bands and image.positions != site.image.positions:
                raise DataError(
                    f"{image.name}: `selected_bands` gives {some(site.image.band_names, 20)}, "
                    f"but the model takes {some(preprocessing.band_names, 20)}."
                )
            return replace(site, image=image, labels=site.labels.on(image.grid))

        sites = self._each(self._sites, matched)
        if resampled := sum(site.image.grid != site.image.native.grid for site in sites):
            log.info("%d of %d images are resampled to %.3g m a pixel", resampled, len(sites), preprocessing.pixel_size)
        return sites

    @cached_property
    def _classes(self) -> tuple[Classes, Classes]:
        named = self._numbering.spec is not None or self._numbering.training
        found = Survey(self._sites, WINDOWS_FOR_SHARES if named else WINDOWS_FOR_VALUES).values()
        return self._numbering.resolve(found, rasters=isinstance(self._sites[0].labels, RasterLabels))

    @cached_property
    def _windows(self) -> GridWindows | RandomWindows:
        return (GridWindows if self.samples_per_epoch is None else RandomWindows)(self.sites, self._shape)

    @cached_property
    def _anchors(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return Survey(self.sites, WINDOWS_FOR_ANCHORS).anchors(self.classes) if self.oversample else []

    def _open_image(self, source: SourceLike) -> Raster:
        return open_raster(source, self.selected_bands, **self._open_options)

    def _each(self, items: Iterable[Item], work: Callable[[Item], Result]) -> list[Result]:
        """Work on every item, and report all bad files at once: as one error or, in a check, as its problems."""
        results, problems = [], []
        for item in items:
            try:
                results.append(work(item))
            except (DataError, OSError) as error:
                problems.append(str(error))
        if self._problems is not None:
            self._problems += problems
        elif problems := list(dict.fromkeys(problems)):
            more = [f"... and {len(problems) - 20} more, which --check lists."] if len(problems) > 20 else []
            raise DataError("\n".join(problems[:20] + more))
        return results

    def _copy(self) -> Self:
        twin = copy.copy(self)
        twin._targets = set(self._targets)
        return twin

    def _keep(self, sites: Iterable[Site | None]) -> None:
        self._sites = [site for site in sites if site]
        self._forget_windows()

    def _forget_windows(self) -> None:
        for name in ("sites", "_windows", "_anchors"):
            self.__dict__.pop(name, None)

    def _ground_shared_with(self, others: Iterable[object]) -> list[Any]:
        """For each of our sites, the others' ground on it."""
        theirs = [site for other in others if isinstance(other, SiteDataset) for site in other._sites]
        return overlay(self._sites, ground_of(theirs))


def require_count(name: str, value: object) -> None:
    if value is not None and (not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1):
        raise ValueError(f"{name} must be a whole number from 1, not {value!r}")
