"""A dataset's sites. Of many similar tiles only a sample is opened at the start, and the others when they are drawn."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from .errors import DataError
from .sites import Site

Item = TypeVar("Item")
Result = TypeVar("Result")
Step = Callable[[Site], Site | None]

SAMPLED_SITES = 512
PROBLEMS_SHOWN = 20
# Reading a tile's headers takes longer than reading its pixels, so each worker remembers this many that it has drawn.
REMEMBERED_SITES = 4096  # About 25 KB each.
# Training visits a small dataset again and again. Decoded once, it is shared by all forked workers.
BYTES_READ_AHEAD = 2**28


def attempt_each(
    items: Iterable[Item], work: Callable[[Item], Result], problems: list[str] | None
) -> list[Result | None]:
    """Work on every item, and report all bad files at once: in `problems`, or else as one error."""
    results: list[Result | None] = []
    found = []
    for item in items:
        try:
            results.append(work(item))
        except (DataError, OSError) as error:
            results.append(None)
            found.append(str(error))
    if problems is not None:
        problems += found
    elif found := list(dict.fromkeys(found)):
        more = len(found) - PROBLEMS_SHOWN
        raise DataError("\n".join(found[:PROBLEMS_SHOWN] + [f"... and {more} more, which --check lists."] * (more > 0)))
    return results


def _sample(count: int) -> set[int]:
    return set(np.random.default_rng(0).permutation(count)[:SAMPLED_SITES].tolist())


@dataclass(frozen=True, eq=False)
class Catalogue:
    """Numbered sites. A site is None if nothing of it is left, or if it is bad and `problems` says so."""

    count: int
    open_site: Callable[[int], Site]
    steps: tuple[Step, ...]
    opened: dict[int, Site | None]
    problems: list[str] | None

    @classmethod
    def of(cls, images: Sequence[str], open_site: Callable[[int], Site], problems: list[str] | None) -> "Catalogue":
        numbers = _sample(len(images))
        if len(numbers) < len(images):  # One large scene among the tiles must not go unnoticed.
            numbers.add(int(np.argmax([os.path.getsize(path) if os.path.isfile(path) else 0 for path in images])))
        catalogue = cls(len(images), open_site, (), {}, problems)
        return catalogue._opening(numbers)._typical() if problems is None else catalogue.whole()

    def __getitem__(self, number: int) -> Site | None:
        if number in self.opened:
            return self.opened[number]
        if number in self._drawn:
            return self._drawn[number]
        site: Site | None = self.open_site(number)
        for step in self.steps:
            site = site and step(site)
        if len(self._drawn) < REMEMBERED_SITES:
            self._drawn[number] = site
        return site

    @cached_property
    def _drawn(self) -> dict[int, Site | None]:
        return {}

    @cached_property
    def sites(self) -> list[Site]:
        """Those that are open."""
        return [site for site in self.opened.values() if site]

    def sampled(self) -> list[Site | None]:
        """The same sites, however many more have been opened."""
        return [self.opened[number] for number in sorted(_sample(self.count))]

    @property
    def area(self) -> float:
        """The pixels that count in an average site."""
        return sum(site.pixel_ground.area for site in self.sites) / len(self.opened)

    @property
    def is_whole(self) -> bool:
        return len(self.opened) == self.count

    def whole(self) -> "Catalogue":
        return self if self.is_whole else self._opening(range(self.count))

    def then(self, step: Step) -> "Catalogue":
        """With a change to every site. The step must be picklable, because loader workers repeat it."""
        changed = attempt_each(self.opened.values(), lambda site: site and step(site), self.problems)
        return replace(self, steps=(*self.steps, step), opened=dict(zip(self.opened, changed, strict=True)))._typical()

    def read_ahead(self) -> "Catalogue":
        """With the pixels in memory, if they are few enough."""
        if not self.is_whole or sum(site.stored_bytes for site in self.sites) > BYTES_READ_AHEAD:
            return self
        opened, room = dict(self.opened), BYTES_READ_AHEAD
        for number, site in opened.items():
            if site and room > 0:  # Imagery with gaps is held as floats, and may fill the room after all.
                with suppress(DataError, OSError):  # A bad file is named when it is drawn, or by a check.
                    opened[number] = site = site.read_ahead(room)
                room -= site.stored_bytes
        return replace(self, opened=opened)

    def _opening(self, numbers: Iterable[int]) -> "Catalogue":
        numbers = sorted(numbers)
        sites = attempt_each(numbers, self.__getitem__, self.problems)
        return replace(self, opened=dict(zip(numbers, sites, strict=True)))

    def _typical(self) -> "Catalogue":
        """A sample stands for the rest only while its sites are of about one size."""
        if self.is_whole or 4 * self.area > max((site.pixel_ground.area for site in self.sites), default=0):
            return self
        return self.whole()
