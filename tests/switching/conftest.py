import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from engine.config import load_config

PEER = "pytorch_segmentation_models_trainer"
SHORT = {
    "DATA": f"{PEER}.dataset_loader.dataset",
    "LOSS": f"{PEER}.custom_losses.base_loss",
    "HOOK": f"{PEER}.custom_callbacks.training_callbacks",
    "PEER": PEER,
    "PL": "pytorch_lightning",
    "SMP": "segmentation_models_pytorch",
    "ALB": "albumentations",
}
UNET = """{_target_: SMP.Unet, encoder_name: tu-test_resnet, encoder_weights: null, encoder_depth: 3,
  decoder_channels: [4, 4, 4]}"""
FIELD = "PEER.model_loader.frame_field_model"
BASES = {
    "roofs": f"""
model: {UNET}
train_dataset: {{_target_: DATA.SegmentationDataset, input_csv_path: data/roofs.csv, root_dir: data}}
""",
    "cover": f"""
model: {UNET}
train_dataset: {{_target_: DATA.SegmentationDataset, input_csv_path: data/cover.csv, root_dir: data, n_classes: 3}}
""",
    "field": f"""
pl_model: {{_target_: {FIELD}.FrameFieldSegmentationPLModel}}
model: {{_target_: {FIELD}.FrameFieldModel, segmentation_model: {UNET}}}
train_dataset: {{_target_: DATA.FrameFieldSegmentationDataset, input_csv_path: data/roofs.csv, root_dir: data}}
""",
}


def spelt_out(text):
    return re.sub(rf"\b({'|'.join(SHORT)})\.", lambda match: f"{SHORT[match[1]]}.", text)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in the working folder, completed with the blocks of a base that it lacks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def write(text="", base="roofs", name="old.yaml"):
        rest = yaml.safe_load(spelt_out(BASES[base])) if base else {}
        rest = {key: block for key, block in rest.items() if not re.search(f"^{key}:", text, re.MULTILINE)}
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{spelt_out(text)}\n{yaml.safe_dump(rest) if rest else ''}")
        return name

    return write


@pytest.fixture
def load(write):
    return lambda text="", *overrides, base="roofs": load_config(write(text, base), overrides)


@pytest.fixture
def tiles(write):
    """Four tiles, each with a triangular roof, indexed in the peer's ways."""
    folder = Path("data")
    folder.mkdir()
    rows, columns = np.mgrid[:32, :32]
    roof = (rows >= 4) & (columns >= 6) & (rows + columns < 30)
    Image.fromarray(roof.astype(np.uint8) * 255).save(folder / "roof.png")
    Image.fromarray((roof + 2 * (rows > 26)).astype(np.uint8)).save(folder / "cover.png")
    (folder / "boxes.json").write_text(json.dumps([{"class": 1, "bbox": [6, 4, 20, 20]}]))
    (folder / "ring.json").write_text(json.dumps({"polygon": [[6, 4], [26, 4], [6, 24]]}))
    for number in range(4):
        pixels = np.random.default_rng(number).integers(0, 128, (32, 32, 4)) + 100 * roof[..., None]
        Image.fromarray(pixels[..., :3].astype(np.uint8)).save(folder / f"{number}.png")
    outline = '"POLYGON ((6 4, 26 4, 6 24, 6 4))"'
    indices = {
        "roofs": ("image,polygon_mask", "{0}.png,roof.png"),
        "cover": ("image,mask", "{0}.png,cover.png"),
        "boxes": ("image,bounding_boxes", "{0}.png,boxes.json"),
        "rings": ("image,mask,original_image_path,original_polygon_wkt", "{0}.png,ring.json,/old/{0}.png," + outline),
    }
    for name, (header, row) in indices.items():
        (folder / f"{name}.csv").write_text("\n".join([header, *map(row.format, range(4))]))
    return folder
