"""What augmenting a frame-field batch costs."""

from types import SimpleNamespace

import kornia.augmentation as K
import pytest
import torch

from imagery import BatchAugmentation

LISTS = {
    "flips": lambda: [K.RandomHorizontalFlip(), K.RandomVerticalFlip()],
    "flips-colour": lambda: [*LISTS["flips"](), K.ColorJitter(0.2, 0.2, p=0.5)],
    "flips-rotation-colour": lambda: [*LISTS["flips"](), K.RandomRotation(90.0), K.ColorJitter(0.2, 0.2, p=0.5)],
    "perspective": lambda: [K.RandomPerspective(0.3)],
    "thin-plate": lambda: [K.RandomThinPlateSpline()],
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("count", "side"), [(32, 64), (8, 256)])
@pytest.mark.parametrize("name", LISTS)
def test_frame_field_batch(benchmark, name, count, side, device):
    torch.manual_seed(0)
    batch = {
        "image": torch.rand(count, 3, side, side, device=device) * 255,
        "mask": torch.randint(2, (count, side, side), device=device),
        "valid": torch.ones(count, side, side, dtype=torch.bool, device=device),
        "gt_polygons_image": torch.rand(count, 3, side, side, device=device),
        "gt_field": torch.nn.functional.normalize(torch.randn(count, 2, side, side, device=device)),
    }
    bands = SimpleNamespace(band_names=("red", "green", "blue"), low=(0,) * 3, high=(255,) * 3)
    augment = BatchAugmentation(LISTS[name](), bands).to(device)

    def run():
        augment(batch)
        if device == "cuda":
            torch.cuda.synchronize()

    benchmark.group = f"augmentation {count}×{side}×{side} {device}"
    benchmark(run)
