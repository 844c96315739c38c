"""What the losses of torch and smp expect to be given. They are told by name, as importing smp takes seconds."""

import inspect
from dataclasses import dataclass
from typing import Literal

from torch import nn

Scores = Literal["logits", "probabilities", "log-probabilities"]
Masking = Literal["pointwise", "ignore_index", "argument", "gather"]

_REGRESSION = {"torch.MSELoss", "torch.L1Loss", "torch.SmoothL1Loss", "torch.HuberLoss"}
_BINARY = {"torch.BCELoss", "torch.BCEWithLogitsLoss", "smp.SoftBCEWithLogitsLoss"}
_CATEGORICAL = {"torch.CrossEntropyLoss", "torch.NLLLoss", "smp.SoftCrossEntropyLoss"}
_OVERLAP = {"smp.DiceLoss", "smp.JaccardLoss", "smp.TverskyLoss"}
_PROBABILITIES = _REGRESSION | {"torch.BCELoss", "smp.MCCLoss"}


@dataclass(frozen=True)
class Convention:
    scores: Scores | None  # None: whatever the model returns.
    indices: bool | None  # Class indices, or a float target of the scores' shape. None: indices for several channels.
    masking: Masking


def convention_of(loss: nn.Module) -> Convention:
    kinds = _kinds(type(loss))
    return Convention(_scores(loss, kinds), _takes_indices(loss, kinds), _masking(loss, kinds))


def _kinds(cls: type) -> set[str]:
    """The class and its bases, each as `library.Name`."""
    short = {"segmentation_models_pytorch": "smp"}
    libraries = {base: base.__module__.partition(".")[0] for base in cls.__mro__}
    return {f"{short.get(library, library)}.{base.__name__}" for base, library in libraries.items()}


def _scores(loss: nn.Module, kinds: set[str]) -> Scores | None:
    if "torch.NLLLoss" in kinds:
        return "log-probabilities"
    if kinds & _PROBABILITIES:
        return "probabilities"
    if "smp.BaseObject" in kinds and hasattr(loss, "activation"):  # smp.utils.losses, which may apply their own.
        return "probabilities" if isinstance(loss.get_submodule("activation.activation"), nn.Identity) else "logits"
    if kinds & (_BINARY | _CATEGORICAL | {"smp.LovaszLoss", "losses.FocalLoss"}):  # Lovász disregards `from_logits`.
        return "logits"
    if hasattr(loss, "from_logits"):
        return "logits" if loss.from_logits else "probabilities"
    return None


def _takes_indices(loss: nn.Module, kinds: set[str]) -> bool | None:
    mode = getattr(loss, "mode", None)
    if kinds & (_CATEGORICAL | {"losses.FocalLoss"}) or mode == "multiclass":
        return True
    if kinds & (_BINARY | _PROBABILITIES | {"smp.BaseObject"}) or mode in ("binary", "multilabel"):
        return False
    return None


def _masking(loss: nn.Module, kinds: set[str]) -> Masking:
    if "valid" in inspect.signature(loss.forward).parameters:
        return "argument"
    # A subclass with a `forward` of its own may not honour `reduction`.
    unchanged = type(loss).forward.__module__.startswith(("torch.", "segmentation_models_pytorch."))
    if unchanged and kinds & (_REGRESSION | _BINARY | _CATEGORICAL):
        return "pointwise"
    # smp's focal and Lovász losses fail on an image that is all ignored.
    if hasattr(loss, "ignore_index") and (kinds & _OVERLAP or not kinds & {"smp.FocalLoss", "smp.LovaszLoss"}):
        return "ignore_index"
    return "gather"
