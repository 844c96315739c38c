"""What a dataset's labels hold, from a bounded sample of its ground or from all of it."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from .catalogue import Catalogue, attempt_each
from .class_rasters import IGNORE
from .classes import Classes, Numbering, Value, some
from .errors import DataError
from .grid_windows import GridWindows
from .labels import RasterLabels
from .object_samples import with_background
from .raster_file import Window
from .sites import Site

log = logging.getLogger(__name__)

SIDE = 256


class Survey:
    """At most that many windows of the sites, always the same ones."""

    def __init__(self, catalogue: Catalogue, most: int | None) -> None:
        self._rasters = any(isinstance(site.labels, RasterLabels) for site in catalogue.sites[:1])
        grid = GridWindows(catalogue.sites, (SIDE, SIDE))
        self.windows = grid.counted(most)
        self.complete = catalogue.is_whole and len(self.windows) == len(grid)

    def values(self) -> dict[str, set[Value]]:
        """The label values in each file."""
        found: dict[str, set[Value]] = defaultdict(set)
        for site, window in self.windows:
            with suppress(DataError, OSError):  # A bad file is reported when its mask is read, among all others.
                found[site.labels.name] |= site.labels.values(window, site.outside(window))
        return found

    def classes(self, numbering: Numbering, for_objects: bool = False) -> tuple[Classes, Classes]:
        """The classes of these labels, without and with an assumed meaning of 255."""
        stated, assumed = numbering.resolve(self.values(), self._rasters)
        if for_objects:
            return with_background(stated, self._rasters), with_background(assumed, self._rasters)
        return stated, assumed

    def counts(self, classes: Classes, with_imagery: bool) -> np.ndarray:
        """The pixels of each mask value. Only the imagery can tell which have no data."""
        counts = attempt_each(self.windows, lambda pair: _count(pair[0], pair[1], classes, with_imagery), None)
        return sum((each for each in counts if each is not None), np.zeros(IGNORE + 1, np.int64))

    def vet(self, classes: Classes) -> None:
        """Tell the classes' shares of training labels, and refuse labels that nothing can be learnt from."""
        counts = self.counts(classes, with_imagery=False)
        log.info("Training labels: %s", _shares(counts, classes))
        if not self.windows:
            raise DataError("The labelled ground holds no whole pixel.")
        labels, hint = self.windows[0][0].labels, ""
        nodata = labels.raster.nodata if isinstance(labels, RasterLabels) else None
        if nodata is not None and nodata not in classes.indices and counts[IGNORE]:
            hint = f"{labels.name} declares {nodata:g} as nodata, which is ignored unless `classes` lists it."
        absent = [name for name, count in zip(classes.names, counts, strict=False) if not count]
        if self.complete and len(classes.names) - len(absent) < 2:
            raise DataError(f"The training labels, such as {labels.name}, hold no pixel of {some(absent)}. {hint}")
        if absent:
            log.warning("No pixel of %s was seen in the training labels. %s", some(absent), hint)
        elif hint:
            log.info("%s", hint)


def read_everything(sites: Sequence[Site], classes: Classes, problems: list[str]) -> None:
    """Add what is wrong with any file to `problems`, and log the classes' shares."""
    counts = np.zeros(IGNORE + 1, np.int64)

    def read(site: Site, with_imagery: bool) -> bool:
        for _, window in GridWindows([site], (4 * SIDE, 4 * SIDE)).counted():
            counts[:] += _count(site, window, classes, with_imagery)
            site.labels.check(window)
        return True

    def read_imagery(site: Site) -> None:
        for _, window in GridWindows([site], (4 * SIDE, 4 * SIDE)).counted():
            site.image.read(*window)

    read_well = attempt_each(sites, lambda site: read(site, with_imagery=True), problems)
    # One bad file of a pair must not hide the other.
    bad = [site for site, well in zip(sites, read_well, strict=True) if not well]
    attempt_each(bad, read_imagery, problems)
    attempt_each(bad, lambda site: read(site, with_imagery=False), problems)
    log.info("Labels: %s", _shares(counts, classes))
    if not problems and not counts[:IGNORE].any():
        problems.append(f"No pixel of {some([site.image.name for site in sites], 3)} has both data and a label.")


def _count(site: Site, window: Window, classes: Classes, with_imagery: bool) -> np.ndarray:
    mask = site.mask(window, classes)
    if with_imagery:
        site.read(window, mask)
    return np.bincount(mask.ravel(), minlength=IGNORE + 1)


def _shares(counts: np.ndarray, classes: Classes) -> str:
    percents = 100 * counts / max(counts.sum(), 1)
    named = [*zip(classes.names, percents, strict=False), ("ignored", percents[IGNORE])]
    return ", ".join(f"{name} {percent:.3g}%" for name, percent in named)
