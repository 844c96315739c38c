"""The optimizer and the schedules of a run."""

from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

import models
from engine.config import targets
from engine.config.schema import Config
from engine.errors import ConfigError
from engine.parameter_groups import parameter_groups
from engine.schedules import Schedule
from engine.task import Task


def build_optimizer(config: Config, task: Task) -> Optimizer:
    options, block = config.hyperparameters, config.optimizer
    with targets.blaming("hyperparameters.encoder_lr"):
        encoder: list[nn.Parameter] = list(models.encoder_parameters(task.model)) if options.encoder_lr else []
    groups = parameter_groups(task, encoder, options.encoder_lr, options.no_decay_on_norms_and_biases)
    # One kernel for all the parameters, where torch has it and nothing rules it out.
    can_fuse = block["_target_"] in ("torch.optim.Adam", "torch.optim.AdamW")
    defaults = {"fused": True} if can_fuse and not block.keys() & {"foreach", "differentiable"} else {}
    make = targets.prepare(block, "optimizer", **defaults)
    with targets.blaming(f"optimizer ({block['_target_']})"):
        optimizer = make(groups)
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"optimizer: {block['_target_']} is not a torch optimizer.")
    if options.centralize_gradients:
        optimizer.register_step_pre_hook(
            partial(_centralize, 4 if options.centralize_gradients == "convolutions" else 2)
        )
    return optimizer


def _centralize(least_axes: int, optimizer: Optimizer, *_: Any) -> None:
    """Gradient centralisation (Yong et al., 2020): the gradient of each output's weights loses its mean."""
    for group in optimizer.param_groups:
        for gradient in (parameter.grad for parameter in group["params"]):
            if gradient is not None and gradient.ndim >= least_axes:
                gradient.sub_(gradient.mean(tuple(range(1, gradient.ndim)), keepdim=True))


def build_schedules(config: Config) -> list[Schedule]:
    return [
        Schedule(
            _scheduler(item.scheduler, f"scheduler_list.{index}.scheduler"), **item.model_dump(exclude={"scheduler"})
        )
        for index, item in enumerate(config.scheduler_list)
    ]


def _scheduler(block: dict[str, Any], where: str) -> Any:
    """A scheduler that waits for its optimizer, as do those that SequentialLR and ChainedScheduler are made of."""
    make = targets.prepare({key: value for key, value in block.items() if key != "schedulers"}, where)
    parts = [_scheduler(part, f"{where}.schedulers.{n}") for n, part in enumerate(block.get("schedulers", ()))]
    return partial(_combined, make, parts) if parts else make


def _combined(make: Any, parts: list[Any], optimizer: Optimizer) -> Any:
    return make(optimizer=optimizer, schedulers=[part(optimizer) for part in parts])
