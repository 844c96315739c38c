"""Splitting a model's parameters into groups for an optimizer."""

from collections.abc import Iterable
from typing import Any

from torch import nn


def parameter_groups(
    model: nn.Module,
    encoder: Iterable[nn.Parameter] = (),
    encoder_lr: float | None = None,
    no_decay_on_norms_and_biases: bool = False,
) -> list[dict[str, Any]]:
    """Named groups. Frozen parameters are included, so that they train once they are unfrozen."""
    own_rate = set(encoder) if encoder_lr is not None else set()
    groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        key = parameter in own_rate, no_decay_on_norms_and_biases and parameter.ndim <= 1
        groups.setdefault(key, []).append(parameter)
    return [
        {
            "params": groups[in_encoder, undecayed],
            "name": ("encoder" if in_encoder else "main") + ("_no_decay" if undecayed else ""),
            **({"lr": encoder_lr} if in_encoder else {}),
            **({"weight_decay": 0.0} if undecayed else {}),
        }
        for in_encoder, undecayed in sorted(groups)
    ]
