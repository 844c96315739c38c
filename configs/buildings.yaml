# Building outlines, from a scene and a vector file.
data: ${oc.env:MANSARD_DATA,../shared/data}
output_dir: runs/buildings-recipe

model: # Its default loss has the frame-field terms.
  _target_: models.FrameFieldModel
  segmentation_model: {_target_: segmentation_models_pytorch.Unet, encoder_name: tu-resnet18, encoder_weights: true}

train_dataset:
  _target_: imagery.SceneDataset
  images: ${data}/banepa/train.tif
  labels: ${data}/banepa/buildings.geojson
  crop_size: 128 # A few houses wide.
  samples_per_epoch: 400
  gpu_augmentation_list:
    - {_target_: kornia.augmentation.RandomHorizontalFlip}
    - {_target_: kornia.augmentation.RandomVerticalFlip}
    - {_target_: kornia.augmentation.RandomRotation, degrees: 90.0} # Walls run at every angle.
    - {_target_: kornia.augmentation.ColorJitter, brightness: 0.2, contrast: 0.2, p: 0.5}

val_dataset:
  _target_: imagery.SceneDataset
  images: ${data}/banepa/val.tif
  labels: ${train_dataset.labels}
  crop_size: 256

optimizer: {_target_: torch.optim.AdamW, lr: 1e-3}
scheduler_list:
  - scheduler: {_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 2e-3, pct_start: 0.1}
hyperparameters: {batch_size: 8}
trainer: {max_epochs: 20, gradient_clip_val: 1.0}
callbacks:
  - {_target_: callbacks.PolygonScores} # Logs quality/val, the score of the outlines themselves.
