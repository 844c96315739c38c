"""Frame-field samples, from the files to a normalised batch."""

import os
from collections.abc import Callable
from itertools import count

import torch
from kornia import augmentation
from torch.utils.data import DataLoader

from benchmarks.workloads import DATA
from engine import Settings
from engine.feed import Feed
from engine.world import World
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


def frame_field_lists() -> Callable[[], object]:
    """The same tiles through the peer's own list of albumentations, one by one as the peer is timed."""
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations as A

    listed = [
        A.RandomCrop(SIDE, SIDE),
        A.HorizontalFlip(),
        A.VerticalFlip(),
        A.RandomBrightnessContrast(),
        A.Normalize(),
    ]
    dataset = FrameFieldSegmentationDataset(DATA / "peer-dataset" / "index.csv", augmentation_list=listed)
    normalize = Normalize(dataset.measure())

    def work() -> dict[str, torch.Tensor]:
        for number in range(SAMPLES):
            sample = dataset[number % len(dataset)]
            sample["image"] = normalize(sample["image"])
        return sample

    return work


def _batches(dataset: SiteDataset) -> Callable[[], object]:
    dataset.request({"gt_polygons_image", "gt_field"})
    preprocessing = dataset.measure()
    operations = [
        augmentation.RandomHorizontalFlip(p=0.5),
        augmentation.RandomVerticalFlip(p=0.5),
        augmentation.ColorJitter(brightness=0.2, contrast=0.2, p=0.5),
    ]
    augment, normalize = BatchAugmentation(operations, preprocessing, inplace=True), Normalize(preprocessing)

    # Read as the Trainer reads, with a seed for each sample.
    feed, epochs = Feed(DataLoader(dataset, BATCH), World(Settings()), 0, None, training=True), count()

    def work() -> dict[str, torch.Tensor]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # As in a loader's worker.
        for batch, *_ in feed.for_training(next(epochs), start=0, accumulate=1, pairs=False):
            batch = augment(batch)
            batch["image"] = normalize(batch["image"])
        torch.set_num_threads(threads)
        return batch

    return work
