"""Freezing part of the model for the first epochs."""

from typing import Any

from torch import nn

from engine import Event, Handler, State, on
from engine.modes import Modes
from models import set_encoder_trainable


class WarmupCallback(Handler):
    """Freezes the encoder for `warmup_epochs`: it gets no gradients, and its BatchNorm statistics stand still.

    Afterwards only what this handler froze is released.
    """

    same_on_all_ranks = True

    def __init__(self, warmup_epochs: int = 2) -> None:
        if warmup_epochs < 0:
            raise ValueError(f"warmup_epochs must be 0 or more, not {warmup_epochs}")
        self.warmup_epochs = warmup_epochs
        self._held: dict[str, set[str]] = {}  # The parameters that we froze, and the modules that we put in eval mode.

    def set_trainable(self, model: nn.Module, trainable: bool) -> None:
        if callable(own_way := getattr(model, "set_encoder_trainable", None)):
            own_way(trainable)
        else:
            set_encoder_trainable(model, trainable)

    # Releasing at an epoch's end and freezing at its start lets several warm-ups overlap, in any order.
    @on(Event.FIT_START, Event.TRAIN_EPOCH_END)
    def _release(self, state: State) -> None:
        if self._held and state.epoch >= self.warmup_epochs:
            modes = Modes(state.model)
            others = {kind: names - self._held[kind] for kind, names in modes.state_dict().items()}
            self.set_trainable(state.model, True)
            modes.load_state_dict(others)
            self._held = {}

    @on(Event.FIT_START, Event.TRAIN_EPOCH_START)
    def _freeze(self, state: State) -> None:
        if state.epoch < self.warmup_epochs:
            modes = Modes(state.model)
            before = modes.state_dict()
            self.set_trainable(state.model, False)
            for kind, names in modes.state_dict().items():
                self._held[kind] = self._held.get(kind, set()) | (names - before[kind])
            if not any(parameter.requires_grad for parameter in state.task.parameters()):
                raise ValueError(f"{type(self).__name__} leaves no part of {type(state.model).__name__} to train.")

    def state_dict(self) -> dict[str, Any]:
        return dict(self._held)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._held = saved


class FrameFieldOnlyCrossfieldWarmupCallback(WarmupCallback):
    """Trains only a frame-field model's field head for `warmup_epochs`."""

    def set_trainable(self, model: nn.Module, trainable: bool) -> None:
        if not callable(switch := getattr(model, "set_all_but_crossfield_trainable", None)):
            raise ValueError(f"{type(self).__name__} needs a FrameFieldModel, not {type(model).__name__}.")
        switch(trainable)
