"""Drawing one tile, and writing its files."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import shapely
from affine import Affine
from rasterio.enums import ColorInterp
from rasterio.io import MemoryFile

from engine.files import atomic_path
from engine.preparation.records import BOXES, IMAGE, MASK, POLYGONS, Made, Tile
from imagery import IGNORE, Grid, Raster
from imagery.annotations import polygon_entry
from imagery.bands import Band
from imagery.class_rasters import storage_for
from imagery.classes import Classes
from imagery.fingerprints import fingerprint
from imagery.ground import compose
from imagery.object_samples import take_objects
from imagery.objects import Objects
from imagery.raster_file import Window
from imagery.sites import Site
from imagery.soft_targets import SOFT, seals, soft_bytes
from imagery.tile_labels import ANGLE, BOUNDARY, DISTANCE, SIZE, VERTEX

BLOCK = 256


def make_tile(site: Site, tile: Tile, classes: Classes, folder: Path) -> Made:
    """Write a tile's files, unless it holds no class."""
    window, paths = tile.window, {column: f"{folder}/{file}" for column, file in tile.files.items()}
    mask = site.mask(window, classes)
    image = site.read(window, mask)
    class_count = int(np.count_nonzero(np.bincount(mask.ravel())[:IGNORE]))
    if not class_count:
        for path in paths.values():
            Path(path).unlink(missing_ok=True)
        return 0, []
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True):
        for column, content in _contents(site, window, paths, classes, image, mask):
            # Waiting for the disk after each of 100,000 small files would take longer than making them.
            with atomic_path(paths[column], durable=False) as draft:
                draft.write_bytes(content)
    return class_count, [fingerprint([path]) for path in paths.values()]


def _contents(
    site: Site, window: Window, paths: dict[str, str], classes: Classes, image: np.ndarray, mask: np.ndarray
) -> Iterator[tuple[str, bytes]]:
    """Each column's file, which is written before the next is asked for."""
    wanted, values = set(paths), classes.label_values
    corner = compose(site.image.transform, Affine.translation(window.col, window.row))
    grid = Grid(window.width, window.height, site.image.crs, corner if site.image.grid.is_placed else Affine.identity())

    if wanted & {BOXES, POLYGONS}:  # First, because it blanks the ground that is ignored.
        lists = _lists(take_objects(site.labels, window, classes, image, mask), values, grid)
        yield from ((column, json.dumps(lists[column]).encode()) for column in wanted & set(lists))
    if IMAGE in wanted:
        yield IMAGE, _image_file(site.image, grid, image)

    # Masks hold the user's own values, so that a model that learns from them predicts those.
    dtype, nodata = storage_for(values)
    table = np.array(values + [nodata] * (IGNORE + 1 - len(values)), dtype)
    names = {f"CLASS_{value}": name for value, name in zip(values, classes.names, strict=True)}
    yield MASK, _geotiff(grid, table.take(mask)[None], tags=names, nodata=nodata)

    masks: dict[str, np.ndarray] = {}
    read_mask = partial(site.mask, classes=classes)
    if SOFT in wanted:
        soft = soft_bytes(site.labels.frame_field(window, classes, read_mask))
        edge, vertex = (soft[1:3, None] >= 128) * np.uint8(255)
        masks |= {BOUNDARY: edge, VERTEX: vertex, ANGLE: soft[3] & edge}
    if wanted & {DISTANCE, SIZE}:
        made = site.labels.weighting(window, classes, read_mask)
        masks |= {DISTANCE: made["distances"] / np.float32(window.height + window.width), SIZE: made["sizes"]}
    yield from ((column, _geotiff(grid, pixels)) for column, pixels in masks.items() if column in wanted)
    if SOFT in wanted:
        yield SOFT, _geotiff(grid, soft, tags=seals(paths[MASK], paths))


def _lists(objects: Objects, values: list[int], grid: Grid) -> dict[str, Any]:
    kinds = [values[label] for label in objects.labels]
    boxes = np.hstack([objects.boxes[:, :2], objects.boxes[:, 2:] - objects.boxes[:, :2]]).round(3).tolist()
    polygons = shapely.transform(objects.polygons, lambda points: points.round(3))
    entries = [{"class": kind, **polygon_entry(polygon)} for kind, polygon in zip(kinds, polygons, strict=True)]
    return {
        BOXES: [{"class": kind, "bbox": box} for kind, box in zip(kinds, boxes, strict=True)],
        POLYGONS: {"imgWidth": grid.width, "imgHeight": grid.height, "objects": entries},
    }


def _image_file(raster: Raster, grid: Grid, image: np.ndarray) -> bytes:
    """With the scene's type, scale and band names. A mask marks what has no data, so that no value has to."""
    gaps, stored = np.isnan(image[0]), np.empty(image.shape, raster.dtype)
    if has_gaps := gaps.any():
        np.copyto(image, np.array([[[band.offset]] for band in raster.bands]), where=gaps)
    for band, plane, out in zip(raster.bands, image, stored, strict=True):
        numbers = (plane.astype(np.float64) - band.offset) / band.scale if band.is_scaled else plane
        out[:] = numbers if stored.dtype.kind == "f" else np.rint(numbers)
    predictor = 3 if stored.dtype.kind == "f" else 2
    return _geotiff(grid, stored, raster.bands, ~gaps if has_gaps else None, predictor=predictor)


def _geotiff(
    grid: Grid,
    pixels: np.ndarray,
    bands: Sequence[Band] = (),
    valid: np.ndarray | None = None,
    tags: dict[str, str] | None = None,
    **profile: Any,
) -> bytes:
    """Made in memory, because GDAL only logs a failure to write to disk."""
    colours = [band.colour or "undefined" for band in bands]
    profile |= {"width": grid.width, "height": grid.height, "count": len(pixels), "dtype": pixels.dtype}
    profile |= {"crs": grid.crs, "transform": grid.transform} if grid.is_placed else {}
    profile |= {"photometric": "rgb" if colours == ["red", "green", "blue"] else "minisblack"}
    profile |= {"interleave": "pixel" if bands else "band", "compress": "deflate", "zlevel": 1}
    profile |= {"tiled": True} if max(grid.width, grid.height) > BLOCK else {"blockysize": grid.height}
    with MemoryFile() as memory:
        with memory.open(driver="GTiff", **profile) as file:
            if profile["photometric"] != "rgb" and any(band.colour for band in bands):
                file.colorinterp = [ColorInterp[colour] for colour in colours]
            if any(band.label for band in bands):
                file.descriptions = [band.label or "" for band in bands]
            if any(band.is_scaled for band in bands):
                file.scales, file.offsets = [band.scale for band in bands], [band.offset for band in bands]
            if tags:
                file.update_tags(**tags)
            file.write(pixels)
            if valid is not None:
                file.write_mask(valid)
        return memory.read()
