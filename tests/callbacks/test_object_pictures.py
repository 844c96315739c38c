import numpy as np
import pytest
import shapely
import torch
from PIL import Image
from torch.utils.data import DataLoader

import callbacks
from callbacks import drawing
from engine import Trainer
from engine.tasks import OBJECT_TASKS, SegmentationTask
from imagery import Objects
from models.object_model import ObjectModel

NAMES = ["background", "house", "$tent\\"]
_, HOUSE, TENT = drawing.class_colours(3)
WHITE, BOX = (255, 255, 255), (90, 220, 255)
KINDS = {
    "detection": callbacks.ObjectDetectionResultCallback,
    "polygon_rnn": callbacks.PolygonRNNResultCallback,
    "polymapper": callbacks.ModPolyMapperResultCallback,
}


class Fixed(ObjectModel):
    """Finds a sure house and a doubtful tent, as triangles in the upper right halves of their boxes."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.outliner = kind, torch.nn.Linear(1, 1)
        self.outliner.head = torch.nn.Identity()
        self.outliner.head.max_vertices = 8

    def losses(self, encoded, targets):
        return {"term": self.outliner.bias.sum()}

    def find(self, encoded, boxes, min_score):
        boxes = torch.tensor([[2.0, 2, 12, 12], [18, 18, 28, 28]])
        found = {"boxes": boxes, "labels": torch.tensor([1, 2]), "scores": torch.tensor([0.9, 0.3])}
        rings = {"rings": boxes[:, [[0, 1], [2, 1], [2, 3]]], "vertex_counts": torch.tensor([3, 3])}
        return [found if self.kind == "detection" else found | rings] * len(encoded)


def drawn(tmp_path, kind, empty=False, **options):
    """The panels' titles, a reader of each at the image's (x, y), and the legend."""
    results = []

    class Recording(KINDS[kind]):
        side = 128

        def panels(self, *arguments):
            results.append(super().panels(*arguments))
            return results[-1]

    truth = Objects.of([shapely.box(4, 4, 14, 14), shapely.box(16, 16, 30, 30)], [1, 2])[: 0 if empty else 2]
    loader = DataLoader([{"image": torch.zeros(3, 32, 32), "objects": truth}] * 3, 2)
    task = OBJECT_TASKS[kind](Fixed(kind), class_names=NAMES)
    task.compare = lambda *_: None  # Scoring would compile its loops first.
    Trainer([Recording(**options)], output_dir=tmp_path, max_epochs=1).fit(task, loader, loader)
    panels, legend = results[0]
    readers = [lambda x, y, panel=panel: tuple(panel[4 * y, 4 * x]) for panel in panels.values()]
    return list(panels), *readers, dict(legend)


def test_boxes_are_drawn_in_their_class_colours_from_the_threshold_on(tmp_path):
    titles, truth, found, legend = drawn(tmp_path, "detection")
    assert titles == ["Truth: 2", "Prediction: 1 with a score of 0.5 or more"]
    assert legend == {"house": HOUSE, "$tent\\": TENT}
    assert (truth(4, 9), truth(30, 20), found(2, 7), found(18, 23)) == (HOUSE, TENT, HOUSE, (0, 0, 0))
    assert drawn(tmp_path, "detection", threshold=0.2)[2](18, 23) == TENT
    assert Image.open(tmp_path / "image_logs/detection_02_val_epoch_001.png").width > 256


def test_polygons_are_drawn_with_their_vertices(tmp_path):
    _, truth, found, legend = drawn(tmp_path, "polygon_rnn")
    assert (truth(4, 4), truth(4, 9)) == (WHITE, HOUSE) and legend["vertex"] == WHITE
    assert (found(12, 2), found(7, 7), found(23, 23), found(2, 7)) == (WHITE, HOUSE, TENT, (0, 0, 0))


def test_a_polymapper_shows_boxes_polygons_and_scores_on_request(tmp_path):
    _, _, found, legend = drawn(tmp_path, "polymapper", empty=True)
    assert (found(2, 7), found(4, 4), found(12, 2)) == (BOX, HOUSE, WHITE) and list(legend) == [
        "house",
        "box",
        "vertex",
    ]
    plain = np.array(Image.open(tmp_path / "image_logs/polymapper_03_val_epoch_001.png"))
    drawn(tmp_path, "polymapper", empty=True, show_label_scores=True)
    assert 20 < (plain != Image.open(tmp_path / "image_logs/polymapper_03_val_epoch_001.png")).any(2).sum() < 400


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match="between 0 and 1, not 50"):
        callbacks.ModPolyMapperResultCallback(threshold=50)
    loader = DataLoader([{"image": torch.zeros(2, 4, 4), "mask": torch.zeros(4, 4).long()}])
    task = SegmentationTask(torch.nn.Conv2d(2, 2, 1), torch.nn.CrossEntropyLoss(), class_names="ab")
    with pytest.raises(ValueError, match="ObjectDetectionResultCallback draws 'objects'"):
        Trainer([callbacks.ObjectDetectionResultCallback()], output_dir=tmp_path, max_epochs=1).fit(
            task, loader, loader
        )
