# A box around each building.
data: ${oc.env:MANSARD_DATA,../shared/data}
seed: 0
output_dir: runs/detection

model:
  _target_: models.FasterRCNN # or RetinaNet, FCOS, or one of torchvision.models.detection
  backbone: resnet18 # any timm network
  strides: [4, 8, 16] # Houses need no deeper level.
  channels: 64
  box_batch_size_per_image: 48
  rpn_pre_nms_top_n_train: 150
  rpn_post_nms_top_n_train: 100

train_dataset:
  _target_: imagery.SceneDataset
  images: ${data}/banepa/train.tif
  labels: ${data}/banepa/buildings.geojson # class_field names an attribute that holds the classes
  classes: [building]
  crop_size: 128
  samples_per_epoch: 1600
  gpu_augmentation_list:
    - {_target_: kornia.augmentation.RandomHorizontalFlip, p: 0.5}
    - {_target_: kornia.augmentation.RandomVerticalFlip, p: 0.5}
    - {_target_: kornia.augmentation.RandomRotation90, times: [1, 1], p: 0.5}
    - {_target_: kornia.augmentation.RandomAffine, degrees: 45.0, scale: [0.9, 1.25], p: 0.5}
    - {_target_: kornia.augmentation.ColorJitter, brightness: 0.2, contrast: 0.2, p: 0.5}

val_dataset:
  _target_: imagery.SceneDataset
  images: ${data}/banepa/val.tif
  labels: ${data}/banepa/buildings.geojson
  crop_size: 512 # Large, because a window's border cuts an object in two.
  data_loader: {batch_size: 1}

optimizer: {_target_: torch.optim.AdamW, lr: 2e-3, weight_decay: 0.05}
scheduler_list:
  - scheduler: {_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 2e-3, pct_start: 0.1}
    interval: step
hyperparameters: {batch_size: 8, encoder_lr: 7e-4, no_decay_on_norms_and_biases: true}
trainer: {max_epochs: 5, gradient_clip_val: 2.0, num_sanity_val_steps: 0}
callbacks:
  - {_target_: callbacks.ModelCheckpoint, monitor: ap_50/val, mode: max}
  - {_target_: callbacks.ObjectDetectionResultCallback, n_samples: 2}
