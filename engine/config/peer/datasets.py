"""The peer's datasets."""

from collections.abc import Iterator
from typing import Any

from engine.config.peer.blocks import Block, block_at, discard, discard_usual, retarget, section, target_of
from engine.config.peer.networks import draws_polygons
from engine.config.peer.notes import Notes, peer_class
from engine.errors import ConfigError

DATASETS = (
    "SegmentationDataset",
    "FrameFieldSegmentationDataset",
    "ObjectDetectionDataset",
    "InstanceSegmentationDataset",
    "PolygonRNNDataset",
)
_OBJECTS_PER_BATCH = 32
_COLUMNS = {f"{name}_mask_key": f"{name}_mask" for name in ("boundary", "vertex", "crossfield", "distance", "size")}
_COLUMNS |= {"bounding_box_key": "bounding_boxes"}
_USUAL: dict[str, tuple[Any, str]] = {key: (name, f"a column named {name}") for key, name in _COLUMNS.items()} | {
    "multi_band_mask": (False, "a one-band polygon_mask, from which the other targets are worked out"),
    "bbox_format": ("xywh", "boxes saved as x, y, width and height"),
    "return_mask": (True, "ObjectDetectionDataset"),
    "return_keypoints": (False, "boxes and masks alone"),
}
# We read these from the files, or do without them.
_NEEDLESS = """
    bbox_output_format image_dtype image_height image_width keypoint_key min_col_key min_row_key original_image_path_key
    original_polygon_key reset_augmentation_function scale_h_key scale_w_key
""".split()  # noqa: SIM905


def translate_datasets(tree: Block, notes: Notes) -> None:
    _batch_sizes(tree, notes)
    for where, dataset in _datasets(tree):
        if "object_detection" in dataset or "polygon_rnn" in dataset:
            _join_children(dataset, where, tree, notes)
        elif (name := peer_class(dataset)) in DATASETS:
            retarget(dataset, f"imagery.{name}", notes)
            if name == "PolygonRNNDataset":
                _move_to_model(dataset, where, tree, notes)
        else:
            continue
        dataset.pop("use_rasterio", None)
        discard(dataset, _NEEDLESS, where, notes)
        discard_usual(dataset, _USUAL, where, notes)
        for key in [key for key, value in dataset.items() if value is None]:
            del dataset[key]


def _datasets(tree: Block) -> Iterator[tuple[str, Block]]:
    for key in "train_dataset", "val_dataset", "test_dataset":
        yield key, block_at(tree, key)
    if not target_of(tests := block_at(tree, "test_dataset")):
        yield from ((f"test_dataset.{region}", block_at(tests, region)) for region in tests)


def _batch_sizes(tree: Block, notes: Notes) -> None:
    options, model = block_at(tree, "hyperparameters"), block_at(tree, "model")
    if not draws_polygons(model):
        return
    if images := options.pop("object_detection_batch_size", None):
        options["batch_size"] = images
        notes.translated("object_detection_batch_size")
    if objects := options.pop("polygon_rnn_batch_size", None):
        model.setdefault("objects_per_batch", objects)
        notes.translated("polygon_rnn_batch_size")
    # There a sample is one object, and all of a batch are learnt from.
    crops = options.get("batch_size") if peer_class(tree.get("train_dataset")) == "PolygonRNNDataset" else None
    if isinstance(crops, int) and crops > _OBJECTS_PER_BATCH:
        model.setdefault("objects_per_batch", crops)


def _move_to_model(dataset: Block, where: str, tree: Block, notes: Notes) -> None:
    """Our datasets give polygons, and the model turns them into sequences on its grid."""
    for old, new in {"sequence_length": "max_vertices", "grid_size": "grid_size"}.items():
        if where.startswith("train_dataset") and dataset.get(old) and draws_polygons(tree.get("model")):
            section(tree, "model").setdefault(new, dataset[old])
        dataset.pop(old, None)
    discard(dataset, ["dataset_type"], where, notes)


def _join_children(dataset: Block, where: str, tree: Block, notes: Notes) -> None:
    """The detector's tiles, with the outlines that the index of crops has for them."""
    tiles, crops = block_at(dataset, "object_detection"), block_at(dataset, "polygon_rnn")
    for name, child in ("object_detection", tiles), ("polygon_rnn", crops):
        if not child.get("input_csv_path"):
            raise ConfigError(f"{where}.{name}.input_csv_path: this key is required.")
        del dataset[name]
    notes.translated("object_detection and polygon_rnn")
    notes.differs("polygons are learnt on the detector's tiles, with their augmentation, and not on separate crops.")
    _move_to_model(crops, f"{where}.polygon_rnn", tree, notes)
    outlines = {"outlines_csv_path": crops.pop("input_csv_path"), "outlines_root_dir": crops.pop("root_dir", None)}
    discard(crops, [key for key in crops if key != "_target_"], f"{where}.polygon_rnn", notes)
    dataset |= tiles | {"_target_": "imagery.OutlinedBoxesDataset", **outlines}
