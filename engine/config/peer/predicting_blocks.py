"""The blocks of the peer's prediction configs."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt

from engine.config.peer.arguments import Arguments, Database, files_in
from engine.config.peer.blocks import as_list
from engine.config.schema import UserPath

DRIVER_SUFFIXES = {"geojson": ".geojson", "gpkg": ".gpkg", "esri shapefile": ".shp", "flatgeobuf": ".fgb"}

Probability = Annotated[float, Field(gt=0, lt=1)]
Sides = Annotated[list[PositiveInt], BeforeValidator(as_list), Field(min_length=1)]


class Top(Arguments):
    mode: str
    checkpoint_path: UserPath
    device: str = "auto"
    inference_image_reader: Any = None
    inference_processor: Any = None
    inference_threshold: Probability | None = None
    polygonizer: Any = None
    export_strategy: Any = None
    save_inference: bool = True
    callbacks: Annotated[list[dict[str, Any]], BeforeValidator(as_list)] = Field([])
    # For the checkpoint's network and input, and for the images where there is no reader.
    model: Any = None
    pl_model: Any = None
    train_dataset: Any = None
    inference_dataset: Any = None
    test_dataset: Any = None
    val_dataset: Any = None
    # Ours.
    output_dir: UserPath = Path("predictions")
    boxes: str | None = None


class Reader(Arguments):
    def inputs(self) -> list[str]:
        """Files and patterns."""
        raise NotImplementedError


class SingleImage(Reader):
    file_name: str

    def inputs(self) -> list[str]:
        return [self.file_name]


class Folder(Reader):
    folder_name: UserPath
    recursive: bool = True
    image_extension: str = "tif"

    def inputs(self) -> list[str]:
        return [files_in(self.folder_name, self.image_extension, self.recursive)]


class Index(Reader):
    input_csv_path: UserPath
    root_dir: UserPath | None = None
    key: str = "image"
    n_first_rows_to_read: PositiveInt | None = None

    def inputs(self) -> list[str]:
        from imagery.tile_index import read_index

        rows = read_index(self.input_csv_path, {"image": [self.key]}, (), self.root_dir, self.n_first_rows_to_read)
        return list(dict.fromkeys(row["image"] for row in rows))


class Processor(Arguments):
    model_input_shape: Sides | None = None
    step_shape: Sides | None = None
    use_tta: bool = False
    tta_mode: str | None = None
    group_output_by_image_basename: bool = False
    output_probs_dir: UserPath | None = None
    polygonizer: Any = None
    export_strategy: Any = None
    normalize_mean: Any = None
    normalize_std: Any = None
    normalize_max_value: Any = None


class Polygonizer(Arguments):
    method: ClassVar[str | None] = None  # An object model draws its own outlines.

    config: dict[str, Any] = Field({})
    data_writer: Any = None


class Simple(Polygonizer):
    method = "simple"


class Contours(Polygonizer):
    method = "acm"


class Skeletons(Polygonizer):
    method = "asm"


class PolygonSettings(Arguments):
    data_level: Probability | None = None
    seg_threshold: NonNegativeFloat | None = None
    tolerance: Annotated[list[NonNegativeFloat], BeforeValidator(as_list)] = Field([])
    min_area: NonNegativeFloat | None = None


class OneRaster(Arguments):
    output_file_path: UserPath


class ManyRasters(Arguments):
    output_folder: UserPath
    output_basename: str = "inference.tif"


class VectorFile(Arguments):
    output_file_path: UserPath | None = None
    output_file_folder: UserPath = Path()
    output_file_name: str = "output"
    driver: str = "GeoJSON"


class VectorFileEach(VectorFile):
    """One for each image."""


class Table(Database):
    table_name: str = "buildings"


READERS: dict[str, type[Reader]] = {
    "SingleImageReaderProcessor": SingleImage,
    "FolderImageReaderProcessor": Folder,
    "CSVImageReaderProcessor": Index,
}
# What they tell apart, we read from the checkpoint.
PROCESSORS = dict.fromkeys(
    (
        "SingleImageInfereceProcessor",
        "SingleImageInferenceProcessor",
        "MultiClassInferenceProcessor",
        "SingleImageFromFrameFieldProcessor",
        "ObjectDetectionInferenceProcessor",
        "PolygonRNNInferenceProcessor",
    ),
    Processor,
)
POLYGONIZERS: dict[str, type[Polygonizer]] = {
    "SimplePolygonizerProcessor": Simple,
    "ACMPolygonizerProcessor": Contours,
    "ASMPolygonizerProcessor": Skeletons,
    "PolygonRNNPolygonizerProcessor": Polygonizer,
}
WRITERS: dict[str, type[Arguments]] = {
    "VectorFileDataWriter": VectorFile,
    "BatchVectorFileDataWriter": VectorFileEach,
    "VectorDatabaseDataWriter": Table,
}
EXPORTS: dict[str, type[Arguments]] = {
    "RasterExportInferenceStrategy": OneRaster,
    "MultipleRasterExportInferenceStrategy": ManyRasters,
    "VectorFileExportInferenceStrategy": VectorFile,
    "VectorDatabaseExportInferenceStrategy": Table,
}
