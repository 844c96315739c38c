# One class for each small picture, from a folder for each class.
data: ${oc.env:MANSARD_DATA,../shared/data}
output_dir: runs/classification-recipe

model: {_target_: timm.create_model, model_name: resnet18, pretrained: true}

train_dataset:
  _target_: imagery.ClassFolders
  root_dir: ${data}/eurosat/train
  gpu_augmentation_list:
    - {_target_: kornia.augmentation.RandomHorizontalFlip}
    - {_target_: kornia.augmentation.RandomVerticalFlip}
val_dataset: {_target_: imagery.ClassFolders, root_dir: "${data}/eurosat/val"}
test_dataset: {_target_: imagery.ClassFolders, root_dir: "${data}/eurosat/test"}

optimizer: {_target_: torch.optim.AdamW, lr: 2e-3}
scheduler_list:
  - scheduler: {_target_: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: 24}
hyperparameters: {batch_size: 32, warmup_epochs: 1}
trainer: {max_epochs: 24}
callbacks:
  - {_target_: callbacks.WarmupCallback, warmup_epochs: 1} # The new head learns first.
  - {_target_: callbacks.EMACallback, decay: 0.98} # Evens out the noise of so few pictures.
