"""A made-up town, with its imagery and building outlines: something to train on without a download."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from PIL import Image
from rasterio.features import rasterize
from rasterio.transform import Affine, from_origin
from scipy import ndimage
from shapely import Polygon, affinity

CRS = "EPSG:32631"
WEST, SOUTH = 452_000.0, 5_411_000.0
PIXEL_SIZE = 0.3

# Lengths are in metres, from the town's south-west corner.
_BLOCK = 62.0
_SUN = np.array([-0.6, -0.8])  # The way to the sun.
_ROOFS = np.array(
    [(178, 96, 70), (150, 78, 62), (196, 130, 92), (104, 110, 122), (186, 188, 190), (214, 206, 190), (84, 120, 160)]
)

Patch = tuple[shapely.Geometry, np.ndarray]  # A shape and its colour.


@dataclass(frozen=True)
class Town:
    train: Path
    val: Path
    buildings: Path


def write_town(
    folder: str | Path, seed: int = 0, width: int = 1280, train_height: int = 1024, val_height: int = 384
) -> Town:
    """Writes `train.tif`, `val.tif` (the ground just south of it) and `buildings.gpkg`. Sizes are in pixels."""
    if min(width, train_height, val_height) < 32:
        raise ValueError(f"A town's sides need 32 pixels or more, not {width}, {train_height} and {val_height}.")
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    town = Town(folder / "train.tif", folder / "val.tif", folder / "buildings.gpkg")
    rng, height = np.random.default_rng(seed), train_height + val_height
    ground = shapely.box(0, 0, width * PIXEL_SIZE, height * PIXEL_SIZE)
    blocks = _blocks(ground, rng)
    buildings = [building for block in blocks for building in _develop(block, rng)]
    pixels = _photograph(blocks, buildings, (height, width), rng)
    _write_image(town.train, pixels[:, :train_height], SOUTH + height * PIXEL_SIZE)
    _write_image(town.val, pixels[:, train_height:], SOUTH + val_height * PIXEL_SIZE)
    outlines = [affinity.translate(b.outline, WEST, SOUTH) for b in buildings if b.outline.intersects(ground)]
    town.buildings.unlink(missing_ok=True)
    pyogrio.raw.write(town.buildings, shapely.to_wkb(outlines), [], [], crs=CRS, geometry_type="Polygon")
    return town


@dataclass(frozen=True)
class _Building:
    outline: Polygon
    faces: list[tuple[Polygon, np.ndarray]]  # The roof's planes, each with the way it slopes down.


def _blocks(ground: Polygon, rng: np.random.Generator) -> list[Polygon]:
    """The land between streets: cells around loosely gridded points, so that streets run at every angle."""
    east, north = ground.bounds[2:]
    centres = np.mgrid[-_BLOCK : east + 2 * _BLOCK : _BLOCK, -_BLOCK : north + 2 * _BLOCK : _BLOCK].reshape(2, -1).T
    centres += rng.uniform(-0.35, 0.35, centres.shape) * _BLOCK
    cells = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(centres)))
    return list(shapely.orient_polygons(shapely.buffer(cells[shapely.intersects(cells, ground)], -3.0)))


def _develop(block: Polygon, rng: np.random.Generator) -> Iterator[_Building]:
    """Lines each street with buildings that face it, wherever they fit."""
    free = block.buffer(-2.0)
    corners = shapely.get_coordinates(block)
    for start, street in zip(corners, np.diff(corners, axis=0), strict=False):
        length = float(np.hypot(*street))
        along, position = street / length, rng.uniform(2, 5)
        turn = np.array([along, (-along[1], along[0])])
        while position < length - 8:
            origin, group = start + np.array([position, rng.uniform(2.5, 4.5)]) @ turn, _design(rng)
            extent = shapely.get_coordinates([wing for wings in group for wing in wings])
            plot = shapely.multipoints(extent @ turn + origin).convex_hull
            if free.contains(plot):
                yield from (_build(wings, origin, turn, rng) for wings in group)
                free = free.difference(plot.buffer(2.0))
                position += extent[:, 0].max() + 1
            position += rng.uniform(1.5, 3)


def _design(rng: np.random.Generator) -> list[list[Polygon]]:
    """Buildings that stand together, each as rectangular wings, with the street along x."""
    box, kind = shapely.box, rng.choice(["house", "L", "terrace", "courtyard"], p=[0.25, 0.3, 0.33, 0.12])
    if kind == "house":
        return [[box(0, 0, rng.uniform(8, 16), rng.uniform(7, 11))]]
    if kind == "terrace":
        walls = np.cumsum([0, *rng.uniform(6, 9, rng.integers(2, 5))])
        return [[box(left, 0, right, rng.choice([10, 10, 13]))] for left, right in pairwise(walls)]
    wing = rng.uniform(5.5, 7.5)
    if kind == "L":
        front, depth = rng.uniform(12, 18, 2)
        left = rng.choice([0, front - wing])
        return [[box(0, 0, front, wing), box(left, wing, wing if left == 0 else front, depth)]]
    front, depth = rng.uniform(21, 27, 2)
    sides = [box(0, wing, wing, depth - wing), box(front - wing, wing, front, depth - wing)]
    return [[box(0, 0, front, wing), box(0, depth - wing, front, depth), *sides]]


def _build(wings: list[Polygon], origin: np.ndarray, turn: np.ndarray, rng: np.random.Generator) -> _Building:
    pitch, hipped = rng.choice([0.0, 1.0], p=[0.2, 0.8]), len(wings) == 1 and rng.random() < 0.4
    faces = []
    for wing in wings:
        corners = shapely.get_coordinates(wing)
        centre, half = corners[:4].mean(0), np.ptp(corners, axis=0) / 2
        ridge = np.where(half == half.max(), half - half.min() * hipped, 0)
        for eave in pairwise(corners):
            tops = centre + np.sign(np.array(eave) - centre) * ridge
            downhill = np.mean(eave, 0) - centre
            face = Polygon(np.array([*eave, *tops[::-1]]) @ turn + origin)
            faces.append((face, pitch * downhill @ turn / np.hypot(*downhill)))
    outline = shapely.union_all(wings).simplify(1e-6)
    return _Building(shapely.transform(outline, lambda points: points @ turn + origin), faces)


def _photograph(
    blocks: list[Polygon], buildings: list[_Building], size: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """The town from above, as 3×H×W bytes, painted from the ground up."""
    grid = from_origin(0, size[0] * PIXEL_SIZE, PIXEL_SIZE, PIXEL_SIZE)
    outlines = np.array([building.outline for building in buildings], dtype=object)
    image = np.full((*size, 3), (98, 98, 102), np.float32)
    _paint(image, [(block.buffer(0.5), np.array([160, 156, 148])) for block in blocks], grid)
    _paint(
        image, list(_yards(blocks, outlines, rng)), grid, 1 + 0.09 * _noise(size, 14, rng)[..., None] * (1, 0.6, 0.8)
    )
    trees = list(_trees(blocks, outlines, rng))
    shadows = [affinity.translate(crown, *-1.8 * _SUN) for crown, _ in trees]
    for outline in outlines:
        shadows += [affinity.translate(outline, *-reach * _SUN) for reach in np.arange(0.4, rng.uniform(1.5, 3.2), 0.4)]
    _paint(image, [(shadow, np.array([0.45, 0.48, 0.58])) for shadow in shadows], grid, image.copy())
    _paint(image, list(_roofs(buildings, rng)), grid, 1 + 0.03 * _noise(size, 4, rng)[..., None])
    _paint(image, trees, grid, 1 + 0.22 * _noise(size, 3, rng)[..., None])
    image = ndimage.gaussian_filter(image, (0.6, 0.6, 0), truncate=2) * (1 + 0.025 * _noise(size, 1, rng)[..., None])
    return image.clip(0, 255).round().astype(np.uint8).transpose(2, 0, 1)


def _yards(blocks: list[Polygon], outlines: np.ndarray, rng: np.random.Generator) -> Iterator[Patch]:
    """Lawns, paving and parked cars: some have a roof's colour, so colour alone doesn't find the buildings."""
    for block in blocks:
        yield block.buffer(-0.8), np.array([104, 128, 76]) + rng.random() * np.array([46, 14, 28])
        for kerb in block.buffer(1.6).exterior.interpolate(rng.random(4), normalized=True):
            inward = shapely.get_coordinates(shapely.shortest_line(kerb, block))
            angle = np.arctan2(*np.diff(inward, axis=0)[0, ::-1])
            car = shapely.box(kerb.x - 0.9, kerb.y - 2.1, kerb.x + 0.9, kerb.y + 2.1)
            yield affinity.rotate(car, angle, use_radians=True), rng.choice(_ROOFS) * rng.uniform(0.5, 1.2)
    for outline in outlines[rng.random(len(outlines)) < 0.35]:
        paving = affinity.translate(outline.buffer(1.0, join_style="mitre"), *rng.uniform(-1, 1, 2))
        yield paving, np.array([168, 158, 142]) * rng.uniform(0.8, 1.1)


def _roofs(buildings: list[_Building], rng: np.random.Generator) -> Iterator[Patch]:
    for building in buildings:
        colour = rng.choice(_ROOFS) * rng.uniform(0.85, 1.1) + rng.uniform(-6, 6, 3)
        yield from ((face, colour * (1 + 0.2 * slope @ _SUN)) for face, slope in building.faces if face.area > 0.01)
        yield building.outline.difference(building.outline.buffer(-0.3)), colour * 0.75  # Gutters.


def _trees(blocks: list[Polygon], outlines: np.ndarray, rng: np.random.Generator) -> Iterator[Patch]:
    built = shapely.STRtree(outlines)
    for block in blocks:
        for trunk in shapely.points(rng.uniform(block.bounds[:2], block.bounds[2:], (26, 2))):
            radius = rng.uniform(1.6, 4.0)
            if block.contains(trunk) and not built.query(trunk, "dwithin", 0.8 * radius).size:  # Some overhang a roof.
                angles = np.linspace(0, 2 * np.pi, 14, endpoint=False)
                rim = radius * rng.uniform(0.8, 1.1, 14) * np.array([np.cos(angles), np.sin(angles)])
                yield Polygon(rim.T + trunk.coords[0]), np.array([54, 88, 48]) * rng.uniform(0.8, 1.25, 3) ** 0.6


def _paint(image: np.ndarray, patches: list[Patch], grid: Affine, texture: np.ndarray | float = 1.0) -> None:
    if patches:
        shapes, colours = zip(*patches, strict=True)
        numbered = [(shape, number) for number, shape in enumerate(shapes) if not shape.is_empty]
        top = rasterize(numbered, image.shape[:2], fill=-1, transform=grid, dtype="int32")
        np.copyto(image, np.array(colours, np.float32)[top] * texture, where=top[..., None] >= 0)


def _noise(size: tuple[int, int], grain: int, rng: np.random.Generator) -> np.ndarray:
    """Blotches about `grain` pixels wide, with a deviation near 1."""
    coarse = rng.standard_normal((size[0] // grain + 2, size[1] // grain + 2), np.float32)
    return np.asarray(Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC))


def _write_image(path: Path, pixels: np.ndarray, north: float) -> None:
    place = {"crs": CRS, "transform": from_origin(WEST, north, PIXEL_SIZE, PIXEL_SIZE)}
    size = dict(zip(("count", "height", "width"), pixels.shape, strict=True))
    with rasterio.open(path, "w", "GTiff", dtype="uint8", photometric="RGB", tiled=True, **size, **place) as file:
        file.write(pixels)
