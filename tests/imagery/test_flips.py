import kornia.augmentation as K
import pytest
import torch

from imagery import BatchAugmentation, Preprocessing


@pytest.mark.parametrize("shape", [(128, 128), (131, 135)])
def test_large_maps_flip_in_place_as_they_do_in_a_copy(shape):
    mask = torch.randint(3, (12, *shape))
    batch = {"image": torch.rand(12, 1, *shape), "gt_field": torch.rand(12, 2, *shape), "mask": mask, "valid": mask > 0}
    preprocessing = Preprocessing(("grey",), "float32", (0,), (1,), (0,), (1,))
    results = []
    for inplace in (False, True):
        torch.manual_seed(0)
        flips = [K.RandomHorizontalFlip(p=0.5), K.RandomVerticalFlip(p=0.5)]
        results.append(BatchAugmentation(flips, preprocessing, inplace=inplace)(batch))
    torch.testing.assert_close(*results, rtol=0, atol=0)
