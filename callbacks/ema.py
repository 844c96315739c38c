"""An exponential moving average of the weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from engine import Event, Handler, State, on


class EMACallback(Handler):
    """Keeps an averaged copy of the model, which validates, tests, predicts and is saved for prediction.

    Update n uses the decay min(`decay`, (n + 1) / (n + 10)), so that the starting weights are soon forgotten.
    """

    same_on_all_ranks = True
    model: nn.Module

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and less than 1, not {decay}")
        self.decay = decay
        self.updates = 0
        self._restored: dict[str, Any] | None = None

    @on(Event.FIT_START)
    def _copy_model(self, state: State) -> None:
        self.model = state.eval_model = copy.deepcopy(state.model).requires_grad_(False).eval()
        self._parameters: tuple[list[Tensor], list[Tensor]]
        self._parameters = list(self.model.parameters()), list(state.model.parameters())
        # Buffers that aren't saved are caches, which the copy keeps for itself.
        self._saved = set(self.model.state_dict())
        self._averaged = self._saved & {name for name, buffer in self.model.named_buffers() if _can_average(buffer)}
        restored, self._restored = self._restored, None
        self.updates = restored["updates"] if restored else 0
        if restored:
            self.model.load_state_dict(restored["weights"])

    @on(Event.OPTIMIZER_STEP)
    def _update(self, state: State) -> None:
        self.updates += 1
        decay = min(self.decay, (self.updates + 1) / (self.updates + 10))
        averages, latest = map(list, self._parameters)
        counters, counts = [], []
        # Buffers are looked up each time, because a module may replace its own.
        buffers = dict(state.model.named_buffers())
        for name, ours in self.model.named_buffers():
            if name in self._averaged:
                averages.append(ours)
                latest.append(buffers[name])
            elif name in self._saved:
                counters.append(ours)
                counts.append(buffers[name])
        with torch.no_grad():
            torch._foreach_lerp_(averages, latest, 1 - decay)
            if counters:
                torch._foreach_copy_(counters, counts)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "weights": self.model.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._restored = saved


def _can_average(buffer: Tensor) -> bool:
    """Not a counter, nor a mask that holds infinity, whose average would be NaN. Those are copied."""
    return buffer.is_floating_point() and bool(buffer.isfinite().all())
