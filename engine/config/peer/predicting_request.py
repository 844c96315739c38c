"""A prediction config of the peer, in our terms."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.config.peer import predicting_blocks as blocks
from engine.config.peer.arguments import Arguments, read_target
from engine.config.peer.blocks import class_of
from engine.config.peer.notes import Notes, peer_class
from engine.errors import ConfigError

_RUINOUS_TOLERANCE = 22


@dataclass
class Request:
    top: blocks.Top
    reader: blocks.Reader
    processor: blocks.Processor
    rasters: blocks.OneRaster | blocks.ManyRasters | None = None
    layer: Path | None = None
    table: str | None = None
    layer_for_each_image: bool = False
    # The arguments of our polygonizer handler, if the config asks for polygons.
    polygonizer: dict[str, Any] | None = None
    object_options: dict[str, Any] = field(default_factory=dict)

    @property
    def folder(self) -> Path | None:
        """The first folder that the config names for an output."""
        if isinstance(self.rasters, blocks.ManyRasters):
            return self.rasters.output_folder
        file = self.rasters.output_file_path if self.rasters else self.layer
        return file.parent if file else self.processor.output_probs_dir

    @property
    def settings(self) -> dict[str, Any]:
        """For the Predictor."""
        processor = self.processor
        window = max(processor.model_input_shape) if processor.model_input_shape else None
        step = min(processor.step_shape) if processor.step_shape else None
        return {
            "window": window,
            "overlap": max(window - step, 0) if window and step else None,
            "tta": processor.use_tta or processor.tta_mode is not None,
            "threshold": self.top.inference_threshold,
        }

    @property
    def device(self) -> str:
        return self.top.device.replace("gpu", "cuda")


def read_request(tree: dict[str, Any], notes: Notes) -> Request:
    top = blocks.Top.read(tree, "", notes)
    processor = blocks.Processor()
    if top.inference_processor is not None:
        nearest = "SingleImageInfereceProcessor, which runs any model here"
        processor = read_target(top.inference_processor, "inference_processor", blocks.PROCESSORS, nearest, notes)
    request = Request(top, _reader(top, notes), processor)
    request.layer_for_each_image = processor.group_output_by_image_basename
    _read_callbacks(request, notes)
    if export := top.export_strategy or processor.export_strategy:
        nearest = "MultipleRasterExportInferenceStrategy, or VectorFileExportInferenceStrategy for polygons"
        if top.save_inference:
            _add_output(request, read_target(export, "export_strategy", blocks.EXPORTS, nearest, notes), notes)
    if polygonizer := top.polygonizer or processor.polygonizer:
        _read_polygonizer(request, polygonizer, notes)
    if top.inference_threshold is not None:
        notes.differs("inference_threshold is a probability, and is never applied to logits.")
    return request


def _reader(top: blocks.Top, notes: Notes) -> blocks.Reader:
    if top.inference_image_reader is not None:
        nearest = "FolderImageReaderProcessor"
        return read_target(top.inference_image_reader, "inference_image_reader", blocks.READERS, nearest, notes)
    for name in "inference_dataset", "val_dataset", "test_dataset":
        if isinstance(dataset := getattr(top, name), dict) and (name == "inference_dataset" or top.mode != "predict"):
            notes.translated(f"the images of {name}")
            index = {key: dataset.get(key) for key in ("input_csv_path", "root_dir", "n_first_rows_to_read")}
            return blocks.Index.read(index | {"key": dataset.get("image_key")}, name, notes)
    raise ConfigError(f"inference_image_reader: `mode: {top.mode}` needs this block, which names the images.")


def _read_callbacks(request: Request, notes: Notes) -> None:
    for block in request.top.callbacks:
        name = peer_class(block) or ""
        if not name.endswith("PolygonizerCallback"):
            notes.ignored(class_of(block))
            continue
        notes.translated(name)
        request.polygonizer = {"method": "asm"} if name.startswith("ActiveSkeletons") else {}
        request.object_options = {key: block[key] for key in block.keys() & {"convert_output_to_world_coords"}}


def _read_polygonizer(request: Request, block: Any, notes: Notes) -> None:
    polygonizer = read_target(block, "polygonizer", blocks.POLYGONIZERS, "ASMPolygonizerProcessor", notes)
    if polygonizer.data_writer is not None:
        where, nearest = "polygonizer.data_writer", "VectorFileDataWriter"
        _add_output(request, read_target(polygonizer.data_writer, where, blocks.WRITERS, nearest, notes), notes)
    if polygonizer.method is None:
        request.polygonizer = {}
        if polygonizer.config:
            notes.ignored("polygonizer.config")
        return
    # The rest tunes the optimizer, and would make a long list.
    known = {key: value for key, value in polygonizer.config.items() if key in blocks.PolygonSettings.model_fields}
    others = sorted(polygonizer.config.keys() - known.keys() - {"_target_", "device"})
    settings = blocks.PolygonSettings.read(known, "polygonizer.config", notes)
    tolerance = min(settings.tolerance, default=None)
    if polygonizer.method == "asm" and tolerance == _RUINOUS_TOLERANCE:
        tolerance, others = None, [*others, f"tolerance of {_RUINOUS_TOLERANCE} px, which destroys outlines"]
    if others:
        notes.differs(f"{polygonizer.method} runs with its paper's settings, not the config's {', '.join(others)}.")
    options = {
        "method": polygonizer.method,
        "threshold": settings.data_level,
        "min_score": settings.seg_threshold,
        "tolerance": tolerance,
        "min_pixels": settings.min_area,
    }
    request.polygonizer = {key: value for key, value in options.items() if value is not None}


def _add_output(request: Request, output: Arguments, notes: Notes) -> None:
    if isinstance(output, blocks.OneRaster | blocks.ManyRasters):
        request.rasters = output
        notes.differs("a raster has one band of classes. inference_processor.output_probs_dir adds all probabilities.")
        return
    if isinstance(output, blocks.VectorFile):
        request.layer = _layer_path(output, notes)
        request.layer_for_each_image |= isinstance(output, blocks.VectorFileEach)
    elif isinstance(output, blocks.Table):
        request.table = output.address(output.table_name)
    request.polygonizer = request.polygonizer or {}
    notes.differs("polygons keep their holes, lie on the pixels' edges, and replace those of an earlier run.")


def _layer_path(file: blocks.VectorFile, notes: Notes) -> Path:
    """The name decides the format, and the driver does where the name has none."""
    path = file.output_file_path or file.output_file_folder / file.output_file_name
    by_driver = blocks.DRIVER_SUFFIXES.get(file.driver.lower())
    if path.suffix.lower() not in (*blocks.DRIVER_SUFFIXES.values(), ".json"):
        if by_driver is None:
            raise ConfigError(f"driver: {file.driver} is not supported. The nearest that we have is GPKG.")
        path = path.with_name(path.name + by_driver)
    elif "driver" in file.model_fields_set and by_driver != path.suffix.lower().replace(".json", ".geojson"):
        notes.differs(f"{path.name} has the format that its name says, not {file.driver}.")
    if path.suffix.lower().endswith("json"):
        notes.differs("GeoJSON is in longitude and latitude, as its standard asks. A .gpkg keeps the images' CRS.")
    return path
