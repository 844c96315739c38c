"""The one place that knows how pytorch-segmentation-models-trainer, Lightning and Hydra spell things."""
