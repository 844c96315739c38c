callbacks:
  - {_target_: custom_handler.StopWhenAreaIsRight, tolerance: 0.05, epochs: 2}

model:
  _target_: segmentation_models_pytorch.Unet
  encoder_name: tu-test_resnet
  encoder_weights: null
  encoder_depth: 3
  decoder_channels: [32, 16, 8]
  classes: 1
train_dataset:
  _target_: imagery.SceneDataset
  images: town/train.tif
  labels: town/buildings.gpkg
  crop_size: 64
  samples_per_epoch: 400
val_dataset: {_target_: imagery.SceneDataset, images: town/val.tif, labels: town/buildings.gpkg, crop_size: 64}
optimizer: {_target_: torch.optim.AdamW, lr: 3e-3}
hyperparameters: {batch_size: 8}
trainer: {max_epochs: 10}
