# A class for each pixel of a satellite image.
data: ${oc.env:MANSARD_DATA,../shared/data}
output_dir: runs/land-cover-recipe

# At 10 m a pixel, this decoder does as well as a U-Net in about half the time.
model: {_target_: segmentation_models_pytorch.Segformer, encoder_name: tu-resnet18, encoder_weights: true}

train_dataset:
  _target_: imagery.SceneDataset
  images: ${data}/korea/train/images
  labels: ${data}/korea/train/labels
  classes: {10: building, 30: road, 50: cropland, 70: forest, 100: other}
  crop_size: 128
  samples_per_epoch: 800
  gpu_augmentation_list:
    - {_target_: kornia.augmentation.RandomHorizontalFlip} # No turns: the sun stands south in every image.

val_dataset:
  _target_: imagery.SceneDataset
  images: ${data}/korea/val/images
  labels: ${data}/korea/val/labels
  crop_size: 512
  data_loader: {batch_size: 1}

# The default loss is cross-entropy with Dice. If a class's share_<class>/train falls to 0, weigh the classes:
# loss: {_target_: torch.nn.CrossEntropyLoss, weight: auto}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-3}
scheduler_list:
  - scheduler: {_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 2e-3, pct_start: 0.1}
hyperparameters: {batch_size: 8}
trainer: {max_epochs: 10}
callbacks:
  - {_target_: callbacks.ModelCheckpoint, monitor: iou/val, mode: max}
