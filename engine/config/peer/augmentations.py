"""Transforms and arguments of albumentations 1, as version 2 has them. It would only warn, and use its defaults."""

import math
import re
from collections.abc import Callable
from typing import Any

from engine.config.peer.blocks import Block, class_of, discard, rename, retarget, target_of
from engine.config.peer.notes import Notes
from engine.config.targets import blaming, blocks_in

_RENAMED = {
    "ToTensor": "ToTensorV2",
    "JpegCompression": "ImageCompression",
    "IAASharpen": "Sharpen",
    "IAAEmboss": "Emboss",
    "IAAPerspective": "Perspective",
    "IAAPiecewiseAffine": "PiecewiseAffine",
    "IAASuperpixels": "Superpixels",
    "IAAFliplr": "HorizontalFlip",
    "IAAFlipud": "VerticalFlip",
}
_FILLS = {"value": "fill", "cval": "fill", "fill_value": "fill", "pad_val": "fill", "pad_cval": "fill"}
_FILLS |= dict.fromkeys(("mask_value", "cval_mask", "mask_fill_value", "mask_pad_val", "pad_cval_mask"), "fill_mask")
_FILLS |= {"pad_mode": "border_mode", "image_fill_value": "fill"}
# Two arguments that became one pair: the transform, the pair, and each old name with its default.
_PAIRS: list[tuple[str, str, dict[str, Any]]] = [
    ("RandomResizedCrop", "size", {"height": None, "width": None}),
    ("RandomSizedCrop", "size", {"height": None, "width": None}),
    ("ImageCompression", "quality_range", {"quality_lower": 99, "quality_upper": 100}),
    ("Downscale", "scale_range", {"scale_min": 0.25, "scale_max": 0.25}),
    ("RandomFog", "fog_coef_range", {"fog_coef_lower": 0.3, "fog_coef_upper": 1}),
    ("RandomRain", "slant_range", {"slant_lower": -10, "slant_upper": 10}),
    ("RandomSnow", "snow_point_range", {"snow_point_lower": 0.1, "snow_point_upper": 0.3}),
    ("RandomShadow", "num_shadows_limit", {"num_shadows_lower": 1, "num_shadows_upper": 2}),
    ("RandomSunFlare", "angle_range", {"angle_lower": 0, "angle_upper": 1}),
    ("RandomSunFlare", "num_flare_circles_range", {"num_flare_circles_lower": 6, "num_flare_circles_upper": 10}),
    ("GridDropout", "unit_size_range", {"unit_size_min": None, "unit_size_max": None}),
    ("GridDropout", "holes_number_xy", {"holes_number_x": None, "holes_number_y": None}),
    ("GridDropout", "shift_xy", {"shift_x": 0, "shift_y": 0}),
]
_GONE = {"ElasticTransform": "alpha_affine", "OpticalDistortion": "shift_limit"}


def translate_augmentations(tree: Block, notes: Notes) -> None:
    for block, where in list(blocks_in(tree, "")):
        if target_of(block).startswith("albumentations."):
            with blaming(where):
                _update(block, notes)


def _update(block: Block, notes: Notes) -> None:
    if re.match(r"albumentations\.(augmentations|imgaug|pytorch)\.", target_of(block)):  # Its modules have moved.
        block["_target_"] = f"albumentations.{class_of(block)}"
    if "always_apply" in block:
        notes.translated("always_apply")
        if block.pop("always_apply"):
            block["p"] = 1.0
    before = dict(block)
    if class_of(block) in _RENAMED:
        retarget(block, f"albumentations.{_RENAMED[class_of(block)]}", notes)
    name = class_of(block)
    rename(block, _FILLS | ({"mode": "border_mode"} if name in ("Affine", "PiecewiseAffine") else {}))
    for transform, pair, ends in _PAIRS:
        if transform == name and block.keys() & ends:
            block[pair] = [block.pop(key, default) for key, default in ends.items()]
    if name in _REWRITTEN:
        _REWRITTEN[name](block)
    if name in _GONE and block.pop(_GONE[name], None):
        notes.differs(f"albumentations' {name} no longer has {_GONE[name]}: add an Affine for it.")
    if block != before:
        notes.translated(class_of(before))
    discard(block, ["eps", *(key for key in ("fill", "fill_mask") if block.get(key) is None)], name, notes)


def _flip(block: Block) -> None:
    """Either way or both, each as likely."""
    across, down = ({"_target_": f"albumentations.{way}Flip", "p": 1.0} for way in ("Horizontal", "Vertical"))
    both = {"_target_": "albumentations.Sequential", "transforms": [dict(across), dict(down)], "p": 1.0}
    block |= {"_target_": "albumentations.OneOf", "transforms": [across, down, both]}


def _only(changed: str, unchanged: str) -> Callable[[Block], None]:
    def rewrite(block: Block) -> None:
        block["_target_"] = "albumentations.RandomBrightnessContrast"
        block |= {f"{changed}_limit": block.pop("limit", 0.2), f"{unchanged}_limit": 0}

    return rewrite


def _noise(block: Block) -> None:
    """From variances in grey levels to deviations as a share of the range."""
    if (variances := block.pop("var_limit", None)) is not None:
        variances = variances if isinstance(variances, list) else [0, variances]
        block["std_range"] = [round(math.sqrt(variance) / 255, 6) for variance in variances]
    if mean := block.pop("mean", None):
        block["mean_range"] = [mean / 255] * 2


def _imgaug_noise(block: Block) -> None:
    deviations = block.pop("scale", [2.55, 12.75])
    deviations = deviations if isinstance(deviations, list) else [0, deviations]
    block |= {"_target_": "albumentations.GaussNoise", "std_range": [each / 255 for each in deviations]}
    block["mean"] = block.pop("loc", 0)
    block.setdefault("per_channel", False)
    _noise(block)


def _holes(block: Block) -> None:
    pairs = {"holes": "num_holes_range", "height": "hole_height_range", "width": "hole_width_range"}
    if any(f"{end}_{what}" in block for what in pairs for end in ("min", "max")):
        for what, pair in pairs.items():
            most = block.pop(f"max_{what}", 8)
            block.setdefault(pair, [block.pop(f"min_{what}", None) or most, most])


def _cutout(block: Block) -> None:
    rename(block, {"num_holes": "max_holes", "max_h_size": "max_height", "max_w_size": "max_width"})
    block["_target_"] = "albumentations.CoarseDropout"
    block.setdefault("max_holes", 8)
    _holes(block)


def _solarize(block: Block) -> None:
    if (levels := block.pop("threshold", None)) is not None:
        block["threshold_range"] = [level / 255 for level in (levels if isinstance(levels, list) else [levels] * 2)]


def _downscale(block: Block) -> None:
    if (method := block.pop("interpolation", None)) is not None:
        block["interpolation_pair"] = method if isinstance(method, dict) else {"downscale": method, "upscale": method}


_REWRITTEN = {
    "Flip": _flip,
    "RandomBrightness": _only("brightness", "contrast"),
    "RandomContrast": _only("contrast", "brightness"),
    "GaussNoise": _noise,
    "IAAAdditiveGaussianNoise": _imgaug_noise,
    "CoarseDropout": _holes,
    "Cutout": _cutout,
    "Solarize": _solarize,
    "Downscale": _downscale,
}
