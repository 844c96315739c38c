"""The handlers that only watch: reports, pictures, learning rates and the profiler."""

import json
import threading
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import classification_report
from torch import nn
from torch.utils.data import DataLoader

import callbacks
from callbacks import drawing, profiler
from callbacks.reporter import BACKLOG
from engine import Event, Handler, Schedule, Task, Trainer, on
from engine.tasks import ClassificationTask, FrameFieldTask, SegmentationTask
from imagery import IGNORE, Preprocessing

NAMES = ["water", "cost $\\bad{ and $", "forêt / wood", "never"]


class Echo(nn.Module):
    """Gives its input as the scores."""

    def __init__(self, read=lambda image: image):
        super().__init__()
        self.read, self.unused = read, nn.Parameter(torch.zeros(()))

    def forward(self, image):
        return self.read(image + 0 * self.unused)


class Received(Handler):
    def __init__(self):
        self.images, self.files = [], []

    @on(Event.FIT_START)
    def nothing(self, state): ...

    def log_image(self, name, image, step):
        self.images.append((name, step, threading.current_thread()))

    def log_artifact(self, path):
        self.files.append(path)


def labelled(true, predicted, key="mask"):
    scores = torch.eye(4)[torch.as_tensor(predicted)].movedim(-1, 1)
    scores = scores if key == "mask" else scores[..., None, None]
    return [{"image": image, key: target} for image, target in zip(scores, torch.as_tensor(true), strict=True)]


def run(folder, handlers, samples=None, task=None, **settings):
    loader = DataLoader(samples or labelled([[[0, 1]]] * 2, [[[0, 2]]] * 2), 2)
    task = task or SegmentationTask(Echo(), nn.CrossEntropyLoss(), class_names=NAMES)
    return Trainer(handlers, output_dir=folder, **{"max_epochs": 1, **settings}).fit(task, loader, loader)


def files(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("key", ["mask", "label"])
def test_the_report_is_scikit_learns_on_every_scored_pixel_or_sample(tmp_path, key):
    true, predicted = np.random.default_rng(0).integers(3, size=(2, 7, 5, 5) if key == "mask" else (2, 41))
    task, received = None, Received()
    if key == "mask":
        true[:, 0] = IGNORE
    else:
        task = ClassificationTask(Echo(lambda image: image.flatten(1)), class_names=NAMES)
    run(tmp_path, [callbacks.ClassificationReportCallback(), received], labelled(true, predicted, key), task)
    scored = true != IGNORE
    expected = classification_report(true[scored], predicted[scored], target_names=NAMES[:3], digits=4)
    assert received.files == [tmp_path / "classification_reports" / "val_epoch_001.txt"]
    assert received.files[0].read_text("utf-8") == expected + "\nAbsent, and left out of the averages: never\n"


@pytest.mark.parametrize(
    ("normalize", "first_row"), [(True, [2 / 3, 1 / 3]), ("pred", [1, 1 / 2]), ("all", [1 / 2, 1 / 4]), (None, [2, 1])]
)
def test_the_matrix_and_its_scalars_by_hand(tmp_path, monkeypatch, normalize, first_row):
    drawn = []
    monkeypatch.setattr(
        "callbacks.heatmap.heatmap", lambda values, *_: drawn.append(values) or np.zeros((1, 1, 3), "u1")
    )
    samples = labelled([[[0, 0, 0, 1, IGNORE]]], [[[0, 0, 1, 1, 2]]])
    state = run(tmp_path, [callbacks.ConfusionMatrixCallback(4, "abcd", normalize)], samples)
    assert [values[0, :2].tolist() for values in drawn] == [pytest.approx(first_row)]
    logged = [state.metrics[f"{metric}_{name}/val"] for metric in ("accuracy", "precision") for name in "abd"]
    assert logged == pytest.approx([2 / 3, 1, np.nan, 1, 1 / 2, np.nan], nan_ok=True)


def test_the_heatmap_takes_any_class_name_and_is_drawn_off_the_training_thread(tmp_path):
    received = Received()
    state = run(tmp_path, [callbacks.ConfusionMatrixCallback(figsize=[5, 4]), received])
    state.trainer.test(state.task, state.train_loader)
    assert files(tmp_path / "confusion_matrices") == ["test.png", "val_epoch_001.png"]
    assert Image.open(tmp_path / "confusion_matrices" / "test.png").size == (400, 320)
    assert [image[:2] for image in received.images] == [("confusion_matrix/val", 1), ("confusion_matrix/test", 1)]
    assert threading.current_thread() not in [image[2] for image in received.images]


@on(Event.TRAIN_EPOCH_END, every=4)
def stop_after_four_epochs(state):
    state.stop()


@pytest.mark.parametrize(
    ("settings", "others", "epochs"),
    [({}, [], [3, 6, 7]), ({"check_val_every_n_epoch": 2}, [], [4, 6, 7]), ({}, [stop_after_four_epochs], [3, 4])],
)
def test_reports_come_at_their_interval_and_at_the_end(tmp_path, settings, others, epochs):
    run(tmp_path, [callbacks.ClassificationReportCallback(log_every_n_epochs=3), *others], max_epochs=7, **settings)
    assert files(tmp_path / "classification_reports") == [f"val_epoch_00{epoch}.txt" for epoch in epochs]


class Recording(callbacks.ImageSegmentationResultCallback):
    side = 1

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.drawn = []

    def panels(self, state, photo, sample):
        self.drawn.append((sample, *super().panels(state, photo, sample)))
        return self.drawn[-1][1:]


def test_pictures_show_the_same_spread_out_samples_each_epoch(tmp_path):
    samples = labelled([[[0]]] * 60, [[[0]]] * 60)
    for number, sample in enumerate(samples):
        sample["image"] += number
    handler, received = Recording(4), Received()
    run(tmp_path, [handler, received], samples, max_epochs=2, limit_train_batches=1, precision="bf16")
    numbers = [sample.batch["image"].min() for sample, *_ in handler.drawn]
    assert numbers[:4] == numbers[4:] and np.diff(numbers[:4]).min() >= 8
    assert len(files(tmp_path / "image_logs")) == 8
    assert [image[:2] for image in received.images[3:5]] == [("segmentation/04", 1), ("segmentation/01", 2)]


def test_the_panels_match_their_legend(tmp_path):
    handler = Recording()
    run(tmp_path, [handler], labelled([[[0, 1, IGNORE]]], [[[0, 2, 1]]]))
    [(_, panels, legend)] = handler.drawn
    name_of = {colour: name for name, colour in legend}
    assert [name_of[tuple(pixel)] for pixel in panels["Truth"][0]] == [*NAMES[:2], "ignored"]
    assert [name_of[tuple(pixel)] for pixel in panels["Prediction"][0]] == [NAMES[0], NAMES[2], NAMES[1]]
    assert (panels["Errors"] != panels["Image"]).any(2).tolist() == [[False, True, False]]


def test_the_image_is_shown_as_it_was_before_normalising(tmp_path):
    bands = Preprocessing(("nir", "blue", "green", "red"), "uint16", (9, 1, 2, 3), (1, 2, 4, 8), (0,) * 4, (1,) * 4)
    task = SegmentationTask(Echo(), nn.CrossEntropyLoss(), class_names=NAMES, preprocessing=bands)
    handler = Recording()
    run(tmp_path, [handler], labelled([[[0] * 4]], [[[0, 1, 2, 3]]]), task)
    assert handler.drawn[0][1]["Image"][0].tolist() == [[0, 0, 0], [0, 0, 255], [0, 255, 0], [255, 0, 0]]


@pytest.mark.parametrize("bands", [1, 2, 14])
@pytest.mark.parametrize("values", [[0, 5000], [7, 7], [np.nan, np.nan]])
def test_any_bands_and_values_make_a_picture(bands, values):
    expected = {0: [0, 255], 7: [0, 0]}.get(values[0], drawing.IGNORED[:2])
    picture = drawing.true_colour(np.tile(np.float32(values), (bands, 1, 1)))
    assert picture[0].T.tolist() == [list(expected)] * 3


def test_crosses_point_along_the_frame_field():
    u = np.exp(1j * np.radians(30))
    c0, c2 = (u * 1j * u) ** 2, -(u**2 + (1j * u) ** 2)
    field = np.reshape([c0.real, c0.imag, c2.real, c2.imag], (4, 1, 1))
    rows, columns = drawing.with_crosses(np.zeros((200, 200, 3), "u1"), field, (9, 9, 9), 200)[..., 0].nonzero()
    arms = rows - 100 + 1j * (columns - 100)
    angles = np.degrees(np.angle(arms[abs(arms) > 40])) % 180
    assert set((angles / 10).round() * 10) == {30, 120}


def test_frame_field_pictures(tmp_path):
    model = Echo(lambda image: {"seg": image[:, :3].sigmoid(), "crossfield": image})
    maps = {
        "image": torch.randn(4, 20, 30),
        "gt_polygons_image": torch.rand(3, 20, 30),
        "gt_field": torch.ones(2, 20, 30),
    }
    kinds = "ImageSegmentationResultCallback", "FrameFieldResultCallback", "FrameFieldOverlayedResultCallback"
    handlers = [getattr(callbacks, kind)() for kind in kinds]
    run(tmp_path, handlers, [{**maps, "mask": torch.zeros(20, 30, dtype=torch.long)}], FrameFieldTask(model))
    expected = [f"{kind}_01_val_epoch_001.png" for kind in ("frame_field", "overlay", "segmentation")]
    assert files(tmp_path / "image_logs") == expected


def test_training_runs_ahead_of_slow_drawing_but_not_without_bound(tmp_path):
    go, behind = threading.Semaphore(0), []

    class Slow(Recording):
        def panels(self, *arguments):
            assert go.acquire(timeout=60)
            return super().panels(*arguments)

    @on(Event.TRAIN_EPOCH_END)
    def allow_one(state):
        behind.append(state.epoch - len(handler.drawn))
        if state.epoch >= BACKLOG:
            go.release(BACKLOG if state.epoch == 6 else 1)

    handler = Slow(1)
    run(tmp_path, [handler, allow_one], max_epochs=6)
    assert behind == [1, 2, 2, 2, 2, 2] and len(handler.drawn) == 6


def test_a_picture_that_cannot_be_written_costs_a_warning_and_not_the_run(tmp_path, caplog):
    (tmp_path / "image_logs").touch()
    assert run(tmp_path, [Recording()], max_epochs=2).epoch == 2
    assert "Recording could not write its output" in caplog.text


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (partial(callbacks.ConfusionMatrixCallback, 6), "num_classes gives 6 classes, but the task has 4"),
        (partial(callbacks.ClassificationReportCallback, class_names=["a"]), "class_names gives 1"),
        (partial(callbacks.ConfusionMatrixCallback, normalize="rows"), "not 'rows'"),
        (callbacks.FrameFieldOverlayedResultCallback, "draws 'crossfield'"),
        (partial(callbacks.FrameFieldResultCallback, log_every_k_epochs=0), "1 epoch or more"),
    ],
)
def test_mistakes_are_named_by_the_sanity_check(tmp_path, handler, message):
    with pytest.raises(ValueError, match=message):
        run(tmp_path, [handler()], max_epochs=0)


@pytest.mark.parametrize(("interval", "steps"), [("step", [2, 3, 4, 6]), ("epoch", [3, 6])])
def test_each_logged_rate_is_the_one_that_its_step_used(tmp_path, interval, steps):
    model, logged = nn.Linear(1, 1), []
    optimizer = torch.optim.AdamW([{"params": model.weight, "name": "encoder", "lr": 0.5}, {"params": model.bias}], 1)

    @on(Event.CHECKPOINT)
    def watch(state):
        if "lr/encoder" in state.fresh:
            logged.append([state.step, *map(state.fresh.get, ("lr/encoder", "lr/group_1", "momentum/encoder"))])

    monitor = callbacks.LearningRateMonitor(interval, log_momentum=True)
    halving = Schedule(partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5), "step")
    trainer = Trainer([monitor, watch], output_dir=tmp_path, max_epochs=2, log_every_n_steps=2)
    trainer.fit(Task(model, nn.MSELoss()), [(torch.ones(1, 1),) * 2] * 3, optimizer=optimizer, schedules=[halving])
    assert logged == [[step, 0.5**step, 0.5 ** (step - 1), 0.9] for step in steps]


def test_the_profiler_charges_each_part_with_its_own_time(tmp_path, monkeypatch):
    clock = [0]

    def spend(seconds, result=None):
        clock[0] += seconds
        return result

    class Batches:
        def __iter__(self):
            return (spend(1, (torch.ones(1, 1),) * 2) for _ in count())

    @on(Event.TRAIN_BATCH_END)
    def dawdle(state):
        spend(32)

    monkeypatch.setattr(profiler, "perf_counter", lambda: clock[0])
    model = Echo(partial(spend, 2))
    model.unused.register_hook(partial(spend, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: spend(16))
    task, handler = Task(model, lambda outputs, _: spend(4, outputs.sum())), callbacks.Profiler(trace_steps=1)
    trainer = Trainer([dawdle, handler], output_dir=tmp_path, max_steps=6)
    trainer.fit(task, Batches(), [(torch.ones(1, 1),) * 2], optimizer=optimizer)
    spent = {part: seconds for part, seconds in handler.seconds.items() if seconds}
    each_step = {"data": 1, "forward": 2, "loss": 4, "backward": 8, "optimizer": 16, "dawdle": 32}
    assert spent == {part: 4 * seconds for part, seconds in each_step.items()} | {"validation": 6}
    assert (tmp_path / "profile.txt").read_text().splitlines()[1].split() == ["dawdle", "32000.00", "ms", "49.6%"]
    names = [event.get("name") for event in json.loads((tmp_path / "trace-rank0.json").read_text())["traceEvents"]]
    assert names.count("forward") == 1
    assert "forward" not in vars(model) and "step" not in vars(task) and trainer.events.around is None
