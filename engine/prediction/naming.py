"""Choosing output names that are distinct, and that cost the user no file."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from engine.files import safe_name
from engine.prediction.ledger import Ledger, Origin
from imagery import Source


def distinct_stems(sources: Sequence[Source]) -> list[str]:
    """Each source's stem. Those that are shared get what tells their paths apart: 2023/a.tif gives 2023_a."""
    stems = [source.stem for source in sources]
    namesakes = defaultdict(list)
    for index, stem in enumerate(stems):
        namesakes[stem.casefold()].append(index)
    for indices in (each for each in namesakes.values() if len(each) > 1):
        paths = [Path(os.path.abspath(str(sources[index]).partition("?")[0])) for index in indices]
        shared = set.intersection(*(set(path.parent.parts) for path in paths))
        in_folder = Counter(path.parent for path in paths)
        for index, path in zip(indices, paths, strict=True):
            folders = [part for part in path.parent.parts if part not in shared]
            has_twin = in_folder[path.parent] > 1
            stems[index] = "_".join([*folders, stems[index], *[path.suffix[1:]] * has_twin])
    return list(map(safe_name, stems))


class Namer:
    def __init__(self, ledger: Ledger, sources: Sequence[Source], layers: Sequence[str | Path] = ()) -> None:
        """`layers` are the vector files that the run reads, which an earlier one may have written."""
        here = [Path(path).resolve() for path in layers if Path(path).resolve().parent == ledger.output.resolve()]
        self._ledger, self._taken = ledger, {path.name.casefold() for path in here}
        self._is_vacated = cache(lambda stem, *suffixes: ledger.is_vacated(self._paths(stem, suffixes)))
        self.origins: dict[str, Origin] = {}  # Of what has been reserved, for the ledger.
        self.protect(file for source in sources for file in source.files)

    def protect(self, inputs: Iterable[Path]) -> None:
        """Keep clear of the names that go with inputs in the output folder."""
        output, resolved = self._ledger.output.resolve(), cache(Path.resolve)
        paths = (path for file in inputs for path in ((file, file.resolve()) if file.is_symlink() else (file,)))
        here = [path for path in paths if resolved(path.parent) == output]
        # Beside an a.tif, the input a.png would pass for its preview. An a.shp would replace the input's a.prj.
        self._taken.update(f"{path.stem}{suffix}".casefold() for path in here for suffix in (".tif", ".shp"))

    def reserve(self, stem: str, suffixes: Sequence[str], origin: Origin) -> list[Path]:
        """A path for each suffix, with one stem: a, a-2 beside other inputs' results, a.predicted beside a user's."""
        stamps = set(origin.values())
        for own in _numbered(stem):
            for name in itertools.chain([own], _numbered(f"{own}.predicted")):
                if self._is_for_others(name, suffixes, origin, stamps):
                    break
                if all(map(self._is_free, paths := self._paths(name, suffixes))):
                    self._taken.update(path.name.casefold() for path in paths)
                    self.origins[paths[0].name] = origin
                    return paths
        raise AssertionError("the numbers never end")

    def _is_for_others(self, stem: str, suffixes: Sequence[str], origin: Origin, stamps: set[str]) -> bool:
        """Whether writing there would lose the result of an input that isn't predicted again, even under a new path."""
        name = stem + suffixes[0]
        if name in self.origins:
            return True
        earlier = self._ledger.origins.get(name, {}).items()
        is_covered = all(place in origin or (stamp in stamps and not os.path.exists(place)) for place, stamp in earlier)
        return not is_covered and not self._is_vacated(stem, *suffixes)

    def _paths(self, stem: str, suffixes: Sequence[str]) -> list[Path]:
        return [self._ledger.output / f"{stem}{suffix}" for suffix in suffixes]

    def _is_free(self, path: Path) -> bool:
        is_users = os.path.lexists(path) and not self._ledger.owns(path)
        return path.name.casefold() not in self._taken and not is_users


def _numbered(stem: str) -> Iterator[str]:
    return (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
