"""The generated town and the tiny frame-field model that the reliability scripts train."""

from pathlib import Path

from omegaconf import OmegaConf

import imagery

CONFIG = """
model:
  _target_: models.FrameFieldModel
  segmentation_model:
    {_target_: segmentation_models_pytorch.Unet, encoder_name: tu-test_resnet, encoder_weights: null,
     encoder_depth: 3, decoder_channels: [8, 8, 8]}
train_dataset:
  {_target_: imagery.SceneDataset, images: train.tif, labels: buildings.gpkg, crop_size: 32,
   data_loader: {num_workers: 1}}
val_dataset: {_target_: imagery.SceneDataset, images: val.tif, labels: buildings.gpkg, crop_size: 64}
hyperparameters: {batch_size: 4}
"""


def write_tiny_run(folder: Path, additions: str) -> None:
    """Write the town, and a cfg.yaml with the script's own YAML merged in."""
    imagery.write_town(folder, width=192, train_height=128, val_height=64)
    OmegaConf.save(OmegaConf.merge(OmegaConf.create(CONFIG), OmegaConf.create(additions)), folder / "cfg.yaml")
