task: {_target_: custom_task.BuiltShare}

model: {_target_: timm.create_model, model_name: test_resnet, num_classes: 1}
train_dataset:
  _target_: imagery.SceneDataset
  images: town/train.tif
  labels: town/buildings.gpkg
  crop_size: 64
  samples_per_epoch: 400
val_dataset: {_target_: imagery.SceneDataset, images: town/val.tif, labels: town/buildings.gpkg, crop_size: 64}
optimizer: {_target_: torch.optim.AdamW, lr: 3e-3}
hyperparameters: {batch_size: 8}
trainer: {max_epochs: 4}
