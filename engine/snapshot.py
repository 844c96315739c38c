"""Collecting the whole state of a run for a checkpoint, and putting it back."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from engine import checkpoint
from engine.errors import ConfigError, diverged
from engine.state import State
from engine.world import World

log = logging.getLogger(__name__)


class Snapshot:
    """Saves every part that has `state_dict`: one copy of the `shared` ones, and each rank's `own`.

    `layout` holds the settings that decide which batch comes when. A run resumes exactly if they are unchanged.
    """

    def __init__(
        self, state: State, world: World, shared: Mapping[str, Any], own: Mapping[str, Any], layout: dict[str, Any]
    ) -> None:
        self._state, self._world, self._layout = state, world, layout
        self._shared, self._own = dict(shared), dict(own)
        dataset = getattr(state.train_loader, "dataset", None)
        for name, part in _numbered([*state.trainer.handlers, dataset]):
            (self._shared if getattr(part, "same_on_all_ranks", False) else self._own)[name] = part

    def check(self) -> None:
        _collect({**self._shared, **self._own})

    def save(self, paths: list[Path], weights_only: bool) -> None:
        state = self._state
        ranks = [] if weights_only else self._world.gather(_on_host(_collect(self._own)))
        if state.rank == 0:
            weights = state.eval_model.state_dict()
            if not _all_finite([*weights.values(), *state.model.parameters()]):
                raise diverged("the weights")
            content = {"state_dict": weights, "epoch": state.epoch, "step": state.step, "metrics": state.metrics}
            content |= {"config": state.config, **state.task.description}
            checkpoint.require_loadable(content, type(state.task).__name__)
            if not weights_only:
                content["training"] = {"shared": _collect(self._shared), "ranks": ranks, "layout": self._layout}
            checkpoint.write(content, paths)
        self._world.barrier()

    def restore(self, path: Path) -> None:
        saved = checkpoint.read(path).get("training")
        if saved is None:
            raise ConfigError(f"{path} holds only weights, so it can't be resumed. Use it as init_from.")
        before, now, state = saved["layout"], self._layout, self._state
        if before["samples"] != now["samples"]:
            raise ConfigError(f"Can't resume: the dataset had {before['samples']} samples, and has {now['samples']}.")
        own = saved["ranks"][state.rank % len(saved["ranks"])]
        if state.rank >= len(saved["ranks"]):  # A new rank must not repeat another's draws or counts.
            own = {name: values for name, values in own.items() if name not in ("generators", "recorder")}
        states = {**saved["shared"], **own}
        parts = {**self._shared, **self._own}
        for name, part in parts.items():
            if name in states:
                try:
                    part.load_state_dict(states[name])
                except (RuntimeError, ValueError) as error:
                    raise ConfigError(f"Can't resume from {path}: {error}") from error
        state.resumed_from = path
        log.info("Resuming from %s at epoch %d, step %d.", path, state.epoch, state.step)

        changes = [f"{key} was {before[key]} and is {now[key]}" for key in now if before[key] != now[key]]
        changes += [f"{name} is {'new' if name in parts else 'gone'}" for name in sorted(parts.keys() ^ states.keys())]
        if changes:
            log.warning("The resumed run is not exact: %s.", "; ".join(changes))
        if state.batch_index and before["batches per epoch"] and now["batches per epoch"]:
            # The same share of the epoch, at the start of an update.
            index = state.batch_index * now["batches per epoch"] // before["batches per epoch"]
            state.batch_index = index if index == now["batches per epoch"] else index - index % now["accumulation"]


def _numbered(parts: Iterable[Any]) -> Iterable[tuple[str, Any]]:
    seen: Counter[str] = Counter()
    for part in parts:
        if hasattr(part, "state_dict"):
            name = type(part).__name__
            if not hasattr(part, "load_state_dict"):
                raise ConfigError(f"{name} has state_dict but no load_state_dict, so it could not be resumed.")
            seen[name] += 1
            yield (name if seen[name] == 1 else f"{name}#{seen[name]}"), part


def _collect(parts: Mapping[str, Any]) -> dict[str, Any]:
    states = {name: part.state_dict() for name, part in parts.items()}
    for name, values in states.items():
        checkpoint.require_loadable(values, name)
    return states


def _on_host(states: dict[str, Any]) -> dict[str, Any]:
    """Unpickling another rank's CUDA tensor would take memory on that rank's GPU."""
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, states)


def _all_finite(values: Iterable[Any]) -> bool:
    floats = [value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]
    return all(value.isfinite().all() for value in floats)
