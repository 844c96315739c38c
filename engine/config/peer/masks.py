"""The peer's mode `build-mask`."""

import logging
import os
import re
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import NonNegativeFloat

from engine.config.peer.arguments import Arguments, Database, files_in, read_target, without_passwords
from engine.config.peer.notes import Notes, unsupported
from engine.config.schema import UserPath
from engine.preparation.recipe import MASKS, Recipe

log = logging.getLogger(__name__)

_OBJECT_LISTS = {"boxes": "bounding_box_list", "polygons": "polygon_list"}
# What may be changed there, and is fixed here.
_LAYOUT = {f"{name}_mask_folder_name": f"{name}_masks" for name in MASKS} | {
    "bounding_box_list_folder_name": "bounding_boxes",
    "polygon_list_folder_name": "polygon_lists",
    "mask_output_extension": "tif",
}
_PLAIN_QUERY = re.compile(
    r"select\s+(?:\*|[\w\"]+(?:\s*,\s*[\w\"]+)*)\s+from\s+(?P<table>[\w.\"]+)(?:\s+where\s+(?P<where>[^;]+?))?\s*;?",
    re.IGNORECASE,
)


class Top(Arguments):
    mode: str
    mask_builder: Any


KEYS = Top.model_fields.keys()


class Builder(Arguments):
    geo_df: Any
    root_dir: UserPath
    output_csv_path: UserPath | None = None
    dataset_name: str = "dsg_dataset"
    image_root_dir: UserPath = Path("images")
    image_dir_is_relative_to_root_dir: bool = True
    image_extension: str = "tif"
    build_polygon_mask: bool = True
    build_boundary_mask: bool = True
    build_vertex_mask: bool = True
    build_crossfield_mask: bool = True
    build_distance_mask: bool = True
    build_size_mask: bool = True
    build_bounding_box_list: bool = False
    build_polygon_list: bool = False
    min_polygon_area: NonNegativeFloat = 0


class Labels(Arguments):
    def source(self) -> tuple[str, str | None]:
        """A file, a pattern or a table, and a condition on its rows."""
        raise NotImplementedError


class File(Labels):
    file_name: UserPath

    def source(self) -> tuple[str, str | None]:
        return str(self.file_name), None


class Files(Labels):
    root_dir: UserPath
    file_extension: str = "geojson"

    def source(self) -> tuple[str, str | None]:
        return files_in(self.root_dir, self.file_extension), None


class Query(Labels, Database):
    sql: str

    def source(self) -> tuple[str, str | None]:
        if not (query := _PLAIN_QUERY.fullmatch(self.sql.strip())):
            nearest = "`select * from TABLE where CONDITION`: make a view of the query"
            raise unsupported("mask_builder.geo_df.sql", "this kind of query", nearest)
        # SQL folds a name without quotes to lower case.
        table = re.sub(r'"[^"]*"|\w+', lambda part: part[0] if '"' in part[0] else part[0].lower(), query["table"])
        return self.address(table), query["where"]


_READERS: dict[str, type[Labels]] = {"FileGeoDF": File, "BatchFileGeoDF": Files, "PostgisGeoDF": Query}


class Job(NamedTuple):
    images: str
    labels: str
    output: Path
    recipe: Recipe
    index_path: Path


def run(tree: dict[str, Any], notes: Notes) -> int:
    job = _read(tree, notes)
    notes.log()

    from engine.preparation import prepare

    report = prepare(job.images, job.labels, job.output, job.recipe, index=job.index_path)
    log.info("%s lists %d images. See in %s that the labels fit.", report.index, report.tiles, report.contact_sheet)
    return 0


def convert(tree: dict[str, Any], notes: Notes) -> str:
    """Our command for the same job."""
    job = _read(without_passwords(tree, notes), notes)
    recipe, index = job.recipe, os.path.relpath(job.index_path, job.output)
    words = ["mansard", "prepare", job.images, job.labels, "--output", str(job.output), "--index", index]
    words += ["--no-tiling", "--validation", "0", "--area", "all", "--masks", *(recipe.masks or ())]
    words += ["--objects", *recipe.objects] if recipe.objects else []
    words += ["--min-area", f"{recipe.min_area:g}"] if recipe.min_area else []
    words += ["--where", recipe.where] if recipe.where else []
    return shlex.join(words) + "\n"


def _read(tree: dict[str, Any], notes: Notes) -> Job:
    block = Top.read(tree, "", notes).mask_builder
    if isinstance(block, dict):
        if moved := [key for key, ours in _LAYOUT.items() if block.get(key, ours) != ours]:
            notes.differs(f"masks are GeoTIFFs in the usual folders, whatever {moved[0]} says. The index names them.")
        block = {key: value for key, value in block.items() if key not in _LAYOUT}
    nearest = "MaskBuilder. imagery.CocoDataset trains on a COCO file as it is"
    builder = read_target(block, "mask_builder", {"MaskBuilder": Builder}, nearest, notes)
    labels, where = read_target(builder.geo_df, "mask_builder.geo_df", _READERS, "FileGeoDF", notes).source()
    notes.differs("labels are reprojected to each image's CRS and keep their holes, and outlines gain no extra pixel.")
    if not builder.build_polygon_mask:
        notes.differs("the polygon mask is always written.")
    if builder.min_polygon_area:
        notes.differs(f"polygons under {builder.min_polygon_area:g} square pixels are really left out of the masks.")
    recipe = Recipe(
        tile_size=None,
        masks=["polygon", *(name for name in MASKS[1:] if getattr(builder, f"build_{name}_mask"))],
        objects=[ours for ours, theirs in _OBJECT_LISTS.items() if getattr(builder, f"build_{theirs}")],
        validation=0,
        min_area=builder.min_polygon_area,
        where=where,
        area="all",
    )
    root = builder.root_dir
    folder = root / builder.image_root_dir if builder.image_dir_is_relative_to_root_dir else builder.image_root_dir
    index = (builder.output_csv_path or root).absolute() / f"{builder.dataset_name}.csv"
    return Job(files_in(folder, builder.image_extension), labels, root, recipe, index)
