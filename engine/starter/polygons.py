"""What a layer's polygons are: buildings or not, and which attribute holds their class."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from imagery.catalogue import Catalogue
from imagery.classes import FOREGROUND, MOST_INFERRED, Classes, Value, as_value, in_order, some
from imagery.errors import DataError
from imagery.labels import Query, VectorLabels
from imagery.preprocessing import evenly_spaced
from imagery.sites import Site
from imagery.survey import Survey
from imagery.vectors import is_read_in_part, locate, open_layer

SAMPLED_SITES, SAMPLED_POLYGONS = 32, 2000
SQUARE_ENOUGH, LARGEST_BUILDING, FEWEST_PIXELS = 0.6, 2500, 16  # For the median polygon. The second is in m².
COVERS_THE_GROUND = 0.8
_CLASS_WORDS = re.compile(r"class|label|lulc|cover|land_?use|categor|crop|species|kind|type|^(?:lc|lu|clc|code)(?:_|$)")
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")
_NO_CLASS = re.compile(r"\?*|no.?data|unlabell?ed|unclassified", re.IGNORECASE)

Column = list[Value]  # With "" for no value.


@dataclass(frozen=True)
class Shapes:
    """The median polygon."""

    side: float  # In pixels.
    area: float | None  # In square metres.
    squareness: float  # 1 if all its walls are parallel or at right angles, and 0 for a circle.

    @classmethod
    def on(cls, sites: Sequence[Site]) -> "Shapes":
        sides, areas, squareness = [], [], []
        for site in evenly_spaced(sites, SAMPLED_SITES):
            assert isinstance(site.labels, VectorLabels)
            image, polygons = site.image, site.labels.layer.polygons
            polygons = polygons[shapely.intersects(polygons, site.ground)]
            to_pixels = np.linalg.inv(np.array(image.transform).reshape(3, 3)[:2, :2])
            ground = image.grid.ground_matrix()
            for polygon in evenly_spaced(polygons, max(SAMPLED_POLYGONS // len(sites), SAMPLED_SITES)):
                sides.append((polygon.area * abs(np.linalg.det(to_pixels))) ** 0.5)
                walls = np.diff(shapely.get_coordinates(polygon.exterior), axis=0) @ to_pixels.T
                squareness.append(_squareness(walls if ground is None else walls @ ground.T))
                areas += [(sides[-1] * image.pixel_size) ** 2] if image.pixel_size else []
        if not sides:
            raise DataError(f"No polygon of {sites[0].labels.name} lies on {some([s.image.name for s in sites], 3)}.")
        return cls(float(np.median(sides)), float(np.median(areas)) if areas else None, float(np.median(squareness)))

    @property
    def are_buildings(self) -> bool:
        is_small = self.area is None or self.area < LARGEST_BUILDING
        return self.squareness > SQUARE_ENOUGH and is_small and self.side**2 >= FEWEST_PIXELS


def _squareness(walls: np.ndarray) -> float:
    """Four times their angles, walls at right angles all point one way."""
    lengths, angles = np.hypot(*walls.T), np.arctan2(*walls.T)
    return abs(lengths @ np.exp(4j * angles)) / lengths.sum()


def cover_the_ground(found: Catalogue, windows: int) -> bool:
    """Whether the polygons do, as those of land cover and not of objects."""
    counts = Survey(found, windows).counts(Classes.named([FOREGROUND]), with_imagery=False)
    return counts[1] > COVERS_THE_GROUND * counts[:2].sum()


class Attributes:
    """The attributes of the polygons on or near some sites."""

    def __init__(self, sites: Sequence[Site], query: Query) -> None:
        self.name = sites[0].labels.name
        crs = sites[0].image.crs
        bounds = tuple(shapely.total_bounds([site.ground for site in sites if site.image.crs == crs]))
        paths = {path for site in sites if isinstance(site.labels, VectorLabels) for path in site.labels.paths}
        tables = []
        for path in evenly_spaced(sorted(paths), SAMPLED_SITES):
            layer = open_layer(path, query.layer)
            box = locate(layer, crs, bounds)[2] if is_read_in_part(layer) else None
            features = layer.read(query.where, optional_fields=list(layer.info["fields"]), box=box)
            tables += [features.columns] if len(features.wkb) else []
        columns = {
            field: [cell for table in tables for cell in table[field].tolist()]
            for field in (tables[0] if tables else ())
            if all(field in table and table[field].dtype.kind != "M" for table in tables)
        }
        self._columns = {field: column for field, cells in columns.items() if (column := _as_classes(cells))}

    def candidates(self, any_name: bool) -> list[str]:
        """The fields that may hold the classes. Of a code and its name, only the code is listed."""
        named = [field for field in self._columns if _CLASS_WORDS.search(field.casefold())]
        repeating = [field for field, column in self._columns.items() if 2 * len(set(column)) <= len(column)]
        fields = named or (repeating if any_name else [])
        distinct: list[str] = []
        for field in sorted(fields, key=self._is_text):
            distinct += [] if any(self._agree(field, other) for other in distinct) else [field]
        return distinct

    def names(self, field: str) -> dict[Value, str]:
        """Each value's name: its own text, or that of a field that spells the codes out."""
        field = next((own for own in self._columns if own.casefold() == field.casefold()), "")
        others = [other for other in (field, *self._columns) if field and self._is_text(other)]
        spelling = next((other for other in others if self._agree(field, other)), None)
        pairs = set(zip(self._columns[field], self._columns[spelling], strict=True)) if spelling else set()
        return {value: "ignore" if _NO_CLASS.fullmatch(str(name)) else str(name) for value, name in pairs}

    def ask_which(self, fields: list[str]) -> str:
        listed = "; ".join(f"{field} ({some(in_order(set(self._columns[field]) - {''}), 4)})" for field in fields)
        return f"{self.name}: say with `class_field` which field holds the classes: {listed}."

    def _is_text(self, field: str) -> bool:
        return any(isinstance(value, str) and value for value in set(self._columns[field]))

    def _agree(self, field: str, other: str) -> bool:
        first, second = self._columns[field], self._columns[other]
        return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def _as_classes(cells: list[object]) -> Column | None:
    """None for ids, measurements, dates, lists, and fields that are constant or mostly empty."""
    if any(isinstance(cell, list | dict | np.ndarray) for cell in cells):
        return None
    distinct = {cell for cell in cells if cell is not None and cell == cell}
    if not 2 <= len(distinct) <= MOST_INFERRED:
        return None
    spelt = {cell: as_value(cell) for cell in distinct}
    if any(isinstance(value, float) or _DATE.match(str(value)) for value in spelt.values()):
        return None
    column = [spelt.get(cell, "") for cell in cells]
    return column if 2 * column.count("") < len(column) else None
