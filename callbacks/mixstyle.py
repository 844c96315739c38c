"""MixStyle (Zhou et al., ICLR 2021): each sample's early features take on some of another sample's style."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engine import Event, Handler, State, on
from models import find_encoder

# Stages are numbered children (ResNet's layer1, RegNet's s1, timm's stages_0), or the members of a container.
_NUMBERED_STAGE = re.compile(r"(layer|s|stages_|layers_)\d+")
_STAGE_CONTAINERS = "stages", "layers", "blocks", "layer_norm"


class MixStyleCallback(Handler):
    """With probability `p`, mixes the channel means and deviations after each of the encoder's `stages`.

    A stage is given by its index from 0, or by a module's name in the model.
    """

    def __init__(self, p: float = 0.5, alpha: float = 0.1, stages: Sequence[int | str] = (0, 1)) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p must be between 0 and 1, not {p}")
        if alpha <= 0:
            raise ValueError(f"alpha must be above 0, not {alpha}")
        if not stages or isinstance(stages, int | str):
            raise ValueError(f"stages must be a list such as [0, 1], not {stages!r}")
        self.p, self.stages = p, list(stages)
        self._shares = torch.distributions.Beta(float(alpha), float(alpha))
        self._hooks = ExitStack()

    @on(Event.FIT_START)
    def _find_stages(self, state: State) -> None:
        self._modules = dict(_stage(state.model, stage) for stage in self.stages)

    # The hooks exist only while a batch trains, so no copy, evaluation or export of the model can hold them.
    @on(Event.TRAIN_BATCH_START)
    def _attach(self, state: State) -> None:
        chosen = [module for module in self._modules if torch.rand(()) < self.p]
        for module in chosen:
            mix = partial(self._mix, state.model, self._modules[module])
            self._hooks.enter_context(module.register_forward_hook(mix))
        if chosen and state.trainer.settings.compile_model:  # A compiled network never notices a new hook.
            self._hooks.enter_context(torch.compiler.set_stance("force_eager"))

    @on(Event.TRAIN_BATCH_END, Event.EXCEPTION)
    def _detach(self, state: State) -> None:
        self._hooks.close()

    def _mix(self, model: nn.Module, channels_last: bool, stage: nn.Module, inputs: Any, features: Any) -> Any:
        if not isinstance(features, Tensor) or features.ndim not in (3, 4):
            raise ValueError(
                f"MixStyle needs a stage that returns one feature map, and {type(stage).__name__} doesn't."
            )
        if not model.training or len(features) < 2:
            return features
        order = torch.randperm(len(features))
        partners = order.roll(1)[order.argsort()]  # A cycle, so that no sample is paired with itself.
        draws = (draw.to(features.device, non_blocking=True) for draw in (partners, self._shares.sample(order.shape)))
        # Three axes are a transformer's samples, tokens and channels.
        space = (1,) if features.ndim == 3 else (1, 2) if channels_last else (2, 3)
        return mix_styles(features, *draws, space=space)


def mix_styles(features: Tensor, partners: Tensor, shares: Tensor, *, space: tuple[int, ...] = (2, 3)) -> Tensor:
    """Give sample i `shares[i]` of its own statistics and the rest of `partners[i]`'s. They carry no gradient."""
    with torch.no_grad():
        mean = features.mean(space, keepdim=True, dtype=torch.float32)
        freedom = max(features.numel() // mean.numel() - 1, 1)
        # Two passes are several times quicker than `var_mean` on the CPU.
        deviation = ((features - mean).square_().sum(space, keepdim=True) / freedom + 1e-6).sqrt()
        own = shares.view(-1, *[1] * (features.ndim - 1))
        scale = deviation[partners].lerp(deviation, own) / deviation
        shift = mean[partners].lerp(mean, own) - mean * scale
    return torch.addcmul(shift, features, scale).to(features.dtype)


def _stage(model: nn.Module, stage: int | str) -> tuple[nn.Module, bool]:
    """A stage's module, and whether it puts the channels last, as Swin's do."""
    channels_last = any("NHWC" in str(getattr(module, "output_fmt", "")) for module in model.modules())
    if isinstance(stage, str):
        if (module := dict(model.named_modules()).get(stage)) is None:
            raise ValueError(f"MixStyleCallback: {type(model).__name__} has no module named {stage!r}.")
        return module, channels_last
    encoder = find_encoder(model) or model
    found = next(filter(None, map(_stages_in, encoder.modules())), [])
    if not 0 <= stage < len(found):
        raise ValueError(
            f"MixStyleCallback wants stage {stage}, counting from 0, but finds {len(found) or 'no'} stages in "
            f"{type(encoder).__name__}. `stages` also takes the names of the model's modules."
        )
    return found[stage], channels_last


def _stages_in(module: nn.Module) -> list[nn.Module]:
    children = dict(module.named_children())
    if "patch_embed1" in children:  # Each stage of MiT ends in a norm.
        return [child for name, child in children.items() if re.fullmatch(r"norm\d", name)]
    for name in _STAGE_CONTAINERS:
        if isinstance(container := children.get(name), nn.Sequential | nn.ModuleList):
            return list(container)
    return [child for name, child in children.items() if _NUMBERED_STAGE.fullmatch(name)]
