"""Pictures of true and predicted objects."""

from collections.abc import Mapping, Sequence

import numpy as np
import shapely
from PIL import Image

from callbacks import drawing
from callbacks.drawing import Colour, Legend
from callbacks.pictures import ImageSegmentationResultCallback, Panels, Sample, maps_of
from callbacks.reporter import class_names
from engine import State
from imagery import Objects

_BOX, _VERTEX = (90, 220, 255), (255, 255, 255)


class ObjectResultCallback(ImageSegmentationResultCallback):
    """Draws the true objects beside the predicted ones, over the image and in their classes' colours."""

    batch_keys = ("image", "objects")
    output_keys = ()
    side = 768
    threshold = 0.0
    show_label_scores = False

    def sample(self, state: State, index: int) -> Sample:
        return Sample(maps_of(state.batch, index), {}, (state.batch["objects"][index], state.outputs[index]))

    def panels(self, state: State, photo: np.ndarray, sample: Sample) -> tuple[Panels, Legend]:
        assert sample.objects is not None
        truth, found = sample.objects
        found = found[found.scores >= self.threshold]
        shown = np.union1d(truth.labels, found.labels)
        names = class_names(state, shown.max(initial=1) + 1)
        colours = drawing.class_colours(len(names))
        large = drawing.enlarge(drawing.dimmed(photo), self.side)
        scale, panels = len(large) / len(photo), {}
        sure = f" with a score of {self.threshold:g} or more" if self.threshold else ""
        for title, objects in (f"Truth: {len(truth)}", truth), (f"Prediction: {len(found)}{sure}", found):
            canvas = Image.fromarray(large)
            marks = self.draw(state, canvas, objects, [colours[label] for label in objects.labels], scale)
            if self.show_label_scores and objects is found:
                centres = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2 * scale
                drawing.draw_tags(canvas, [f"{score:.2f}" for score in found.scores], centres)
            panels[title] = np.asarray(canvas)
        return panels, [*((names[label], colours[label]) for label in shown), *marks]

    def draw(self, state: State, canvas: Image.Image, objects: Objects, colours: list[Colour], scale: float) -> Legend:
        """Draw on the enlarged image, and return what the legend needs beside the classes."""
        drawing.draw_outlines(canvas, shapely.box(*objects.boxes.T), [_BOX] * len(objects), scale)
        drawing.draw_outlines(canvas, objects.polygons, colours, scale, width=2)
        return [("box", _BOX)]


class ObjectDetectionResultCallback(ObjectResultCallback):
    """Draws the boxes whose score reaches `threshold`, and the outlines of their masks if the model has any."""

    kind = "detection"

    def __init__(
        self,
        n_samples: int | None = None,
        output_path: str | None = None,
        normalized_input: bool = True,
        norm_params: Mapping[str, Sequence[float]] | None = None,
        log_every_k_epochs: int = 1,
        threshold: float = 0.5,
        show_label_scores: bool = False,
    ) -> None:
        super().__init__(n_samples, output_path, normalized_input, norm_params, log_every_k_epochs)
        if not 0 <= threshold <= 1:
            raise ValueError(f"the threshold must lie between 0 and 1, not {threshold}")
        self.threshold, self.show_label_scores = threshold, show_label_scores

    def draw(self, state: State, canvas: Image.Image, objects: Objects, colours: list[Colour], scale: float) -> Legend:
        if getattr(state.task, "kind", "detection") != "detection":
            return super().draw(state, canvas, objects, colours, scale)
        drawing.draw_outlines(canvas, shapely.box(*objects.boxes.T), colours, scale, width=2)
        return []


class PolygonRNNResultCallback(ObjectResultCallback):
    """Draws the true and the predicted polygons, with their vertices."""

    kind = "polygons"

    def draw(self, state: State, canvas: Image.Image, objects: Objects, colours: list[Colour], scale: float) -> Legend:
        drawing.draw_outlines(canvas, objects.polygons, colours, scale, width=2, dots=_VERTEX)
        return [("vertex", _VERTEX)]


class ModPolyMapperResultCallback(PolygonRNNResultCallback, ObjectDetectionResultCallback):
    """Draws the boxes whose score reaches `threshold`, each with its polygon and vertices."""

    kind = "polymapper"

    def __init__(
        self,
        n_samples: int | None = 16,
        output_path: str | None = None,
        normalized_input: bool = True,
        norm_params: Mapping[str, Sequence[float]] | None = None,
        log_every_k_epochs: int = 1,
        threshold: float = 0.5,
        show_label_scores: bool = False,
    ) -> None:
        super().__init__(
            n_samples, output_path, normalized_input, norm_params, log_every_k_epochs, threshold, show_label_scores
        )

    def draw(self, state: State, canvas: Image.Image, objects: Objects, colours: list[Colour], scale: float) -> Legend:
        drawing.draw_outlines(canvas, shapely.box(*objects.boxes.T), [_BOX] * len(objects), scale)
        return [("box", _BOX), *super().draw(state, canvas, objects, colours, scale)]
