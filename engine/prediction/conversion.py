"""From a checkpoint's model to a Network that PyTorch runs, and from there to ONNX."""

import contextlib
import io
import math
import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from engine.bundle import Bundle
from engine.prediction.network import INPUT, METADATA_KEY, OUTPUT, Network, onnx_network
from imagery.tiling import STRIDE

LARGE_WINDOW = 1024
USUAL_CROP = 256
OPSET = 18
TOLERANCE = 1e-3


class ExportError(ValueError):
    """ONNX can't express this model."""


class AnySize(nn.Module):
    """Pads with nodata up to the multiple that a network needs, as training does, and crops its answer."""

    def __init__(self, network: nn.Module, multiple: int) -> None:
        super().__init__()
        self.network, self.multiple = network, multiple

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        below, right = ((self.multiple - side % self.multiple) % self.multiple for side in (height, width))
        return self.network(nn.functional.pad(image, (0, right, 0, below), value=torch.nan))[:, :, :height, :width]


class Converter:
    def __init__(self, bundle: Bundle) -> None:
        card = self.card = bundle.card
        self.module = bundle.network().eval()
        crop = card.crop_size or USUAL_CROP
        if card.task == "classification":
            size = card.preprocessing.get("size")
            window, self._sizes = crop, [size, size] if size else [(crop, crop), (crop + 32, crop + 64)]
        else:
            multiple, window = self._probe(bundle.multiple, crop)
            self.module = AnySize(self.module, multiple).eval()
            self._sizes = [(min(height, window), min(width, window)) for height, width in ((59, 91), (131, 45))]
        channels = self._run(self._noise(1, *self._sizes[0])).shape[1]
        self._network = Network(self._run, card, _output_names(bundle, channels), window, "PyTorch on cpu")

    def pytorch(self, device: str) -> Network:
        self.module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return replace(self._network, run=lambda images: self._run(images, device), runtime=f"PyTorch on {device}")

    def onnx(self) -> bytes:
        """An export that gives PyTorch's answer, also for another batch and window size than it was made from."""
        example, check = self._noise(2, *self._sizes[0]), self._noise(1, *self._sizes[1])
        expected, reasons = self._run(check), []
        # Tracing takes a second and torch.export ten, but only that one follows some models.
        for exporter in (_trace, _torch_export):
            try:
                with warnings.catch_warnings(action="ignore"):
                    content = self._finish(exporter, torch.from_numpy(example))
                answer = onnx_network(content, "the export").run(check)
            except Exception as error:  # The exporters and the runtime raise errors of every kind.
                reasons.append(f"{type(error).__name__}: {str(error).strip().splitlines()[0][:200]}")
                continue
            if answer.shape == expected.shape and np.allclose(answer, expected, rtol=0, atol=TOLERANCE):
                return content
            reasons.append("its export gives other results than PyTorch")
        raise ExportError(f"the model can't be exported to ONNX ({reasons[0]})")

    def _finish(self, exporter: Callable[[nn.Module, Tensor, dict[int, str]], bytes], example: Tensor) -> bytes:
        import onnx

        fixed = self._sizes[0] == self._sizes[1] and self.card.task == "classification"
        axes = {0: "batch"} if fixed else {0: "batch", 2: "height", 3: "width"}
        model = onnx.load_from_string(exporter(self.module, example, axes))
        onnx.helper.set_model_props(model, {METADATA_KEY: self._network.metadata()})
        return model.SerializeToString()

    def _probe(self, multiple: int, crop: int) -> tuple[int, int]:
        """Find the multiple that a window is padded to, and the window size that suits the network.

        Large windows waste least on overlap. But where attention, pooling or normalisation lets the whole window
        bear on each pixel, a window far larger than the training crop is something that the network never saw.
        """
        # A user's own network doesn't state its multiple, and may need the usual one.
        for step in multiple, math.lcm(multiple, STRIDE):
            plain = self._noise(1, _round_up(STRIDE - 1, step), _round_up(LARGE_WINDOW + 511, step))
            changed = plain.copy()
            changed[..., LARGE_WINDOW:] = np.nan
            with contextlib.suppress(RuntimeError, AssertionError, ValueError):
                is_local = np.allclose(*(self._run(strip)[..., :STRIDE] for strip in (plain, changed)), 1e-6, 0)
                return step, max(LARGE_WINDOW if is_local else USUAL_CROP, crop)
        size = _round_up(crop, multiple)  # Such as a ViT, which takes only one size.
        return size, size

    def _noise(self, count: int, height: int, width: int) -> np.ndarray:
        mean, std = (np.reshape(self.card.preprocessing[key], (-1, 1, 1)) for key in ("mean", "std"))
        images = mean + std * np.random.default_rng(0).standard_normal((count, len(mean), height, width))
        images[..., :3, :3] = np.nan
        return images.astype(np.float32)

    def _run(self, images: np.ndarray, device: str = "cpu") -> np.ndarray:
        # TF32 would make a GPU's results differ from the CPU's.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return self.module(torch.from_numpy(images).to(device)).contiguous().cpu().numpy()


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _output_names(bundle: Bundle, channels: int) -> list[str]:
    card = bundle.card
    if card.task == "frame_field":
        return bundle.frame_field_bands()
    if card.task == "segmentation" and (channels == 1 or card.class_names[:-1] == ["background"]):
        return ["background", "interior"][-channels:]
    return list(card.class_names)


def _trace(module: nn.Module, example: Tensor, axes: dict[int, str]) -> bytes:
    file = io.BytesIO()
    torch.onnx.export(
        module, (example,), file, dynamo=False, dynamic_axes={INPUT: axes},  # type: ignore[arg-type]
        input_names=[INPUT], output_names=[OUTPUT], opset_version=OPSET,
    )  # fmt: skip
    return file.getvalue()


def _torch_export(module: nn.Module, example: Tensor, axes: dict[int, str]) -> bytes:
    program = torch.onnx.export(
        module, (example,), dynamic_shapes=(axes,), verbose=False,
        input_names=[INPUT], output_names=[OUTPUT], opset_version=OPSET,
    )  # fmt: skip
    assert program is not None
    return program.model_proto.SerializeToString()
