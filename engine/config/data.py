"""The datasets of a run, made to agree with one another, and their loaders."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import imagery
from engine import machine
from engine.config import foreign, targets
from engine.config.schema import Config, Data, Loading
from engine.errors import ConfigError
from imagery.augmentation.agreement import as_scored

log = logging.getLogger(__name__)


class Datasets:
    """Validation and test data are read with the training data's bands, pixel size and class numbers."""

    def __init__(self, config: Config, preprocessing: dict[str, Any] | None, with_objects: bool = False) -> None:
        self._config = config
        self.train = _build(config.train_dataset, "train_dataset")
        self.val = config.val_dataset and _build(config.val_dataset, "val_dataset")
        self.tests = {name: _build(block, _test_key(name)) for name, block in config.test_dataset.items()}
        if hasattr(self.train, "hold_out"):
            with targets.blaming("train_dataset"):
                self.train.hold_out([dataset for key, dataset in self.named() if key != "train_dataset"])
        if config.train_dataset.data_loader.weighted_sampler:
            with targets.blaming("train_dataset.data_loader.weighted_sampler"):
                if not hasattr(self.train, "draw_by_weight"):
                    raise ValueError("it needs a CSV index with the column `sampler_weight`. Scenes have `oversample`.")
                self.train.draw_by_weight()
        if share := config.hyperparameters.validation_split:
            if self.val is not None:
                raise ConfigError("Give either val_dataset or hyperparameters.validation_split, not both.")
            with targets.blaming("hyperparameters.validation_split"):
                ours = hasattr(self.train, "split")
                self.train, self.val = (type(self.train).split if ours else foreign.split)(
                    self.train, share, config.seed
                )

        # None for a dataset that isn't ours, whose images reach the model as they are.
        self.preprocessing: imagery.Preprocessing | None = None
        if hasattr(self.train, "measure"):
            with targets.blaming("train_dataset"):
                self.preprocessing = _preprocessing(self.train, preprocessing or {}, with_objects)
                if hasattr(self.train, "absorb"):
                    self.preprocessing = self.train.absorb(self.preprocessing)
                if preprocessing:
                    _compare_normalization(preprocessing, self.preprocessing)
        for key, dataset in self.named():
            if hasattr(dataset, "match") != (self.preprocessing is not None):
                raise ConfigError(f"{key} and train_dataset must both be Mansard's datasets, or both be others.")
            with targets.blaming(key):
                if self.preprocessing:
                    dataset.match(self.preprocessing, None if dataset is self.train else self.train)
                    if key == "val_dataset" and hasattr(dataset, "zooms"):
                        self.preprocessing = as_scored(self.preprocessing, dataset.zooms)
                elif dataset is not self.train:
                    foreign.check_classes(dataset, self.train)

    def named(self) -> Iterator[tuple[str, Any]]:
        yield "train_dataset", self.train
        if self.val is not None:
            yield "val_dataset", self.val
        yield from ((_test_key(name), dataset) for name, dataset in self.tests.items())

    @cached_property
    def class_names(self) -> list[str] | None:
        return getattr(self.train, "class_names", None) or foreign.class_names(self.train)

    @cached_property
    def class_counts(self) -> np.ndarray:
        if hasattr(self.train, "class_counts"):
            return self.train.class_counts()
        return foreign.class_counts(self.train, len(self.class_names or ()))

    def request(self, keys: set[str]) -> None:
        for key, dataset in self.named():
            if keys and hasattr(dataset, "request"):
                with targets.blaming(key):
                    dataset.request(keys)

    def augmentation(self) -> dict[str, nn.Module]:
        config = self._config
        built: dict[str, nn.Module] = {}
        tests = [block.gpu_augmentation_list for block in config.test_dataset.values()]
        if any(operations != tests[0] for operations in tests):
            raise ConfigError("test_dataset: every region must have the same gpu_augmentation_list.")
        blocks = config.train_dataset, config.val_dataset, next(iter(config.test_dataset.values()), None)
        for phase, block in zip(("train", "val", "test"), blocks, strict=True):
            if block and block.gpu_augmentation_list:
                where = f"{phase}_dataset.gpu_augmentation_list"
                operations = targets.build(block.gpu_augmentation_list, where)
                with targets.blaming(where):
                    preprocessing = self.preprocessing or foreign.as_is(self.train)
                    built[phase] = imagery.BatchAugmentation(operations, preprocessing, inplace=True)
        return built

    def loaders(self, device: torch.device) -> tuple[DataLoader[Any], DataLoader[Any] | None, dict[str, Any]]:
        config = self._config

        def loader(dataset: Any, options: Loading, training: bool = False) -> DataLoader[Any]:
            # On the CPU, every core is better spent on the network: reading is a hundredth of a step.
            # A stream would be read whole by each worker, unless it is written for several.
            workers = 0 if device.type == "cpu" or isinstance(dataset, IterableDataset) else min(machine.cores() - 1, 8)
            if options.num_workers is not None:
                workers = min(options.num_workers, machine.cores())
                if workers < options.num_workers:
                    log.info("num_workers is %d, not %d: this process has no more cores.", workers, options.num_workers)
            return DataLoader(
                dataset,
                batch_size=options.batch_size or config.hyperparameters.batch_size,
                shuffle=training and options.shuffle is not False and not isinstance(dataset, IterableDataset),
                drop_last=training and options.drop_last,
                collate_fn=getattr(dataset, "collate", None),
                num_workers=workers,
                pin_memory=device.type == "cuda" and options.pin_memory is not False,
                prefetch_factor=options.prefetch_factor if workers else None,
                persistent_workers=bool(workers) and options.persistent_workers,
            )

        train = loader(self.train, config.train_dataset.data_loader, training=True)
        val = None if self.val is None else loader(self.val, (config.val_dataset or config.train_dataset).data_loader)
        tests = {name: loader(dataset, config.test_dataset[name].data_loader) for name, dataset in self.tests.items()}
        return train, val, tests


def _preprocessing(train: Any, known: dict[str, Any], with_objects: bool) -> imagery.Preprocessing:
    """What starting weights were trained with. Of another tool's, only `mean` and `std` are known."""
    if "band_names" in known:
        return imagery.Preprocessing.from_dict(known)
    if with_objects and hasattr(train, "request"):
        train.request({"objects"})  # So that the ground between them is counted as what it will be: background.
    measured = train.measure()
    if known and len(known["mean"]) != len(measured.band_names):
        raise ValueError(
            f"it has the bands {', '.join(measured.band_names)}, but the weights of init_from take "
            f"{len(known['mean'])}. Choose with selected_bands."
        )
    return imagery.Preprocessing.from_dict(measured.to_dict() | known)


def _compare_normalization(before: dict[str, Any], now: imagery.Preprocessing) -> None:
    if not np.allclose([before["mean"], before["std"]], [now.mean, now.std]):
        log.warning(
            "augmentation_list normalises otherwise than the starting weights were trained, with the mean %s and the "
            "std %s. Remove its Normalize to keep those.",
            *(np.round(before[key], 3).tolist() for key in ("mean", "std")),
        )


def _build(block: Data, where: str) -> Any:
    dataset = targets.build(block.target, where)
    return dataset if hasattr(dataset, "measure") else foreign.with_tensors(dataset)


def _test_key(region: str) -> str:
    return f"test_dataset.{region}" if region else "test_dataset"
