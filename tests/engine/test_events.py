import subprocess
import sys

import pytest

from engine import Event, Handler, Trainer, on


def recorder(seen, *events, **filters):
    def subscribe(event):
        return on(event, **filters)(lambda state: seen.append((event.name, state.phase, state.epoch, state.step)))

    return [subscribe(event) for event in events or Event]


def test_events_come_in_the_documented_order(line):
    task, loader = line(samples=8)
    seen = []
    trainer = Trainer(recorder(seen), max_epochs=1, accumulate_grad_batches=2, limit_val_batches=1)
    trainer.fit(task, loader, loader)
    trainer.predict(task, [next(iter(loader))])
    assert seen == [
        ("FIT_START", "train", 0, 0),
        ("TRAIN_EPOCH_START", "train", 0, 0),
        *[("TRAIN_BATCH_START", "train", 0, 0), ("TRAIN_BATCH_END", "train", 0, 0)] * 2,
        ("GRADIENTS_READY", "train", 0, 0),
        ("OPTIMIZER_STEP", "train", 0, 1),
        ("CHECKPOINT", "train", 0, 1),
        ("EVAL_START", "val", 0, 1),
        ("EVAL_BATCH_END", "val", 0, 1),
        ("EVAL_END", "val", 0, 1),
        ("TRAIN_EPOCH_END", "train", 1, 1),
        ("CHECKPOINT", "train", 1, 1),
        ("FIT_END", "train", 1, 1),
        ("PREDICT_START", "predict", 1, 1),
        ("PREDICT_BATCH_END", "predict", 1, 1),
        ("PREDICT_END", "predict", 1, 1),
    ]


def test_the_sanity_check_reaches_only_who_asks_and_leaves_no_metric(line):
    task, loader = line()
    seen = []
    state = Trainer(recorder(seen, Event.EVAL_BATCH_END, phase="sanity"), max_epochs=1).fit(task, loader, loader)
    assert seen == [("EVAL_BATCH_END", "sanity", 0, 0)] * 2
    assert not any("sanity" in name for name in state.metrics)


def test_every_counts_steps_or_epochs(line):
    task, loader = line()
    steps, epochs = [], []
    handlers = recorder(steps, Event.OPTIMIZER_STEP, every=5) + recorder(epochs, Event.EVAL_END, every=2)
    Trainer(handlers, max_epochs=4).fit(task, loader, loader)
    assert [step for *_, step in steps] == [5, 10, 15]
    assert [step for *_, step in epochs] == [8, 16]


def test_handlers_run_in_the_order_given_and_overrides_stay_subscribed(line):
    calls = []

    class Parent(Handler):
        @on(Event.FIT_START)
        def zebra(self, state):
            calls.append("parent")

    class Child(Parent):
        def zebra(self, state):
            calls.append("override")

        @on(Event.FIT_START)
        def aardvark(self, state):
            calls.append("child")

    Trainer([Child(), Parent()], max_epochs=0).fit(*line())
    assert calls == ["override", "child", "parent"]


def test_a_handler_may_replace_the_batch(line):
    @on(Event.TRAIN_BATCH_START)
    def perfect(state):
        state.batch = state.batch[0], state.model(state.batch[0]).detach()

    assert Trainer([perfect], max_epochs=1).fit(*line()).metrics["loss/train"] == 0


def test_a_failure_names_the_handler_and_the_event(line):
    class Faulty(Handler):
        @on(Event.OPTIMIZER_STEP)
        def divide(self, state):
            return 1 / 0

    errors = []
    with pytest.raises(ZeroDivisionError, match=r"Faulty\.divide on OPTIMIZER_STEP"):
        Trainer([Faulty(), on(Event.EXCEPTION)(lambda state: errors.append(state.exception))]).fit(*line())
    assert isinstance(errors[0], ZeroDivisionError)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: on(Event.EVAL_END, phase="validation"), "unknown phase 'validation'"),
        (lambda: on(Event.FIT_END, every=2), "happens once"),
        (lambda: on(print), "one or more events"),
        (lambda: Trainer([Handler]), "is a class"),
        (lambda: Trainer([Handler()]), "subscribes to no event"),
    ],
)
def test_mistakes_in_subscribing_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_handlers_import_without_torch_and_the_trainer_without_rasterio():
    script = (
        "import sys; from engine import Event, Handler, State, on; from engine.config import load_config;"
        "assert 'torch' not in sys.modules; from engine import Trainer; assert 'rasterio' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
