"""Frame-field samples, from the files to a normalised batch."""

from collections.abc import Callable

import torch
from kornia import augmentation
from torch.utils.data import default_collate

from benchmarks.workloads import DATA
from imagery import BatchAugmentation, FrameFieldSegmentationDataset, Normalize, SceneDataset
from imagery.site_dataset import SiteDataset

SAMPLES, BATCH, SIDE = 48, 8, 256


def frame_field_samples() -> Callable[[], object]:
    """48 random crops of a scene, with their targets drawn from its vectors."""
    banepa = DATA / "banepa"
    return _batches(SceneDataset(banepa / "train.tif", banepa / "buildings.geojson", None, SIDE, SAMPLES))


def frame_field_tiles() -> Callable[[], object]:
    """48 tiles of a CSV index, with their targets read from files."""
    return _batches(FrameFieldSegmentationDataset(DATA / "peer-dataset" / "index.csv", samples_per_epoch=SAMPLES))


def _batches(dataset: SiteDataset) -> Callable[[], object]:
    dataset.request({"gt_polygons_image", "gt_field"})
    preprocessing = dataset.measure()
    operations = [
        augmentation.RandomHorizontalFlip(p=0.5),
        augmentation.RandomVerticalFlip(p=0.5),
        augmentation.ColorJitter(brightness=0.2, contrast=0.2, p=0.5),
    ]
    augment, normalize = BatchAugmentation(operations, preprocessing, inplace=True), Normalize(preprocessing)

    def work() -> dict[str, torch.Tensor]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # As in a loader's worker.
        for first in range(0, SAMPLES, BATCH):
            batch = augment(default_collate([dataset[index] for index in range(first, first + BATCH)]))
            batch["image"] = normalize(batch["image"])
        torch.set_num_threads(threads)
        return batch

    return work
