"""PyTorch's two ways to ONNX, and the modules that let an export take a window of any size."""

import io
import warnings
from unittest import mock

import onnx
import torch
from torch import Tensor, nn

from engine.prediction.network import INPUT, OUTPUT

OPSET = 18


class AnySize(nn.Module):
    """Pads with nodata up to the multiple that a network needs, as training does, and crops its answer."""

    def __init__(self, network: nn.Module, multiple: int, takes_one_size: bool) -> None:
        super().__init__()
        self.network, self.multiple, self.takes_one_size = network, multiple, takes_one_size

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        below, right = ((self.multiple - side % self.multiple) % self.multiple for side in (height, width))
        padded = nn.functional.pad(image, (0, right, 0, below), value=torch.nan)
        if self.takes_one_size:  # This changes nothing, but tells the exporter that the size is a constant.
            padded = padded.reshape(-1, int(image.shape[1]), self.multiple, self.multiple)
        return self.network(padded)[:, :, :height, :width]


class _AdaptivePool(nn.Module):
    """AdaptiveAvgPool2d, which ONNX lacks, as a product with one matrix of weights for each axis."""

    def __init__(self, bins: tuple[int, int]) -> None:
        super().__init__()
        self.bins = bins

    def forward(self, maps: Tensor) -> Tensor:
        weights = []
        for bins, length in zip(self.bins, maps.shape[2:], strict=True):
            place, index = torch.arange(length, device=maps.device), torch.arange(bins, device=maps.device)[:, None]
            overlaps = (((place + 1) * bins > index * length) & (place * bins < (index + 1) * length)).float()
            weights.append(overlaps / overlaps.sum(1, keepdim=True))
        return weights[0] @ maps @ weights[1].transpose(0, 1)


def make_pooling_exportable(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.AdaptiveAvgPool2d):
            size = module.output_size
            rows, cols = size if isinstance(size, tuple | list) else (size, size)
            if rows and cols and rows * cols > 1:
                model.set_submodule(name, _AdaptivePool((rows, cols)))


def trace(module: nn.Module, example: Tensor, axes: dict[int, str]) -> onnx.ModelProto:
    file = io.BytesIO()
    # On any failure, torch would print the whole graph from C++, whatever `verbose` says.
    with warnings.catch_warnings(action="ignore"), mock.patch.object(torch._C, "_jit_onnx_log", create=True):
        torch.onnx.export(
            module, (example,), file, dynamo=False, dynamic_axes={INPUT: axes},  # type: ignore[arg-type]
            input_names=[INPUT], output_names=[OUTPUT], opset_version=OPSET,
        )  # fmt: skip
    return onnx.load_from_string(file.getvalue())


def torch_export(module: nn.Module, example: Tensor, axes: dict[int, str]) -> onnx.ModelProto:
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module, (example,), dynamic_shapes=(axes,), verbose=False,
            input_names=[INPUT], output_names=[OUTPUT], opset_version=OPSET,
        )  # fmt: skip
    assert program is not None
    return program.model_proto
