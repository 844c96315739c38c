"""Which batches a rank gets, in which order, and what each counts for."""

import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from operator import itemgetter
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler

from engine.batches import sample_count
from engine.errors import ConfigError
from engine.randomness import Draw, derive, private_draws, seed_host
from engine.workers import Key, Reader
from engine.world import World


class Feed:
    """Deals a loader's batches out to the ranks in turn.

    Every rank works out the same plan from (seed, epoch). So the batches don't depend on the number of ranks or
    workers, and an epoch can start anywhere. Loaders with no index, such as streams, are read as they come.
    """

    def __init__(self, loader: Iterable[Any], world: World, seed: int, limit: float | None, training: bool) -> None:
        self.loader, self._world, self._seed = loader, world, seed
        if world.size > 1 and isinstance(loader, Sequence):
            loader = DataLoader(loader, collate_fn=itemgetter(0))  # type: ignore[arg-type]
        self._reader: Reader | None = None
        self.batch_size = getattr(loader, "batch_size", None)
        self.samples: int | None = None
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            self._sampler = _batch_sampler(loader, training)
            batched = loader.batch_sampler is not None
            self._reader = Reader(loader, loader.collate_fn if batched else _Only(loader.collate_fn))
            self.samples = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
            total: int | None = len(self._plan(0, None))
        elif world.size > 1:
            raise ConfigError("Several ranks need a DataLoader over an indexable dataset, or a list of batches.")
        else:
            total = len(loader) if isinstance(loader, Sized) and isinstance(_source(loader), Sized) else None
        if isinstance(limit, float):
            if total is None and limit < 1:
                raise ConfigError("A stream has no length to take a share of: give a number of batches as its limit.")
            limit = None if total is None else math.ceil(total * limit)
        elif limit is not None and training:
            limit *= world.size
        self._limit = limit
        total = min((count for count in (total, limit) if count is not None), default=None)
        # How many batches each rank gets in an epoch.
        self.rounds = None if total is None else math.ceil(total / world.size)

    def _plan(self, epoch: int, limit: int | None) -> list[list[Key]]:
        seed = derive(self._seed, Draw.ORDER, epoch)
        for sampler in self._sampler, getattr(self._sampler, "sampler", self._sampler):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            if generator := getattr(sampler, "generator", None):
                generator.manual_seed(seed)
        with private_draws():
            seed_host(seed)
            batches = list(islice(self._sampler, limit))
        seeds = (derive(self._seed, Draw.SAMPLE, epoch, position) for position in range(sum(map(len, batches))))
        return [list(zip(batch, seeds, strict=False)) for batch in batches]

    def for_training(self, epoch: int, start: int, accumulate: int, pairs: bool) -> Iterator[tuple[Any, float, bool]]:
        """Yield each batch from `start`, the factor for its loss, and whether it completes an update.

        The factors make an update the mean over its samples on all ranks, however they are split. With `pairs`,
        a lone last sample gets a companion, because BatchNorm can't train on one.
        """
        if self._reader is None:
            yield from self._from_stream(start, accumulate)
            return
        plan, ranks = self._plan(epoch, self._limit), self._world.size
        mine, factors = [], []
        for first in range(start * ranks, len(plan), accumulate * ranks):
            update = plan[first : first + accumulate * ranks]
            samples, rounds = sum(map(len, update)), math.ceil(len(update) / ranks)
            for turn in range(rounds):
                index = turn * ranks + self._world.rank
                keys = update[index] if index < len(update) else []
                factors.append((len(keys) * ranks / samples, turn == rounds - 1))
                # A rank that is left without a batch still joins the exchange of gradients, with a factor of 0.
                keys = keys or plan[0]
                mine.append([*keys, plan[0][0]] if pairs and len(keys) == 1 < len(plan[0]) else keys)
        for batch, (factor, completes) in zip(self._reader.read(mine), factors, strict=True):
            yield batch, factor, completes

    def _from_stream(self, start: int, accumulate: int) -> Iterator[tuple[Any, float, bool]]:
        batches = islice(self.loader, start, self._limit)
        if accumulate == 1:
            for batch in batches:
                yield batch, 1.0, True
        while update := list(islice(batches, accumulate)):
            counts = [sample_count(batch) for batch in update]
            for turn, batch in enumerate(update):
                yield batch, counts[turn] / sum(counts), turn == len(update) - 1

    def for_evaluation(self, rounds: int | None = None) -> Iterator[tuple[int, Any]]:
        """Yield each sample once over all ranks, as (the batch's number, the batch); None fills the last round."""
        if self._reader is None:
            yield from enumerate(islice(islice(self.loader, self._limit), rounds))
            return
        rank, ranks = self._world.rank, self._world.size
        plan = self._plan(0, self._limit)[: None if rounds is None else rounds * ranks]
        mine = range(rank, len(plan), ranks)
        yield from zip(mine, self._reader.read(plan[rank::ranks]), strict=True)
        if len(mine) * ranks < len(plan):
            yield len(plan), None


class _Only:
    """Collates for a loader that does no batching of its own."""

    def __init__(self, convert: Any) -> None:
        self.convert = convert

    def __call__(self, samples: list[Any]) -> Any:
        return self.convert(samples[0])


def _source(loader: Iterable[Any]) -> Any:
    return getattr(loader, "dataset", loader)


def _batch_sampler(loader: DataLoader[Any], training: bool) -> Any:
    batches: Any = loader.batch_sampler
    if batches is None:
        batches = BatchSampler(loader.sampler, 1, drop_last=False)
    if type(batches) is not BatchSampler:
        return batches
    sampler: Any = batches.sampler
    if isinstance(sampler, DistributedSampler):  # We share the batches out ourselves, and never repeat a sample.
        indices = range(len(loader.dataset))  # type: ignore[arg-type]
        sampler = RandomSampler(indices) if sampler.shuffle else indices
    return BatchSampler(sampler, batches.batch_size, drop_last=batches.drop_last and training)
