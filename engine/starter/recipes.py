"""The settings that `mansard init` writes. All its hyperparameters are in this file."""

import math
from dataclasses import dataclass, field
from typing import Any

from engine.starter.findings import BUILDINGS, CLASSIFICATION, DETECTION, INSTANCES, LAND_COVER, Because, Findings
from engine.starter.hardware import GB, Hardware


@dataclass(frozen=True)
class Recipe:
    max_lr: float
    passes: int  # How often each pixel is seen, if the machine has the time.
    batch_size: int = 8
    encoder_lr: float | None = None
    weight_decay: float = 0.01
    warps: list[dict[str, Any]] = field(default_factory=list)  # After the flips.
    monitor: str | None = None  # What picks the best checkpoint, if not the loss.


@dataclass(frozen=True)
class Budget:
    encoder: str
    crop_size: int
    batch_factor: int
    passes_factor: int
    most_steps: int  # For each core, or each GPU.


def _kornia(name: str, **arguments: Any) -> dict[str, Any]:
    return {"_target_": f"kornia.augmentation.{name}", **arguments}


FLIPS = [_kornia("RandomHorizontalFlip"), _kornia("RandomVerticalFlip")]
QUARTER_TURN, ANY_TURN = _kornia("RandomRotation90", times=[1, 1]), _kornia("RandomRotation", degrees=90.0)
COLOUR = _kornia("ColorJitter", brightness=0.2, contrast=0.2, p=0.5)

RECIPES = {
    BUILDINGS: Recipe(max_lr=2e-3, passes=60, warps=[ANY_TURN]),
    LAND_COVER: Recipe(max_lr=2e-3, passes=30, warps=[QUARTER_TURN]),
    CLASSIFICATION: Recipe(max_lr=2e-3, passes=15, batch_size=32),
    DETECTION: Recipe(2e-3, 60, encoder_lr=7e-4, weight_decay=0.05, warps=[QUARTER_TURN], monitor="ap_50/val"),
    INSTANCES: Recipe(2e-3, 60, encoder_lr=7e-4, weight_decay=0.05, warps=[QUARTER_TURN], monitor="mask_ap_50/val"),
}
CPU = Budget("resnet18", crop_size=128, batch_factor=1, passes_factor=1, most_steps=750)
GPU = Budget("resnet34", crop_size=256, batch_factor=2, passes_factor=8, most_steps=20_000)

EPOCHS, FEWEST_STEPS, USEFUL_CORES = 20, 300, 16
RARE_SHARE, OVERSAMPLE = 0.01, 0.3
VALIDATION_SHARES = 0.05, 0.2  # The least is one block of a split by place.
LARGEST_CROP, SIDE_MULTIPLE = 512, 32
BYTES_AT_REST, BYTES_A_PIXEL = 2 * GB, 5000  # Generous, for a step of any of these networks.


def make_config(data: Findings, hardware: Hardware) -> dict[str, Any]:
    recipe, budget = RECIPES[data.task], GPU if hardware.gpus else CPU
    classifies = data.task == CLASSIFICATION
    crop = _crop_size(data, budget)
    sample_pixels = data.pixels / data.count if classifies else crop.value**2
    batch = _batch_size(recipe.batch_size * budget.batch_factor, sample_pixels, hardware.memory)
    if classifies:  # A few pictures still make several steps.
        batch = min(batch, max(data.count // 8, 2))

    step_samples = batch * max(hardware.gpus, 1)
    wanted = recipe.passes * budget.passes_factor * data.pixels / sample_pixels / step_samples
    most = budget.most_steps * (1 if hardware.gpus else min(hardware.cores, USEFUL_CORES))
    steps = min(max(wanted, FEWEST_STEPS), most)
    epoch_samples = data.count if classifies else math.ceil(steps / EPOCHS) * step_samples
    epochs = max(round(steps * step_samples / epoch_samples), 1)
    advice = "as many as suit this machine: more would help" if wanted > most else "enough for this much data"

    dataset = dict(data.dataset)
    if not classifies:
        dataset |= {"crop_size": crop, "samples_per_epoch": Because(epoch_samples, "random crops")}
        if min(data.shares.values(), default=1) < RARE_SHARE:
            dataset["oversample"] = Because(OVERSAMPLE, "this share of the crops seeks out each class, as one is rare")
    # Colour changes suit photographs. Other bands are measurements.
    colour = [COLOUR] * (len(data.imagery.band_names) == 3 and data.task != LAND_COVER)
    dataset["gpu_augmentation_list"] = [*FLIPS, *recipe.warps, *colour]
    crops = {} if classifies else {"crop_size": crop.value}

    hyperparameters: dict[str, Any] = {"batch_size": batch}
    hyperparameters |= {"encoder_lr": recipe.encoder_lr} if recipe.encoder_lr else {}
    trainer = {
        "max_epochs": Because(epochs, f"about {round(steps, -2):,.0f} steps, {advice}"),
        "gradient_clip_val": 1.0,
    }
    trainer["precision"] = Because("auto", "bf16 where the processor has it")
    seed = None
    if "val_dataset" not in data.held_out:
        # Validating should cost less than the epoch that it follows.
        affordable = epoch_samples * sample_pixels / data.pixels
        share = round(min(max(affordable, VALIDATION_SHARES[0]), VALIDATION_SHARES[1]), 2)
        kind = "of each class" if classifies else "of the ground, in blocks that training never sees"
        hyperparameters["validation_split"] = Because(share, kind)
        seed = data.fairest_seed and data.fairest_seed(share)
        if share > 2 * affordable:
            trainer["limit_val_batches"] = Because(2 * epoch_samples // step_samples, "all would take too long")

    schedule = {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": recipe.max_lr, "pct_start": 0.1}
    config = {
        "seed": seed and Because(seed, "this one gives training and validation a fair part of each class"),
        "model": _model(data, budget.encoder),
        "train_dataset": dataset,
        **{key: block | crops for key, block in data.held_out.items()},
        "loss": _loss(data),
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": recipe.max_lr, "weight_decay": recipe.weight_decay},
        "scheduler_list": [{"scheduler": schedule}],
        "hyperparameters": hyperparameters,
        "trainer": trainer,
        "callbacks": recipe.monitor and [{"_target_": "callbacks.ModelCheckpoint", "monitor": recipe.monitor}],
    }
    return {key: block for key, block in config.items() if block}


def _model(data: Findings, encoder: str) -> dict[str, Any]:
    pretrained = Because(True, "downloaded on the first run")
    if data.task == CLASSIFICATION:
        return {"_target_": "timm.create_model", "model_name": encoder, "pretrained": pretrained}
    if data.task in (DETECTION, INSTANCES):
        name = "models.FasterRCNN" if data.task == DETECTION else "models.MaskRCNN"
        block = {"_target_": name, "backbone": encoder, "pretrained": pretrained}
        if data.object_side < 48:
            block["strides"] = Because([4, 8, 16], "small objects need no deeper level")
        light = {"channels": 64, "box_batch_size_per_image": 48, "rpn_post_nms_top_n_train": 100}
        return block | (light if encoder == CPU.encoder else {})
    network = {
        "_target_": "segmentation_models_pytorch.Unet",
        "encoder_name": f"tu-{encoder}",
        "encoder_weights": pretrained,
    }
    return {"_target_": "models.FrameFieldModel", "segmentation_model": network} if data.task == BUILDINGS else network


def _loss(data: Findings) -> Because | None:
    if data.task != LAND_COVER or len(data.shares) <= 2:
        return None
    block = {"_target_": "torch.nn.CrossEntropyLoss", "ignore_index": 255, "weight": "auto"}
    return Because(block, "rare classes count for more")


def _crop_size(data: Findings, budget: Budget) -> Because:
    wanted = min(max(budget.crop_size, 3 * data.object_side), LARGEST_CROP)
    # Where there is little ground, crops must still differ from one another.
    room = min(data.side + 2, math.sqrt(data.pixels) / 2)
    size = max(int(min(wanted, room) // SIDE_MULTIPLE), 1) * SIDE_MULTIPLE
    return Because(size, "pixels, and so few because the scenes are small" if room < wanted else "pixels")


def _batch_size(wanted: int, sample_pixels: float, memory: int) -> int:
    fitting = int((memory - BYTES_AT_REST) / BYTES_A_PIXEL / sample_pixels)
    return max(min(wanted, fitting), 2)  # BatchNorm needs two.
