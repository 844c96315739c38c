"""For a target of the peer or Lightning that has no translation, the nearest thing that we have."""

import difflib
import re

import callbacks
from engine.config.peer.blocks import Block, class_of, target_of
from engine.config.peer.datasets import DATASETS
from engine.config.peer.handlers import LIGHTNING
from engine.config.peer.notes import PACKAGE, unsupported
from engine.config.peer.objective import LOSSES
from engine.config.targets import blocks_in

# The first pattern that is found in "<key> <class name>" wins.
_NEAREST = {
    r"^(callbacks|logger).*Logger": "callbacks.MLFlowLogger, TensorBoardLogger or CSVLogger",
    r"^callbacks.*(Averag|EMA)": "callbacks.EMACallback",
    r"^callbacks.*Accumulation": "trainer.accumulate_grad_batches",
    r"^callbacks.*(Finetun|Freez|Warmup)": "callbacks.WarmupCallback",
    r"^callbacks.*Timer": "trainer.max_time",
    r"^callbacks.*Checkpoint": "callbacks.ModelCheckpoint",
    r"^callbacks.*Stop": "callbacks.EarlyStopping",
    r"^callbacks.*Polygonizer": "callbacks.FrameFieldPolygonizerCallback",
    r"^callbacks.*(Result|Image|Visual|Plot)": "callbacks.ImageSegmentationResultCallback",
    r"^callbacks.*(Confusion|Report|Metric)": "callbacks.ConfusionMatrixCallback",
    r"^(callbacks|logger)": "a handler of your own, derived from engine.Handler",
    r"^loss.*Focal": "losses.FocalLoss",
    r"^loss": "losses.SegLoss (cross-entropy, Dice and focal Tversky), or any loss of torch or smp",
    r"^metrics": "any metric of torchmetrics, and callbacks.PolygonScores for polygons",
    r"^optimizer": "torch.optim.AdamW, with hyperparameters.centralize_gradients",
    r"^scheduler": "a scheduler of torch.optim.lr_scheduler, with hyperparameters.warmup_epochs",
    r"augmentation_list": "a transform of albumentations or kornia",
    r"_dataset.*(Coco|COCO)": "imagery.CocoDataset",
    r"_dataset.*(Crop|Patch|Raster|Window|Tiled|Folder)": "imagery.SceneDataset, which crops whole scenes",
    r"_dataset": "imagery.SegmentationDataset for an index of tiles, or imagery.SceneDataset for scenes",
    r"^model.*(Detect|RCNN)": "models.FasterRCNN",
    r"^model.*Poly": "models.ModPolyMapper",
    r"^model.*HRNet": "an smp model with a timm encoder, such as encoder_name: tu-hrnet_w18",
    r"^model": "a model of segmentation_models_pytorch, alone or inside models.FrameFieldModel",
    r"": "a class of your own",
}


def refuse_the_rest(tree: Block) -> None:
    for block, where in blocks_in(tree, ""):
        if (target := target_of(block)).startswith((PACKAGE, *LIGHTNING)):
            raise unsupported(where, target, _nearest(where, class_of(block)))


def _nearest(where: str, name: str) -> str:
    packages = {"callbacks": dir(callbacks), "losses": LOSSES, "imagery": DATASETS, "models": ["FrameFieldModel"]}
    known = {each: f"{package}.{each}" for package, names in packages.items() for each in names}
    misspelt = [known[each] for each in difflib.get_close_matches(name, known, n=1, cutoff=0.9)]
    return (misspelt or [ours for pattern, ours in _NEAREST.items() if re.search(pattern, f"{where} {name}")])[0]
