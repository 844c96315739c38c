"""From a checkpoint's model to a Network that PyTorch runs, and from there to ONNX."""

import contextlib
import math
from dataclasses import replace

import numpy as np
import torch
from onnx import ModelProto, helper

from engine.bundle import Bundle
from engine.prediction.exporters import AnySize, torch_export, trace
from engine.prediction.graph import streamlined
from engine.prediction.network import METADATA_KEY, Network, onnx_network
from imagery.tiling import STRIDE
from models import speed_up

LARGE_WINDOW = 1024
USUAL_CROP = 256
TOLERANCE = 1e-3


class ExportError(ValueError):
    """ONNX can't express this model."""


class Converter:
    def __init__(self, bundle: Bundle) -> None:
        card = self.card = bundle.card
        if card.finds_objects:
            raise ExportError(
                f"a model of the task {card.task} can't be exported to ONNX: "
                "`mansard predict` runs its checkpoint, with PyTorch"
            )
        self.module = bundle.network().eval()
        crop = card.crop_size or USUAL_CROP
        if card.task == "classification":
            size = card.preprocessing.get("size")
            window, self._sizes = crop, [size, size] if size else [(crop, crop), (crop + 32, crop + 64)]
        else:
            multiple, window = self._probe(bundle.multiple, crop)
            self.module = AnySize(self.module, multiple, takes_one_size=multiple == window).eval()
            self._sizes = [(min(height, window), min(width, window)) for height, width in ((59, 91), (131, 45))]
        speed_up(self.module)
        channels = self._run(self._noise(1, *self._sizes[0])).shape[1]
        self._network = Network(self._run, card, _output_names(bundle, channels), window, "PyTorch on cpu")

    def pytorch(self, device: str) -> Network:
        self.module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return replace(self._network, run=lambda images: self._run(images, device), runtime=f"PyTorch on {device}")

    def onnx(self, patient: bool = True) -> bytes:
        """An export that gives PyTorch's answer, also for another batch and window size than it was made from.

        Tracing takes a second. If that fails, a `patient` export tries torch.export, which may take minutes.
        """
        example, check = self._noise(2, *self._sizes[0]), self._noise(1, *self._sizes[1])
        fixed = self._sizes[0] == self._sizes[1] and self.card.task == "classification"
        axes = {0: "batch"} if fixed else {0: "batch", 2: "height", 3: "width"}
        reasons = []
        for exporter in (trace, torch_export) if patient else (trace,):
            try:
                model = exporter(self.module, torch.from_numpy(example), axes)
                helper.set_model_props(model, {METADATA_KEY: self._network.metadata()})
                with contextlib.suppress(Exception):  # Then the plain graph will do.
                    return self._verified(streamlined(model, example), check)
                return self._verified(model, check)
            except Exception as error:  # The exporters and the runtime raise errors of every kind.
                reasons.append(str(error).strip().partition("\n")[0][:200] or type(error).__name__)
        raise ExportError(f"the model can't be exported to ONNX ({reasons[0]})")

    def _verified(self, model: ModelProto, images: np.ndarray) -> bytes:
        content = model.SerializeToString()
        answer, expected = onnx_network(content, "the export").run(images), self._run(images)
        if answer.shape != expected.shape or not np.allclose(answer, expected, rtol=0, atol=TOLERANCE):
            raise ExportError("its export gives other results than PyTorch")
        return content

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
                self._run(self._noise(1, step, step))
                before, after = (self._run(strip)[..., :STRIDE] for strip in (plain, changed))
                is_local = np.allclose(before, after, 1e-6, 0)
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
