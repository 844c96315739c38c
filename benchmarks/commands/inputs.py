"""The inputs of the timed commands: one square of a dense town, repeated to any size."""

import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from math import ceil, sqrt
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
import shapely
from affine import Affine
from PIL import Image
from rasterio.features import rasterize
from scipy.ndimage import gaussian_filter

import imagery
import imagery.town
from benchmarks.commands import configs
from imagery.raster_file import Window

PERIOD, TILE = 1024, 128
TOWN_SIDE = 1650  # In the town's own pixels. Shrunk to the period, it has about 500 buildings a megapixel.
PIXEL_SIZE = imagery.town.PIXEL_SIZE * TOWN_SIDE / PERIOD
PLACE = Affine(PIXEL_SIZE, 0, 500_000, 0, -PIXEL_SIZE, 5_400_000)


@cache
def outlines() -> np.ndarray:
    """In the square's pixels."""
    town = imagery.write_town("../town", width=TOWN_SIDE, train_height=TOWN_SIDE - 32, val_height=32)
    corner = imagery.town.WEST, imagery.town.SOUTH
    shapes = shapely.transform(imagery.read_vectors(town.buildings).polygons, lambda xy: (xy - corner) / PIXEL_SIZE)
    return shapes[shapely.within(shapes, shapely.box(0, 0, PERIOD, PERIOD))]


@cache
def maps() -> np.ndarray:
    """A good network's seven bands, in bytes."""
    shapes = outlines()
    draw = partial(rasterize, out_shape=(PERIOD, PERIOD), dtype="float32")
    parts = (
        shapes,
        shapely.buffer(shapely.boundary(shapes), 1),
        shapely.buffer(shapely.extract_unique_points(shapes), 2),
    )
    angles = [np.arctan2(*np.diff(shapely.get_coordinates(shape)[:2], axis=0)[0]) for shape in shapes]
    c0 = -np.exp(4j * draw(zip(shapely.buffer(shapes, 3), angles, strict=True)))
    field = (np.array([c0.real, c0.imag, 0 * c0.real, 0 * c0.real]) + 2) / 4
    return (254 * gaussian_filter([*map(draw, parts), *field], (0, 1, 1))).round().astype(np.uint8)


@cache
def picture() -> np.ndarray:
    """Roofs are red, walls green and corners blue, which a tiny network learns in seconds."""
    return (20 + 0.75 * maps()[:3] + np.random.default_rng(0).integers(0, 12, (PERIOD, PERIOD))).astype(np.uint8)


def mask(threshold: int = 127) -> np.ndarray:
    return (maps()[:1] > threshold).astype(np.uint8)


@contextlib.contextmanager
def new_raster(path: str, square: np.ndarray, side: int, place: Affine = PLACE, **layout: object) -> Iterator:
    size = {"width": side, "height": side, "count": len(square), "dtype": square.dtype}
    with rasterio.open(path, "w", "GTiff", crs=imagery.town.CRS, transform=place, **size, **layout) as file:
        yield file


def write_repeated(path: str, square: np.ndarray, side: int, **layout: object) -> None:
    band = np.tile(square, ceil(side / PERIOD))[..., :side]
    with new_raster(path, square, side, **layout) as file:
        for row in range(0, side, PERIOD):
            file.write(band[:, : side - row], window=((row, min(row + PERIOD, side)), (0, side)))


def scene(growth: float) -> None:
    side, blocks = round(20_000 * growth), {"tiled": True, "compress": "zstd", "zstd_level": 1}
    write_repeated("scene.tif", picture(), side, tiled=True, compress="jpeg", photometric="ycbcr", jpeg_quality=90)
    write_repeated("mask.tif", mask(), side, **blocks)
    write_repeated("found.tif", mask(100), side, **blocks)
    write_repeated("maps.tif", maps(), side, **blocks)
    with rasterio.open("maps.tif", "r+") as file:
        file.descriptions = "interior", "edge", "vertex", "c0_re", "c0_im", "c2_re", "c2_im"
        file.scales, file.offsets = [1 / 254] * 3 + [4 / 254] * 4, [0] * 3 + [-2] * 4


def layers(growth: float) -> None:
    """The true outlines, and found ones that lie a little off."""
    side = round(20_000 * growth)
    turned = [shapely.affinity.rotate(shapely.affinity.translate(shape, 0.6, 0.4), 2) for shape in outlines()]
    for path, shapes in ("labels.gpkg", outlines()), ("found.gpkg", np.array(turned)):
        with imagery.VectorWriter(path, imagery.town.CRS) as writer:
            for row, col, height, width in Window(0, 0, side, side).pieces(PERIOD):
                inside = shapes[(shapely.bounds(shapes)[:, 2:] < (width, height)).all(axis=1)]
                writer.write(_placed(inside, row, col))


def _placed(shapes: np.ndarray, row: int, col: int) -> np.ndarray:
    return shapely.transform(shapes, lambda xy: np.add(xy, (col, row)) * (PLACE.a, PLACE.e) + (PLACE.c, PLACE.f))


def small_scenes(growth: float) -> None:
    side = round(6325 * growth)
    write_repeated("patch.tif", picture(), round(3238 * growth), tiled=True, photometric="rgb")
    write_repeated("small.tif", picture(), side, tiled=True, photometric="rgb")
    rasterio.shutil.copy("small.tif", "photo.jpg", driver="JPEG", quality=90)
    bands = picture()[np.arange(14) % 3].astype(np.uint16) * 16
    write_repeated("bands.tif", bands, side, compress="deflate", zlevel=1)


def tiles(growth: float) -> None:
    """Sheets that adjoin, with their masks, and as many JPEGs in two class folders."""
    count = round(10_000 * growth**2)
    for folder in "tiles/images", "tiles/masks", "pictures/0", "pictures/1":
        Path(folder).mkdir(parents=True, exist_ok=True)
    squares = {"images": picture(), "masks": mask()}
    for index in range(count):
        row, col = (TILE * place for place in divmod(index, ceil(sqrt(count))))
        part = np.s_[:, row % PERIOD : row % PERIOD + TILE, col % PERIOD : col % PERIOD + TILE]
        place = Affine(*PLACE[:2], PLACE.c + col * PLACE.a, *PLACE[3:5], PLACE.f + row * PLACE.e)
        for folder, square in squares.items():
            with new_raster(f"tiles/{folder}/{index:05d}.tif", square, TILE, place) as file:
                file.write(square[part])
        Image.fromarray(np.dstack(picture()[part])).save(f"pictures/{index % 2}/{index:05d}.jpg")


def model(name: str) -> None:
    """Train the config of that name, for its checkpoint and its export."""
    from engine import export, train

    shutil.rmtree(run := f"../models/{name}", ignore_errors=True)
    if train.main([f"../configs/{name}.yaml", f"output_dir={run}"]):
        raise SystemExit(1)
    Path(run, "checkpoints/last.ckpt").replace(f"{run}.ckpt")
    if name not in ("detection", "checkpoints") and export.main([f"{run}.ckpt", "-o", f"{run}.onnx"]):
        raise SystemExit(1)


def once(folder: Path, name: str, make: Callable[[], None]) -> None:
    if not (done := folder / f".{name}.done").exists():
        print(f"Generating {name} in {folder}.", flush=True)
        folder.mkdir(exist_ok=True)
        with contextlib.chdir(folder), rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"):
            make()
        done.touch()


def generate(inputs: Path) -> None:
    configs.write(inputs / "configs")
    for scale in 1, 10:
        for step in scene, layers, small_scenes, tiles:
            once(inputs / f"x{scale}", step.__name__, partial(step, growth=sqrt(scale / 10)))
    for name in "pixels", "frame-field", "bands", "detection", "classification", "checkpoints":
        once(inputs / "x1", name, partial(model, name))


if __name__ == "__main__":
    generate(Path(sys.argv[1]))
