"""The one place that knows how pytorch-segmentation-models-trainer, Lightning and Hydra spell things."""

from engine.config.peer.training import translate as translate
