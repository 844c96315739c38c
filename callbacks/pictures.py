"""Pictures of the same validation samples, epoch after epoch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from callbacks import drawing
from callbacks.drawing import IGNORED, Legend
from callbacks.reporter import Reporter, class_names, publish_picture
from engine import Event, State, on
from imagery import IGNORE, Objects

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MAPS = ("interior", (60, 140, 255)), ("edge", (255, 70, 60)), ("vertex", (255, 255, 255))
_WRONG, _FIELD = (255, 0, 0), (255, 235, 60)

Panels = dict[str, np.ndarray]


@dataclass
class Sample:
    batch: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    objects: tuple[Objects, Objects] | None = None  # The true and the predicted ones, for an object model.


class ImageSegmentationResultCallback(Reporter):
    """Draws the image, the true and the predicted classes, and the errors, for `n_samples` (a batch by default).

    The samples are spread over the validation set and taken from its own pass, so the model runs no more than before.
    A subclass changes the picture with `panels`.
    """

    folder_name = "image_logs"
    kind = "segmentation"
    batch_keys: tuple[str, ...] = ("image", "mask")
    output_keys: tuple[str, ...] = ("seg",)
    side = 320  # About how large a small sample is drawn.

    def __init__(
        self,
        n_samples: int | None = None,
        output_path: str | None = None,
        normalized_input: bool = True,
        norm_params: Mapping[str, Sequence[float]] | None = None,
        log_every_k_epochs: int = 1,
    ) -> None:
        super().__init__(log_every_k_epochs, output_path)
        if n_samples is not None and n_samples < 1:
            raise ValueError(f"n_samples must be 1 or more, not {n_samples}")
        if unknown := set(norm_params or ()) - {"mean", "std"}:
            raise ValueError(f"norm_params takes mean and std, not {unknown.pop()!r}")
        self.n_samples, self.normalized_input, self.norm_params = n_samples, normalized_input, dict(norm_params or {})

    def panels(self, state: State, photo: np.ndarray, sample: Sample) -> tuple[Panels, Legend]:
        """Titled H×W×3 pictures, and their legend. It runs on the drawing thread."""
        seg, truth = sample.outputs["seg"], sample.batch["mask"].reshape(photo.shape[:2]).astype(int)
        names = class_names(state, max(len(seg), 2))
        # A frame field's further channels are edges and corners, not classes.
        binary = len(seg) == 1 or "gt_polygons_image" in sample.batch
        predicted = (seg[0] > 0.5).astype(int) if binary else seg.argmax(0)
        colours = drawing.class_colours(len(names))
        wrong = (predicted != truth) & (truth != IGNORE)
        panels = {
            "Image": photo,
            "Truth": drawing.class_map(truth, colours),
            "Prediction": drawing.class_map(predicted, colours),
            "Errors": drawing.blend(photo, wrong[None], [_WRONG], 0.6),
        }
        shown = [index for index in np.union1d(truth, predicted) if index < len(names)]
        return panels, [*((names[index], colours[index]) for index in shown), ("wrong", _WRONG), ("ignored", IGNORED)]

    def sample(self, state: State, index: int) -> Sample:
        """What `panels` needs of one image of the batch."""
        return Sample(maps_of(state.batch, index), maps_of(state.outputs, index))

    @on(Event.EVAL_START, phase="val")
    def _start(self, state: State) -> None:
        self._kept: dict[int, Sample] = {}
        self._batch_size = getattr(state.eval_loader, "batch_size", None) or 0

    @on(Event.EVAL_BATCH_END, phase=("sanity", "val"))
    def _check(self, state: State) -> None:
        for holder, keys in (state.batch, self.batch_keys), (state.outputs, self.output_keys):
            if missing := [key for key in keys if not isinstance(holder, Mapping) or key not in holder]:
                raise ValueError(f"{type(self).__name__} draws {missing[0]!r}, which this task and model don't give.")

    @on(Event.EVAL_BATCH_END, phase="val")
    def _collect(self, state: State) -> None:
        if not self.is_due(state):
            return
        count = len(state.batch["image"])
        self._batch_size = max(self._batch_size, count)
        first = state.eval_batch_index * self._batch_size
        self._kept = {
            number: self._kept.get(number) or self.sample(state, number - first)
            for number in _spread({*self._kept, *range(first, first + count)}, self.n_samples or self._batch_size)
        }

    @on(Event.EVAL_END, phase="val")
    def _hand_over(self, state: State) -> None:
        if not self.is_due(state):
            return
        samples = {number: sample for kept in state.trainer.world.gather(self._kept) for number, sample in kept.items()}
        self._kept = {}
        if state.rank == 0:
            chosen = [samples[number] for number in sorted(_spread(set(samples), self.n_samples or self._batch_size))]
            self.in_background(
                state, partial(self._draw, state, chosen, self.folder(state), self.stem(state), state.step)
            )

    def _draw(self, state: State, samples: list[Sample], folder: Path, stem: str, step: int) -> None:
        preprocessing = getattr(state.task, "preprocessing", None)
        scaling = {key: getattr(preprocessing, key, value) for key, value in (("mean", 0), ("std", 1))}
        mean, std = (np.reshape(value, (-1, 1, 1)) for value in (scaling | self.norm_params).values())
        for number, sample in enumerate(samples, 1):
            image = sample.batch["image"] * std + mean if self.normalized_input else sample.batch["image"]
            photo = drawing.true_colour(image, getattr(preprocessing, "band_names", ()))
            panels, legend = self.panels(state, photo, sample)
            picture = drawing.sheet(
                {title: drawing.enlarge(panel, self.side) for title, panel in panels.items()}, legend
            )
            path = folder / f"{self.kind}_{number:02d}_{stem}.png"
            publish_picture(state, picture, path, f"{self.kind}/{number:02d}", step)


class FrameFieldResultCallback(ImageSegmentationResultCallback):
    """Draws the image, and the true and the predicted interiors, edges and vertices."""

    kind = "frame_field"
    batch_keys = ("image", "gt_polygons_image")

    def panels(self, state: State, photo: np.ndarray, sample: Sample) -> tuple[Panels, Legend]:
        channels, legend = _predicted_maps(state, sample)
        dark, colours = np.full_like(photo, 20), [colour for _, colour in legend]
        truth = drawing.blend(dark, sample.batch["gt_polygons_image"][channels], colours)
        if "valid" in sample.batch:
            truth[~sample.batch["valid"].reshape(truth.shape[:2])] = IGNORED
        panels = {"Image": photo, "Truth": truth, "Prediction": drawing.blend(dark, sample.outputs["seg"], colours)}
        return panels, [*legend, ("ignored", IGNORED)]


class FrameFieldOverlayedResultCallback(ImageSegmentationResultCallback):
    """Draws the predicted maps and the frame field's crosses over the image."""

    kind = "overlay"
    batch_keys = ("image",)
    output_keys = ("seg", "crossfield")
    side = 800

    def panels(self, state: State, photo: np.ndarray, sample: Sample) -> tuple[Panels, Legend]:
        _, legend = _predicted_maps(state, sample)
        tinted = drawing.blend(photo, sample.outputs["seg"], [colour for _, colour in legend], 0.45)
        crossed = drawing.with_crosses(drawing.enlarge(tinted, self.side), sample.outputs["crossfield"], _FIELD)
        return {"Prediction": crossed}, [*legend, ("frame field", _FIELD)]


def _predicted_maps(state: State, sample: Sample) -> tuple[list[int], Legend]:
    channels = list(getattr(state.model, "seg_channels", range(len(sample.outputs["seg"]))))
    return channels, [_MAPS[channel] for channel in channels]


def _spread(numbers: set[int], count: int) -> list[int]:
    """Numbers whose multiples of the golden ratio fall nearest one point are evenly spaced, however many there are."""
    return sorted(numbers, key=lambda number: (number * _GOLDEN_RATIO + 0.5) % 1)[:count]


def maps_of(tensors: Mapping[str, object], index: int) -> dict[str, np.ndarray]:
    return {
        # A copy, since a view would keep the whole batch alive.
        key: value[index].to("cpu", torch.float32 if value.is_floating_point() else value.dtype, copy=True).numpy()
        for key, value in tensors.items()
        if isinstance(value, torch.Tensor) and value.ndim >= 3
    }
