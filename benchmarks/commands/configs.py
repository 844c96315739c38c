"""The configs that are timed. Their networks are tiny, so that the time is Mansard's own."""

from pathlib import Path
from typing import Any

import yaml

UNET = {"_target_": "segmentation_models_pytorch.Unet", "encoder_name": "tu-resnet18", "encoder_weights": None}
TINY_UNET = UNET | {"encoder_name": "tu-test_resnet", "encoder_depth": 2, "decoder_channels": [8, 8]}
FRAME_FIELD = {"_target_": "models.FrameFieldModel", "segmentation_model": TINY_UNET}
DETECTOR = {"_target_": "models.FasterRCNN", "backbone": "test_resnet", "pretrained": False, "strides": [4, 8]}
DETECTOR |= {"channels": 16, "box_batch_size_per_image": 32, "rpn_post_nms_top_n_train": 50}
CLASSIFIER = {"_target_": "timm.create_model", "model_name": "test_resnet", "pretrained": False, "num_classes": 2}


def per_pixel(bands: int) -> dict[str, Any]:
    return {"_target_": "torch.nn.Conv2d", "in_channels": bands, "out_channels": 1, "kernel_size": 1}


def scenes(images: str, labels: str = "labels.gpkg", **settings: Any) -> dict[str, Any]:
    return {"_target_": "imagery.SceneDataset", "images": images, "labels": labels, **settings}


def crops(images: str, labels: str = "labels.gpkg", steps: int = 100) -> dict[str, Any]:
    return scenes(images, labels, crop_size=64, samples_per_epoch=4 * steps)


def run(model: dict[str, Any], data: dict[str, Any], lr: float = 0.01, **more: Any) -> dict[str, Any]:
    return {
        "model": model,
        "train_dataset": data,
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": lr},
        "hyperparameters": {"batch_size": 4},
        "trainer": {"max_epochs": 1, "accelerator": "cpu"},
        **more,
    }


CONFIGS = {
    "pixels": run(per_pixel(3), crops("scene.tif"), lr=0.3),
    "bands": run(per_pixel(14), crops("bands.tif"), lr=0.3),
    "tiles": run(TINY_UNET, crops("tiles/images", "tiles/masks")),
    "frame-field": run(FRAME_FIELD, crops("scene.tif", steps=150)),
    "validation": run(
        FRAME_FIELD, crops("patch.tif", steps=1) | {"allow_overlap": True}, val_dataset=scenes("patch.tif")
    ),
    "checkpoints": run(UNET, crops("../x1/patch.tif", "../x1/labels.gpkg", steps=1)),
    "detection": run(DETECTOR, crops("patch.tif") | {"classes": ["building"]}, lr=0.003),
    "classification": run(CLASSIFIER, {"_target_": "imagery.ClassFolders", "root_dir": "pictures"}),
}
CONFIGS["peer"] = {
    "model": UNET,
    "loss": {"_target_": "torch.nn.BCEWithLogitsLoss"},
    "optimizer": {"_target_": "torch.optim.Adam", "lr": 0.001},
    "hyperparameters": {"batch_size": 4, "epochs": 1},
    "pl_trainer": {"max_epochs": 1},
    "train_dataset": {
        "_target_": "pytorch_segmentation_models_trainer.dataset_loader.dataset.SegmentationDataset",
        "input_csv_path": "index.csv",
    },
}
CONFIGS["classification"]["trainer"]["max_steps"] = 1


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, config in CONFIGS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config), "utf-8")
    (folder / "broken.yaml").write_text("model: {_target_: torch.nn.Conv2d\n", "utf-8")
