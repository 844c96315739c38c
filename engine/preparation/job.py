"""From scenes and labels to a folder of tiles: the work of `engine.prepare`."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from engine import machine
from engine.preparation.advice import config_lines
from engine.preparation.contact_sheet import CONTACT_SHEET, write_contact_sheet
from engine.preparation.folder import Folder
from engine.preparation.indexes import index_name, rows_of, write_indexes
from engine.preparation.inputs import find_sites, within, without_outputs
from engine.preparation.plan import Plan
from engine.preparation.pool import in_parallel, with_progress
from engine.preparation.recipe import DEFAULT_INDEX, Recipe
from engine.preparation.records import TRAIN, VAL, Made, Tile
from engine.preparation.split import assign_splits
from engine.preparation.tile_files import make_tile
from imagery import DataError, find_rasters
from imagery.catalogue import PROBLEMS_SHOWN
from imagery.classes import Classes
from imagery.places import File
from imagery.sites import Site
from imagery.sources import SourceLike

PIXELS_AT_ONCE = 2**26  # In all workers together. Each takes about 100 bytes.


@dataclass(frozen=True)
class Report:
    """What a run did."""

    index: Path
    contact_sheet: Path
    # This run's tiles, and how many of them it had to make.
    tiles: int
    made: int
    # The index's rows, those of earlier runs too, by `train`, `val` and `unused`.
    splits: dict[str, int]
    # The lines of a config that train on them.
    advice: str


def prepare(
    images: SourceLike | Sequence[SourceLike],
    labels: File | Sequence[File],
    output: str | os.PathLike[str],
    recipe: Recipe | None = None,
    *,
    index: str | os.PathLike[str] = DEFAULT_INDEX,
    workers: int | None = None,
    overwrite: bool = False,
) -> Report:
    """Add scenes to the dataset in the folder `output`, or bring their tiles up to date.

    A scene that fails doesn't stop the others. It stays out of the index, and a `DataError` names it at the end.

    Args:
        images, labels: as for `imagery.SceneDataset`.
        index: the CSV file, from `output`. Its paths start at `output` too.
        workers: how many processes draw tiles. By default one for each core.
        overwrite: also make the tiles that are up to date.
    """
    recipe, output, workers = recipe or Recipe(), Path(output).expanduser(), workers or machine.cores()
    if output.exists() and not output.is_dir():
        raise ValueError(f"the output must be a folder, but {output} is a file")
    if Path(index).suffix.lower() != ".csv":
        raise ValueError(f"the index must be a .csv file, not {index}")
    index = within(os.path.realpath(output), str(output / index)) or os.path.realpath(output / index)
    sources = find_rasters(images)

    with Folder.locked(output) as folder:
        splits = (None, TRAIN, VAL) if recipe.validation else (None,)
        names = [index_name(index, split, coco) for split in splits for coco in {False, "coco" in recipe.objects}]
        folder.require_free([*names, CONTACT_SHEET])
        sources = without_outputs(sources, folder)
        # As for a dataset, two lists whose names don't match are paired in order.
        found = find_sites(sources if isinstance(images, list | tuple) else iter(sources), labels, recipe, folder)
        indexes = {index, *(name for scene in folder.scenes for name in scene.indexes)}
        written = folder.fingerprints()
        plan = Plan(folder, sources, found, recipe, index, workers)
        tiles = [(site, tile) for site, scene in zip(plan.sites, plan.scenes, strict=True) for tile in scene.tiles]
        waiting = [(site, tile) for site, tile in tiles if overwrite or tile.class_count is None]
        for _, tile in waiting:
            tile.class_count = None
        folder.keep_edits(written)

        # No index lists a file while it is being replaced.
        folder.save()
        if waiting or folder.stale:
            write_indexes(folder, indexes)
            folder.remove_stale()
        problems = _make(waiting, plan.classes, folder, workers)
        assign_splits(plan.scenes, folder.scenes, recipe.validation, recipe.seed)
        folder.save()
        write_indexes(folder, indexes)

        if rows := [(scene, tile) for scene in plan.scenes for tile in scene.finished_tiles]:
            write_contact_sheet(folder, rows, plan.classes)
        if problems:
            raise DataError("\n  ".join(["These scenes failed, and are not in the index:", *problems[:PROBLEMS_SHOWN]]))
        if not rows:
            raise DataError(f"No pixel of {sources[0]} has both data and a label.")
        counts = Counter(str(tile.split) for _, tile in rows_of(folder, index))
        made = sum(bool(tile.class_count) for _, tile in waiting)
        advice = config_lines(folder, index, plan.classes, recipe)
        return Report(output / index, output / CONTACT_SHEET, len(rows), made, dict(counts), advice)


def _make(tiles: list[tuple[Site, Tile]], classes: Classes, folder: Folder, workers: int) -> list[str]:
    """Make the tiles, and return the first problem of each scene that has one."""
    largest = max((tile.window.height * tile.window.width for _, tile in tiles), default=1)
    work = partial(_attempt, tiles, classes, folder.path)
    problems: dict[str, str] = {}
    with (
        closing(in_parallel(work, len(tiles), min(workers, PIXELS_AT_ONCE // largest))) as results,
        closing(with_progress(results, len(tiles))) as shown,
    ):
        for result, (site, tile) in zip(shown, tiles, strict=True):
            if isinstance(result, str):
                name = site.image.name
                problems.setdefault(name, result if name in result else f"{name}: {result}")
            else:
                tile.class_count, tile.fingerprints = result
                folder.note_made(tile)
    return list(problems.values())


def _attempt(tiles: list[tuple[Site, Tile]], classes: Classes, folder: Path, number: int) -> Made | str:
    try:
        return make_tile(*tiles[number], classes, folder)
    except DataError as error:
        return str(error)
