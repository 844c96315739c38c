"""What is timed. A command runs among the files of inputs.py, and writes to `{out}`. `{scale}` is 1 or 10."""

from typing import NamedTuple


class Case(NamedTuple):
    title: str
    input: str  # At the usual size, and after the arrow at ten times that.
    command: str
    status: int = 0
    empty_caches: tuple[str, ...] = ()  # The variables that name their folders.

    @property
    def grows(self) -> bool:
        return "→" in self.input


def train(config: str, *settings: str) -> str:
    return f"train ../configs/{config}.yaml output_dir={{out}} {' '.join(settings)}"


SCENE, LABELS, TILES = "6,325 → 20,000 px", "20,000 → 200,000 polygons", "1,000 → 10,000 tiles of 128 px"
SMALL_SCENE, PATCH = "2,000 → 6,325 px", "1,024 → 3,238 px"
ONE_STEP = "trainer.max_steps=1"

CASES = {
    "help": Case("`train --help`", "", "train --help"),
    "error-yaml": Case("`train`: a YAML error", "", train("broken"), status=2),
    "error-key": Case("`train`: an unknown key", "", train("frame-field", "trainer.max_epoch=1"), status=2),
    "train-scene": Case("`train`, one step", f"{SCENE}, {LABELS}", train("frame-field", ONE_STEP)),
    "train-tiles": Case("`train`, one step", TILES, train("tiles", ONE_STEP)),
    "train-bands": Case("`train`, one step", f"14 bands in strips, {SMALL_SCENE}", train("bands", ONE_STEP)),
    "train-check": Case("`train --check`", f"14 bands in strips, {SMALL_SCENE}", train("bands", "--check")),
    "train-validation": Case("`train`, one validation", PATCH, train("validation", ONE_STEP)),
    "train-checkpoints": Case(
        "`train`, saving a U-Net on ResNet-18", "1 → 10 times", train("checkpoints", "trainer.max_epochs={scale}")
    ),
    "predict-scene": Case(
        "`predict`: a mask and its polygons",
        f"JPEG blocks, {SCENE}",
        "predict ../models/pixels.onnx scene.tif -o {out}",
    ),
    "predict-jpeg": Case(
        "`predict`: frame field and polygons",
        f"A .jpg, {SMALL_SCENE}",
        "predict ../models/frame-field.onnx photo.jpg -o {out}",
    ),
    "predict-bands": Case(
        "`predict`: a mask",
        f"14 bands in strips, {SMALL_SCENE}",
        "predict ../models/bands.onnx bands.tif --no-polygons -o {out}",
    ),
    "predict-sheets": Case("`predict`: one mosaic", TILES, "predict ../models/pixels.onnx tiles/images -o {out}"),
    "predict-separate": Case(
        "`predict --separate`",
        "100 → 1,000 tiles",
        "predict ../models/pixels.onnx tiles/images/*0.tif --separate -o {out}",
    ),
    "predict-objects": Case("`predict`: Faster R-CNN", PATCH, "predict ../models/detection.ckpt patch.tif -o {out}"),
    "predict-pictures": Case(
        "`predict`: a classifier", "1,000 → 10,000 JPEGs", "predict ../models/classification.onnx pictures -o {out}"
    ),
    "predict-first": Case(
        "`predict`: a new checkpoint",
        "1,024 px",
        "predict ../models/frame-field.ckpt patch.tif -o {out}",
        empty_caches=("XDG_CACHE_HOME",),
    ),
    "polygonize": Case("`polygonize`", f"Seven bands, {SCENE}", "polygonize maps.tif -o {out}/found.gpkg"),
    "polygonize-first": Case(
        "`polygonize`, compiling its loops",
        "1,024 px",
        "polygonize patch.tif --band 1 -o {out}/found.gpkg",
        empty_caches=("NUMBA_CACHE_DIR",),
    ),
    "evaluate-polygons": Case("`evaluate`", LABELS, "evaluate labels.gpkg found.gpkg"),
    "evaluate-raster": Case("`evaluate`", f"Two rasters, {SCENE}", "evaluate mask.tif found.tif"),
    "evaluate-mixed": Case("`evaluate`", f"A raster against {LABELS}", "evaluate labels.gpkg found.tif"),
    "prepare": Case("`prepare`, all masks", SMALL_SCENE, "prepare small.tif labels.gpkg -o {out}"),
    "prepare-tiles": Case(
        "`prepare --no-tiling`, one mask",
        "100 → 1,000 tiles",
        "prepare tiles/images/*0.tif labels.gpkg --no-tiling --masks polygon -o {out}",
    ),
    "init-scene": Case("`init`", f"{SCENE}, {LABELS}", "init scene.tif labels.gpkg -o {out}/config.yaml"),
    "init-tiles": Case("`init`", TILES, "init tiles/images tiles/masks -o {out}/config.yaml"),
    "convert": Case("`convert`", "", "convert ../configs/peer.yaml"),
    "export": Case("`export`", "A U-Net on ResNet-18", "export ../models/checkpoints.ckpt -o {out}/model.onnx"),
}

# These fill numba's cache.
WARM_UP = [
    Case("", "", "predict ../models/frame-field.onnx patch.tif -o {out}"),
    Case("", "", "evaluate ../town/buildings.gpkg ../town/buildings.gpkg"),
]
