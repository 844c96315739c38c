"""A weighted sum of terms, and its fusion into one compiled graph."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .base import Loss
from .batches import SHARED, Batch, device_of, in_float32
from .coupling import ComputeSegGrads
from .fusion import Fused
from .wrapper import LossWrapper

Weight = float | Sequence[float]
PreProcess = Callable[[Batch, Batch], tuple[Batch, Batch]]
Results = dict[str, tuple[Tensor, dict[str, Any]]]


class MultiLoss(nn.Module):
    """Σ weight × term / norm. A list of weights is linear between `epoch_thresholds`, and flat outside them."""

    def __init__(
        self,
        loss_funcs: Sequence[nn.Module],
        weights: Sequence[Weight],
        epoch_thresholds: Sequence[float] | None = None,
        pre_processes: Sequence[PreProcess] | None = None,
    ) -> None:
        super().__init__()
        if not loss_funcs or len(loss_funcs) != len(weights):
            raise ValueError(f"MultiLoss needs a weight for each loss: got {len(weights)} for {len(loss_funcs)} losses")
        named = [loss if isinstance(loss, Loss) else LossWrapper(loss) for loss in loss_funcs]
        terms = [_unwrapped(term) for term in named]
        self.loss_funcs = nn.ModuleList(terms)
        self.terms = dict(zip(_distinct(term.name for term in named), terms, strict=True))
        self.epoch_thresholds = [float(epoch) for epoch in epoch_thresholds or ()]
        if any(a >= b for a, b in itertools.pairwise(self.epoch_thresholds)):
            raise ValueError(f"epoch_thresholds must increase: {self.epoch_thresholds}")
        self.weights = [self._checked(name, weight) for name, weight in zip(self.terms, weights, strict=True)]
        self.pre_processes = list(pre_processes or ())
        self._fused: Fused | None = None

    def _checked(self, name: str, weight: Any) -> Weight:
        values = list(weight) if isinstance(weight, Sequence) else [weight]
        if not all(isinstance(value, Real) and np.isfinite(float(value)) for value in values):
            raise ValueError(f"The weight of '{name}' must be a number or a list of numbers, not {weight!r}")
        if not isinstance(weight, Sequence):
            return float(weight)
        if not values or len(values) != len(self.epoch_thresholds):
            raise ValueError(f"'{name}' has {len(values)} weights, but {len(self.epoch_thresholds)} epoch_thresholds")
        return [float(value) for value in values]

    @property
    def targets(self) -> set[str]:
        """The optional batch keys that a dataset must make."""
        return {key for part in (*self.terms.values(), *self.pre_processes) for key in getattr(part, "targets", ())}

    @property
    def mixup_alpha(self) -> float | None:
        """What to give `mix_batch`, if a term asks for MixUp."""
        asking: list[Any] = [module for module in self.modules() if getattr(module, "use_mixup", False)]
        return asking[0].mixup_alpha if asking else None

    @property
    def calibrated(self) -> bool:
        return any(term.norm_totals[1] > 0 for term in self.terms.values())

    def check_activation(self, activation: str) -> None:
        for term in self.terms.values():
            term.check_activation(activation)

    def weights_at(self, epoch: float | None) -> dict[str, float]:
        """Without an epoch, a schedule gives its last weight."""
        at = np.inf if epoch is None else epoch
        return {
            name: float(np.interp(at, self.epoch_thresholds, weight)) if isinstance(weight, Sequence) else weight
            for name, weight in zip(self.terms, self.weights, strict=True)
        }

    def compile(self) -> "MultiLoss":  # type: ignore[override]
        """Fuse the fusable terms, forward and backward, at the next call that needs gradients."""
        if self._fused is None and any(term.fusable for term in self.terms.values()):
            self._fused = Fused(_evaluate_together)
        return self

    def forward(
        self, pred_batch: Any, gt_batch: Any, normalize: bool = True, epoch: float | None = None
    ) -> tuple[Tensor, dict[str, Tensor], dict[str, dict[str, Any]]]:
        """The total, each term before its weight, and each term's `extra_info`."""
        pred, gt = in_float32(pred_batch), in_float32(gt_batch)
        with torch.autocast(device_of(pred).type, enabled=False):
            results = self._all_terms(pred, gt, normalize)
        values = {name: results[name][0] for name in self.terms}

        # Weights stay out of the graph, so a schedule never recompiles it. A term at 0 is left out: 0 × NaN is NaN.
        weights = self.weights_at(epoch)
        summands = [weight * values[name] for name, weight in weights.items() if weight]
        if len(summands) < len(weights):
            summands += _zeros_from(pred)
        return sum(summands[1:], summands[0]), values, {name: results[name][1] for name in self.terms}

    def _all_terms(self, pred: Any, gt: Any, normalize: bool) -> Results:
        fusable = {name: term for name, term in self.terms.items() if term.fusable}
        others = {name: term for name, term in self.terms.items() if not term.fusable}
        steps = self.pre_processes
        if not all(getattr(step, "fusable", False) for step in steps) or not _all_ours(fusable.values()):
            (pred, gt), steps = _pre_processed(steps, pred, gt), []
        results: Results = {}
        if fusable:
            # Our terms work out just the gradients that they need, in a layout that fuses better.
            arguments = fusable, [step for step in steps if not isinstance(step, ComputeSegGrads)], normalize
            if self._fused is not None and torch.is_grad_enabled():
                results |= self._fused(pred, gt, *arguments)
            else:
                results |= _evaluate_together(pred, gt, *arguments)
        if others:
            pred, gt = _pre_processed(steps, pred, gt)
            results |= {name: term(pred, gt, normalize=normalize) for name, term in others.items()}
        return results

    def reset_norm(self) -> None:
        for term in self.terms.values():
            term.reset_norm()

    @torch.no_grad()
    def observe(self, pred_batch: Any, gt_batch: Any, nums: int) -> None:
        pred, gt = _pre_processed(self.pre_processes, in_float32(pred_batch), in_float32(gt_batch))
        for term in self.terms.values():
            term.observe(pred, gt, nums)

    def update_norm(self, pred_batch: Any, gt_batch: Any, nums: int) -> None:
        self.observe(pred_batch, gt_batch, nums)
        self.sync(1)

    def sync(self, world_size: int) -> None:
        for term in self.terms.values():
            term.sync(world_size)


def as_multiloss(loss: nn.Module) -> MultiLoss:
    return loss if isinstance(loss, MultiLoss) else MultiLoss([loss], [1.0])


def _unwrapped(term: Loss) -> Loss:
    """A wrapper around a `Loss` only lends it a name."""
    return _unwrapped(term.loss_func) if isinstance(term, LossWrapper) and isinstance(term.loss_func, Loss) else term


def _evaluate_together(
    pred: Batch, gt: Batch, terms: dict[str, Loss], steps: list[PreProcess], normalize: bool
) -> Results:
    pred, gt = _pre_processed(steps, pred, gt)
    pred = {**pred, SHARED: {}}
    return {name: term(pred, gt, normalize=normalize) for name, term in terms.items()}


def _pre_processed(steps: Sequence[PreProcess], pred: Any, gt: Any) -> tuple[Any, Any]:
    for step in steps:
        pred, gt = step(pred, gt)
    return pred, gt


def _all_ours(terms: Iterable[Loss]) -> bool:
    return all(type(term).__module__.startswith(f"{__package__}.") for term in terms)


def _zeros_from(pred: Batch | Tensor) -> list[Tensor]:
    """Zeros that depend on each output, so that a head whose terms are switched off still gets DDP its gradient."""
    outputs = [pred] if isinstance(pred, Tensor) else pred.values()
    return [output[:0].sum() for output in outputs if isinstance(output, Tensor) and output.ndim]


def _distinct(names: Iterable[str]) -> list[str]:
    """A repeated name becomes name_2, name_3 and so on."""
    distinct: list[str] = []
    for name in names:
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        distinct.append(next(candidate for candidate in candidates if candidate not in distinct))
    return distinct
