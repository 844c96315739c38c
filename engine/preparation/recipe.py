"""What to make of scenes and their labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from imagery.classes import ClassSpec, Value
    from imagery.places import Polygons

MASKS = "polygon", "boundary", "vertex", "crossfield", "distance", "size"
OBJECT_FORMATS = "boxes", "polygons", "coco"
DEFAULT_INDEX = "index.csv"
SMALLEST_TILE, LARGEST_TILE = 8, 8192  # A tile is drawn in memory, all at once.


@dataclass(frozen=True)
class Recipe:
    """The tiles, masks and lists to write.

    Args:
        tile_size: a tile's side in pixels. With None the images are tiles already, and are neither cut nor copied.
        masks: of `MASKS`. By default all of them for one class of objects, or else only `polygon`, which is the class
            mask and is always written.
        objects: of `OBJECT_FORMATS`.
        validation: the share of the ground that goes to the validation index.
        seed: decides which places those are.
        min_area: polygons of fewer square pixels are left out.
        pixel_size: metres on the ground to resample to. By default each image keeps its pixels.

    The other arguments are those of `imagery.SceneDataset`.
    """

    tile_size: int | None = 512
    masks: Sequence[str] | None = None
    objects: Sequence[str] = ()
    validation: float = 0.2
    seed: int = 0
    min_area: float = 0
    pixel_size: float | None = None
    classes: "ClassSpec | None" = None
    layer: str | None = None
    where: str | None = None
    class_field: str | None = None
    area: "Polygons | None" = None
    ignore: "Polygons | None" = None
    ignore_index: "Value | None" = None
    nodata: float | None = None
    cloud_mask: bool | str = True

    def __post_init__(self) -> None:
        if self.tile_size is not None and self.tile_size not in range(SMALLEST_TILE, LARGEST_TILE + 1):
            raise ValueError(f"the tile size must be from {SMALLEST_TILE} to {LARGEST_TILE} px, not {self.tile_size}")
        for name, asked, known in ("masks", self.masks or (), MASKS), ("objects", self.objects, OBJECT_FORMATS):
            if not set(asked) <= set(known):
                raise ValueError(f"{name} is a list of some of {', '.join(known)}, not {asked!r}")
        if not 0 <= self.validation <= 1:
            raise ValueError(f"validation is a share of the ground, from 0 to 1, not {self.validation}")
        for name, value in ("seed", self.seed), ("min_area", self.min_area):
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value}")
