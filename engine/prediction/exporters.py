"""PyTorch's two ways to ONNX, and what lets an export take a window of any size."""

import io
import warnings
from collections.abc import Sequence
from unittest import mock

import onnx
import torch
from torch import Tensor, nn

from engine.prediction.network import INPUT, OUTPUT

OPSET = 18
_usual_pool = nn.functional.adaptive_avg_pool2d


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


def _adaptive_pool(maps: Tensor, output_size: int | Sequence[int]) -> Tensor:
    """Adaptive average pooling, which ONNX lacks, as a product with one matrix of weights for each axis."""
    counts = [output_size] * 2 if isinstance(output_size, int) else list(output_size)
    if counts == [1, 1]:
        return _usual_pool(maps, (1, 1))
    weights = []
    for bins, length in zip(counts, maps.shape[-2:], strict=True):
        place, index = torch.arange(length), torch.arange(bins)[:, None]
        overlaps = (((place + 1) * bins > index * length) & (place * bins < (index + 1) * length)).float()
        weights.append(overlaps / overlaps.sum(1, keepdim=True))
    return weights[0] @ maps @ weights[1].transpose(0, 1)


def trace(module: nn.Module, example: Tensor, axes: dict[int, str]) -> onnx.ModelProto:
    file = io.BytesIO()
    with (
        warnings.catch_warnings(action="ignore"),
        # On any failure, torch would print the whole graph from C++, whatever `verbose` says.
        mock.patch.object(torch._C, "_jit_onnx_log", create=True),
        mock.patch.object(nn.functional, "adaptive_avg_pool2d", _adaptive_pool),
    ):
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
