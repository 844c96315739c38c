"""Which tiles a run stands for, what they are called, and which of them have yet to be made."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from engine.files import safe_name
from engine.prediction.naming import distinct_stems
from engine.preparation.digests import Digests, Identity, address_of, tile_key
from engine.preparation.folder import Folder
from engine.preparation.inputs import find_classes, within
from engine.preparation.pool import in_parallel
from engine.preparation.recipe import LARGEST_TILE, MASKS, Recipe
from engine.preparation.records import BOXES, IMAGE, MASK, POLYGONS, Scene, Tile
from imagery import IGNORE, DataError, Source
from imagery.catalogue import Catalogue
from imagery.classes import BACKGROUND, Classes, some
from imagery.fingerprints import fingerprint
from imagery.grid_windows import GridWindows
from imagery.paths import is_virtual
from imagery.raster_file import Window
from imagery.sites import Site
from imagery.soft_targets import HARD, SOFT

SITES_A_WORKER = 64  # Fewer are planned sooner than a process starts.


class Plan:
    """Puts a run's scenes into the folder's records, in place of their earlier versions."""

    def __init__(
        self, folder: Folder, sources: list[Source], found: Catalogue, recipe: Recipe, index: str, workers: int
    ) -> None:
        self._recipe, self._index, self._digests = recipe, index, Digests()
        self._root, self.sites = os.path.realpath(folder.path), found.sites
        workers = min(workers, len(self.sites) // SITES_A_WORKER)
        self._identities = list(in_parallel(self._identify, len(self.sites), workers))

        unlabelled = set(sources) - {site.image.source for site in self.sites}
        addresses = {*(identity.address for identity in self._identities), *map(address_of, unlabelled)}
        others = {scene.source: scene for scene in folder.scenes if scene.source not in addresses}
        by_address = {scene.source: scene for scene in folder.scenes}
        by_content = {scene.content: scene for scene in others.values()}
        earlier = [by_address.get(each.address) or by_content.pop(each.content, None) for each in self._identities]
        for scene in filter(None, earlier):
            others.pop(scene.source, None)

        has_other_tiles = any(tile.class_count for scene in others.values() for tile in scene.tiles)
        folder.classes = find_classes(found, recipe, folder.classes if has_other_tiles else None)
        self.classes = folder.classes[1]
        self._columns = _columns(recipe, self.classes)
        clouds = recipe.cloud_mask if isinstance(recipe.cloud_mask, bool) else fingerprint([recipe.cloud_mask])
        meanings = self.classes.names, self.classes.label_values, sorted(self.classes.indices.items(), key=repr)
        self._settings = self._columns, meanings, bool(recipe.class_field), clouds
        self.scenes = list(in_parallel(self._scene, len(self.sites), workers))

        before = {file for scene in folder.scenes for file in scene.files} | set(folder.stale)
        self._name_scenes(earlier, list(others.values()), before)
        for scene, old in zip(self.scenes, earlier, strict=True):
            if old:
                self._carry_over(scene, old)
        folder.scenes = sorted([*others.values(), *self.scenes], key=lambda scene: scene.name)
        folder.stale = sorted(before - {file for scene in folder.scenes for file in scene.files})

    def _identify(self, number: int) -> Identity:
        return self._digests.of_image(self.sites[number].image)

    def _scene(self, number: int) -> Scene:
        site, identity = self.sites[number], self._identities[number]
        recipe, image, source = self._recipe, site.image, site.image.source
        if recipe.tile_size:
            windows = [window for _, window in GridWindows([site], (recipe.tile_size,) * 2).counted()]
        elif max(image.height, image.width) <= LARGEST_TILE:
            windows = [Window(0, 0, image.height, image.width)]
        else:
            raise DataError(f"{image.name} is {image.width}×{image.height} px, and must be cut: give a tile size.")
        is_copied = bool(recipe.tile_size) or not self._serves_as_it_is(site, windows[0])
        columns = [IMAGE] * is_copied + self._columns
        digest = self._digests.of_site(site, identity, is_copied, self._settings)
        tiles = [Tile(window, columns, tile_key(digest, site, window, self.classes)) for window in windows]
        inside = within(self._root, source.path)
        path = None if is_copied else f"./{inside}" if inside else os.path.abspath(source.path)
        return Scene(
            source=identity.address,
            content=identity.content,
            image=path,
            crs=image.crs.to_wkt() if image.crs else None,
            transform=list(image.transform[:6]),
            validation=recipe.validation,
            seed=recipe.seed,
            in_coco="coco" in recipe.objects,
            indexes=[self._index],
            tiles=tiles,
        )

    def _serves_as_it_is(self, site: Site, whole: Window) -> bool:
        image, source = site.image, site.image.source
        if source.band_files or is_virtual(source.path) or image.grid != image.native.grid:
            return False
        # A list of objects can't say what to ignore, so that ground is blanked in the image.
        return not (self._recipe.objects and (site.mask(whole, self.classes) == IGNORE).any())

    def _name_scenes(self, earlier: list[Scene | None], others: list[Scene], ours: set[str]) -> None:
        """Give each scene a name whose files are neither another scene's nor the user's."""
        sources = [site.image.source for site in self.sites]
        taken = {name.casefold() for scene in others for name in (scene.name, *(tile.name for tile in scene.tiles))}
        entries = zip(self.scenes, earlier, sources, distinct_stems(sources), strict=True)
        # Scenes that have a name go first, and so keep it.
        for scene, old, source, stem in sorted(entries, key=lambda entry: entry[1] is None):
            for name in itertools.chain([old.name] if old else [], _names_for(source, stem)):
                scene.rename(name, is_cut=bool(self._recipe.tile_size))
                names = {name.casefold(), *(tile.name.casefold() for tile in scene.tiles)}
                foreign = (file for file in scene.files if file not in ours and os.path.lexists(f"{self._root}/{file}"))
                if taken.isdisjoint(names) and not any(foreign):
                    break
            taken |= names

    def _carry_over(self, scene: Scene, old: Scene) -> None:
        scene.indexes = sorted({*scene.indexes, *old.indexes})
        same_split = all(getattr(scene, key) == getattr(old, key) for key in ("crs", "transform", "validation", "seed"))
        old_tiles = {tile.window: tile for tile in old.tiles}
        for tile in scene.tiles:
            if (before := old_tiles.get(tile.window)) is None:
                continue
            tile.split = before.split if same_split else None
            if (before.name, before.key) == (tile.name, tile.key) and (before.class_count == 0 or self._exists(tile)):
                tile.class_count, tile.fingerprints = before.class_count, before.fingerprints

    def _exists(self, tile: Tile) -> bool:
        """A power cut may leave empty files."""
        paths = [f"{self._root}/{file}" for file in tile.files.values()]
        return all(os.path.isfile(path) and os.path.getsize(path) for path in paths)


def _columns(recipe: Recipe, classes: Classes) -> list[str]:
    default = MASKS if classes.binary and classes.names[0] == BACKGROUND else ()
    asked = default if recipe.masks is None else recipe.masks
    masks = [f"{name}_mask" for name in MASKS[1:] if name in asked]
    if masks and not classes.binary:
        raise DataError(
            f"{some(masks)} need one class of objects, but the labels have {some(classes.names)}. "
            "Under `classes`, give the objects' values one name, and the others `background` or `ignore`."
        )
    soft = [SOFT] if HARD & set(masks) else []
    lists = [BOXES] * ("boxes" in recipe.objects) + [POLYGONS] * bool({"polygons", "coco"} & set(recipe.objects))
    return [MASK, *masks, *soft, *lists]


def _names_for(source: Source, stem: str) -> Iterator[str]:
    yield stem
    yield safe_name(f"{Path(os.path.abspath(str(source).partition('?')[0])).parent.name}_{stem}")
    yield from (f"{stem}-{number}" for number in itertools.count(2))
