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
    most_steps: int  # On a CPU, for each core.


def _kornia(name: str, **arguments: Any) -> dict[str, Any]:
    return {"_target_": f"kornia.augmentation.{name}", **arguments}


FLIPS = [_kornia("RandomHorizontalFlip"), _kornia("RandomVerticalFlip")]
QUARTER_TURN, ANY_TURN = _kornia("RandomRotation90", times=[1, 1]), _kornia("RandomRotation", degrees=90.0)
COLOUR = _kornia("ColorJitter", brightness=0.2, contrast=0.2, p=0.5)

RECIPES = {
    BUILDINGS: Recipe(max_lr=2e-3, passes=60, warps=[ANY_TURN]),
    LAND_COVER: Recipe(max_lr=2e-3, passes=30, warps=[QUARTER_TURN], monitor="iou/val"),
    CLASSIFICATION: Recipe(max_lr=2e-3, passes=15, batch_size=32),
    DETECTION: Recipe(2e-3, 60, encoder_lr=7e-4, weight_decay=0.05, warps=[QUARTER_TURN], monitor="ap_50/val"),
    INSTANCES: Recipe(2e-3, 60, encoder_lr=7e-4, weight_decay=0.05, warps=[QUARTER_TURN], monitor="mask_ap_50/val"),
}
CPU = Budget("resnet18", crop_size=128, batch_factor=1, passes_factor=1, most_steps=750)
GPU = Budget("resnet34", crop_size=256, batch_factor=2, passes_factor=8, most_steps=20_000)
LIGHT_DETECTOR = {
    "channels": 64,
    "box_batch_size_per_image": 48,
    "rpn_pre_nms_top_n_train": 150,
    "rpn_post_nms_top_n_train": 100,
}

EPOCHS, FEWEST_STEPS, USEFUL_CORES = 20, 300, 16
RARE_SHARE, OVERSAMPLE = 0.01, 0.3
VALIDATION_SHARES = 0.05, 0.2  # The least is one block of a split by place.
LARGEST_CROP, SIDE_MULTIPLE = 512, 32
BYTES_AT_REST, BYTES_A_PIXEL = 2 * GB, 5000  # Generous, for a step of any of these networks.


@dataclass(frozen=True)
class Sizes:
    crop: Because | None  # A classifier takes whole pictures.
    batch: int
    epochs: Because
    epoch_steps: int
    epoch_samples: int
    epoch_share: float  # Of the labelled pixels.


def make_config(data: Findings, hardware: Hardware) -> dict[str, Any]:
    recipe, budget = RECIPES[data.task], GPU if hardware.gpus else CPU
    sizes = _sizes(data, hardware, recipe, budget)
    hyperparameters: dict[str, Any] = {"batch_size": sizes.batch}
    hyperparameters |= {"encoder_lr": recipe.encoder_lr} if recipe.encoder_lr else {}
    precision = Because("auto", "bf16 where the processor has it")
    trainer = {"max_epochs": sizes.epochs, "gradient_clip_val": 1.0, "precision": precision}
    if data.task in (DETECTION, INSTANCES):
        slow = "a barely trained detector finds thousands of objects, which are slow to score"
        trainer |= {"num_sanity_val_steps": 0, "check_val_every_n_epoch": Because(EPOCHS // 4, slow)}

    seed = None
    if "val_dataset" not in data.held_out:
        # Validating should cost less than the epoch that it follows.
        share = round(min(max(sizes.epoch_share, VALIDATION_SHARES[0]), VALIDATION_SHARES[1]), 2)
        kind = "of the ground, in blocks that training never sees" if sizes.crop else "of each class"
        hyperparameters["validation_split"] = Because(share, kind)
        seed = data.fairest_seed and data.fairest_seed(share)
        if share > 2 * sizes.epoch_share:
            trainer["limit_val_batches"] = Because(2 * sizes.epoch_steps, "all would take too long")

    crops = {"crop_size": sizes.crop.value} if sizes.crop else {}
    schedule = {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": recipe.max_lr, "pct_start": 0.1}
    config = {
        "seed": seed and Because(seed, "this one gives training and validation a fair part of each class"),
        "model": _model(data, budget.encoder),
        "train_dataset": _train_dataset(data, recipe, sizes),
        **{key: block | crops for key, block in data.held_out.items()},
        "loss": _loss(data),
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": recipe.max_lr, "weight_decay": recipe.weight_decay},
        "scheduler_list": [{"scheduler": schedule}],
        "hyperparameters": hyperparameters,
        "trainer": trainer,
        "callbacks": recipe.monitor and [{"_target_": "callbacks.ModelCheckpoint", "monitor": recipe.monitor}],
    }
    return {key: block for key, block in config.items() if block}


def _sizes(data: Findings, hardware: Hardware, recipe: Recipe, budget: Budget) -> Sizes:
    crop = None if data.task == CLASSIFICATION else _crop_size(data, budget)
    sample_pixels = crop.value**2 if crop else data.pixels / data.count
    fitting = int((hardware.memory - BYTES_AT_REST) / BYTES_A_PIXEL / sample_pixels)
    fitting = fitting if crop else min(fitting, data.count // 8)  # A few pictures still make several steps.
    batch = max(min(recipe.batch_size * budget.batch_factor, fitting), 2)  # BatchNorm needs two.

    step_samples = batch * max(hardware.gpus, 1)
    wanted = recipe.passes * budget.passes_factor * data.pixels / sample_pixels / step_samples
    most = budget.most_steps * (1 if hardware.gpus else min(hardware.cores, USEFUL_CORES))
    steps = min(max(wanted, FEWEST_STEPS), most)
    epoch_steps = math.ceil(steps / EPOCHS if crop else data.count / step_samples)
    epochs, samples = max(round(steps / epoch_steps), 1), epoch_steps * step_samples
    advice = "as many as suit this machine: more would help" if wanted > most else "enough for this much data"
    length = Because(epochs, f"about {round(epochs * epoch_steps, -2):,} steps, {advice}")
    return Sizes(crop, batch, length, epoch_steps, samples, samples * sample_pixels / data.pixels)


def _train_dataset(data: Findings, recipe: Recipe, sizes: Sizes) -> dict[str, Any]:
    block = dict(data.dataset)
    if sizes.crop:
        block |= {"crop_size": sizes.crop, "samples_per_epoch": Because(sizes.epoch_samples, "random crops")}
        if min(data.shares.values(), default=1) < RARE_SHARE:
            block["oversample"] = Because(OVERSAMPLE, "this share of the crops seeks out each class, as one is rare")
    # Colour changes suit photographs. Land cover is told by what the bands measure.
    colour = [COLOUR] if len(data.imagery.band_names) == 3 and data.task != LAND_COVER else []
    return block | {"gpu_augmentation_list": [*FLIPS, *recipe.warps, *colour]}


def _model(data: Findings, encoder: str) -> dict[str, Any]:
    pretrained = Because(True, "downloaded on the first run")
    if data.task == CLASSIFICATION:
        return {"_target_": "timm.create_model", "model_name": encoder, "pretrained": pretrained}
    if data.task in (DETECTION, INSTANCES):
        name = "models.FasterRCNN" if data.task == DETECTION else "models.MaskRCNN"
        block = {"_target_": name, "backbone": encoder, "pretrained": pretrained}
        if data.object_side < 48:
            block["strides"] = Because([4, 8, 16], "small objects need no deeper level")
        return block | (LIGHT_DETECTOR if encoder == CPU.encoder else {})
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
