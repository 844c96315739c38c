"""What a dataset's labels hold, from a bounded sample of its ground or from all of it."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from .class_rasters import IGNORE
from .classes import Classes, Value
from .errors import DataError
from .raster_file import Window
from .sampling import GridWindows
from .sites import Site

SIDE = 256


class Survey:
    """At most that many windows of the sites, always the same ones."""

    def __init__(self, sites: Sequence[Site], most: int | None = None) -> None:
        # Every site has a window, so more sites than that need not be looked at.
        numbers = np.sort(np.random.default_rng(0).permutation(len(sites))[: most and 4 * most]).tolist()
        grid = GridWindows([sites[number] for number in numbers], (SIDE, SIDE))
        self.sites = sites
        self.windows: list[tuple[int, Window]] = [(numbers[n], window) for n, window in grid.spread(most)]
        self.complete = len(self.windows) == len(grid)

    def values(self) -> dict[str, set[Value]]:
        """The label values in each file."""
        found: dict[str, set[Value]] = defaultdict(set)
        for number, window in self.windows:
            site = self.sites[number]
            with suppress(DataError, OSError):  # A bad file is reported when its mask is read, among all others.
                found[site.labels.name] |= site.labels.values(window, site.outside(window))
        return found

    def counts(self, classes: Classes, with_imagery: bool) -> np.ndarray:
        """The pixels of each mask value. Only the imagery can tell which have no data."""
        counts = np.zeros(IGNORE + 1, np.int64)
        for number, window in self.windows:
            counts += count_pixels(self.sites[number], window, classes, with_imagery)
        return counts

    def anchors(self, classes: Classes) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each class that occurs, some of its pixels as (site, row, column), and their cumulative odds."""
        rng, found = np.random.default_rng(0), defaultdict(list)
        for number, window in self.windows:
            mask = self.sites[number].mask(window, classes).ravel()
            for index in np.flatnonzero(np.bincount(mask)[:IGNORE]):
                pixels = np.flatnonzero(mask == index)
                for row, col in zip(*np.divmod(rng.choice(pixels, 8), window.width), strict=True):
                    found[index].append((number, window.row + row, window.col + col, len(pixels)))
        tables = [np.array(found[index]) for index in sorted(found)]
        return [(table[:, :3], table[:, 3].cumsum()) for table in tables]


def count_pixels(site: Site, window: Window, classes: Classes, with_imagery: bool) -> np.ndarray:
    mask = site.mask(window, classes)
    if with_imagery:
        site.read(window, mask)
    return np.bincount(mask.ravel(), minlength=IGNORE + 1)


def describe_shares(counts: np.ndarray, classes: Classes) -> str:
    shares = counts / max(counts.sum(), 1)
    named = [*zip(classes.names, shares, strict=False), ("ignored", shares[IGNORE])]
    return ", ".join(f"{name} {100 * share:.3g}%" for name, share in named)
