"""What a prepared folder knows of its scenes and tiles, and where their files lie."""

from dataclasses import dataclass, field

from imagery.raster_file import Window
from imagery.soft_targets import SOFT
from imagery.tile_labels import COLUMNS

IMAGE, MASK, BOXES, POLYGONS = "image", "polygon_mask", "bounding_boxes", "polygon_lists"
# The folder of each of the index's columns.
FOLDERS = {column: column.removesuffix("s") + "s" for column in (IMAGE, MASK, *COLUMNS, SOFT, BOXES, POLYGONS)}
TRAIN, VAL, UNUSED = "train", "val", "unused"
Made = tuple[int, list[str]]  # A tile's `class_count` and `fingerprints`.


@dataclass
class Tile:
    window: Window
    columns: list[str]  # Those that it has a file of its own for.
    key: str  # Changes with anything that its files are made from.
    name: str = ""
    # How many classes it holds, once it is made. A tile with none has no files.
    class_count: int | None = None
    fingerprints: list[str] = field(default_factory=list)  # Of its files as they were written.
    split: str | None = None

    @property
    def files(self) -> dict[str, str]:
        """By column, from the output folder."""
        suffixes = {BOXES: "json", POLYGONS: "json"}
        return {column: f"{FOLDERS[column]}/{self.name}.{suffixes.get(column, 'tif')}" for column in self.columns}


@dataclass
class Scene:
    source: str  # A file's real path, or a digest of an address, which may hold a password.
    content: str  # A digest that knows the scene again after it has moved.
    # Where the index finds the image of a tile that has no copy.
    image: str | None
    crs: str | None
    transform: list[float]
    validation: float
    seed: int
    in_coco: bool
    indexes: list[str]
    tiles: list[Tile]
    name: str = ""

    def rename(self, name: str, is_cut: bool) -> None:
        self.name = name
        for tile in self.tiles:
            tile.name = f"{name}_r{tile.window.row}c{tile.window.col}" if is_cut else name

    @property
    def files(self) -> list[str]:
        return [file for tile in self.tiles for file in tile.files.values()]

    @property
    def finished_tiles(self) -> list[Tile]:
        """Those that hold labels. A scene that isn't finished has none, so that nobody trains on a part of it."""
        finished = all(tile.class_count is not None for tile in self.tiles)
        return [tile for tile in self.tiles if tile.class_count] if finished else []

    def cells(self, tile: Tile) -> dict[str, str]:
        return {IMAGE: self.image or "", **tile.files}
