"""The training loop.

`fit` runs epochs, an epoch runs batches, and one batch or several make an update. After each update and each epoch the
state is whole: `context.settle` then lets handlers stop the run or save it, and a resumed run starts there.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from engine import checkpoint, evaluation
from engine.assembly import assemble
from engine.context import Context
from engine.devices import set_arithmetic
from engine.errors import ConfigError
from engine.events import Dispatcher, Event
from engine.feed import Feed
from engine.randomness import Draw
from engine.schedules import Schedule
from engine.settings import Settings
from engine.state import State
from engine.task import TOTAL, Task
from engine.world import World

Loader = Iterable[Any]


class Trainer:
    """Runs a `Task` over loaders, and tells its handlers what happens. Other keywords are the `Settings`."""

    state: State

    def __init__(
        self,
        handlers: Iterable[Any] = (),
        *,
        output_dir: str | Path = "runs/default",
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self.settings = Settings(**settings)
        self.handlers = list(handlers)
        self.events = Dispatcher(self.handlers)
        self.world = World(self.settings)
        set_arithmetic(self.settings, self.world.device)
        self.output_dir, self.seed, self.config = Path(output_dir), seed, dict(config or {})
        # A monitored metric that is still missing after this many epochs is a mistake.
        self.epochs_to_log_everything = math.lcm(
            self.settings.check_val_every_n_epoch, self.events.longest_epoch_interval()
        )

    def fit(
        self,
        task: Task,
        train_loader: Loader,
        val_loader: Loader | None = None,
        *,
        optimizer: torch.optim.Optimizer | None = None,
        schedules: Sequence[Schedule] = (),
        warmup_epochs: float = 0,
        resume_from: str | Path | None = None,
    ) -> State:
        """Train until a limit is reached or a handler stops the run. The default optimizer is AdamW at 1e-3."""
        settings = self.settings
        train = Feed(train_loader, self.world, self.seed, settings.limit_train_batches, training=True)
        val = self._feeds(val_loader, settings.limit_val_batches)
        context = self._start(task)
        state = context.state
        state.validates = bool(val)
        self._updater, self._schedules, self._snapshot = assemble(context, train, optimizer, schedules, warmup_epochs)
        if resume_from:
            self._snapshot.restore(Path(resume_from))
        with context.running(fitting=True):
            context.emit(Event.FIT_START)
            self._snapshot.check()  # State that can't be saved fails now, and not after an epoch.
            if val and settings.num_sanity_val_steps and not resume_from:
                evaluation.check_sanity(context, val)
            context.agree()
            while not state.stop_reason and (state.validation_due or not self._limit_reached()):
                whole_epoch = self._train_epoch(train)
                if not state.stop_reason:
                    self._close_epoch(val, whole_epoch)
                    context.settle(Event.CHECKPOINT)
            self._updater.guard.require_progress()
            context.settle(Event.FIT_END)
        return state

    def _train_epoch(self, train: Feed) -> bool:
        """Train on what is left of the epoch, and return whether its end was reached."""
        context, state, updater, emit = self._context, self.state, self._updater, self.events.emit
        state.task.epoch = state.epoch
        if state.validation_due and self._limit_reached():  # Resumed with only the last validation left.
            return state.batch_index == train.rounds
        if state.batch_index == 0:
            context.generators.seed(Draw.EPOCH_START, state.epoch)
            context.recorder.start_epoch()
            emit(Event.TRAIN_EPOCH_START, state)
        accumulate = self.settings.accumulate_grad_batches
        batches = train.for_training(state.epoch, state.batch_index, accumulate, pairs=updater.has_batch_norm)
        for batch, factor, completes_update in batches:
            context.generators.seed(Draw.BATCH, state.epoch, state.batch_index)
            state.batch = context.prepare(batch)
            emit(Event.TRAIN_BATCH_START, state)
            losses, state.outputs = updater.backward(state.batch, factor, completes_update)
            state.loss = losses[TOTAL]
            if factor:  # At 0, the batch only keeps this rank in step with the others.
                context.recorder.add_batch(losses, state.outputs, state.batch)
            emit(Event.TRAIN_BATCH_END, state)
            state.batch_index += 1
            if completes_update:
                self._update()
                context.settle(Event.CHECKPOINT)
                if state.stop_reason or self._limit_reached():
                    return state.batch_index == train.rounds
        if not state.batch_index:
            raise ConfigError(
                f"The training loader gave no batch in epoch {state.epoch + 1}. Is it a used-up iterator?"
            )
        return True

    def _update(self) -> None:
        """Step, unless there was inf or NaN. A GPU keeps that verdict to itself until the next logging step."""
        state, updater, recorder = self.state, self._updater, self._context.recorder
        updater.unscale()
        self.events.emit(Event.GRADIENTS_READY, state)
        spoiled = updater.update()
        recorder.end_update(spoiled)
        state.validation_due = True
        if spoiled is True:
            return
        state.step += 1
        self.events.emit(Event.OPTIMIZER_STEP, state)
        if state.step % self.settings.log_every_n_steps == 0:
            updater.guard.review()
            recorder.publish_steps()
        self._schedules.advance("step", state.step)

    def _close_epoch(self, val: Mapping[str, Feed], whole: bool) -> None:
        """Validate and end the epoch. One that a limit cut short is validated too, but stays open."""
        context, state = self._context, self.state
        last = self._limit_reached() or state.epoch + 1 == self.settings.max_epochs
        due = last or (state.epoch + 1) % self.settings.check_val_every_n_epoch == 0
        self._updater.guard.review()
        context.recorder.publish_epoch()
        if val and due and evaluation.evaluate(context, val, "val") is None:
            return  # Interrupted, so the validation stays due.
        state.validation_due = False
        if whole:
            context.generators.seed(Draw.EPOCH_END, state.epoch)
            state.epoch, state.batch_index = state.epoch + 1, 0
            context.emit(Event.TRAIN_EPOCH_END)
            context.recorder.publish()
            self._schedules.advance("epoch", state.epoch)

    def _limit_reached(self) -> bool:
        state, limits = self.state, self.settings
        return (
            (limits.max_steps is not None and state.step >= limits.max_steps)
            or (limits.max_epochs is not None and state.epoch >= limits.max_epochs)
            or (limits.max_time is not None and state.elapsed >= limits.max_time.total_seconds())
        )

    def validate(self, task: Task, loader: Loader | Mapping[str, Loader]) -> dict[str, float]:
        return self._score(task, self._feeds(loader, self.settings.limit_val_batches), "val", None)

    def test(
        self, task: Task, loader: Loader | Mapping[str, Loader], weights: str | Path | None = None
    ) -> dict[str, float]:
        """Score one loader, or several named regions, with a checkpoint's `weights` if they are given."""
        return self._score(task, self._feeds(loader, self.settings.limit_test_batches), "test", weights)

    def predict(self, task: Task, loader: Loader, collect: bool = True) -> list[Any]:
        """Predict every batch that this rank is given. Leave large outputs to handlers, with `collect=False`."""
        context = self._attach(task)
        with context.running():
            return evaluation.predict(context, loader, collect)

    def save_checkpoint(self, *paths: str | Path, weights_only: bool = False) -> None:
        """Write the whole state. All ranks call this together: after `fit`, or through `state.when_settled`."""
        self._updater.guard.review()
        self._snapshot.save([Path(path) for path in paths], weights_only)

    def _score(self, task: Task, feeds: Mapping[str, Feed], phase: str, weights: str | Path | None) -> dict[str, float]:
        context = self._attach(task)
        if weights:
            self.state.eval_model.load_state_dict(checkpoint.read(weights)["state_dict"])
        with context.running():
            results = evaluation.evaluate(context, feeds, phase) if feeds else None
            context.run_deferred(Event.EVAL_END)
        return results or {}

    def _feeds(self, loaders: Loader | Mapping[str, Loader] | None, limit: float | None) -> dict[str, Feed]:
        if loaders is None or limit == 0:
            return {}
        named = loaders if isinstance(loaders, Mapping) else {"": loaders}
        return {name: Feed(loader, self.world, self.seed, limit, training=False) for name, loader in named.items()}

    def _attach(self, task: Task) -> Context:
        """Go on with the state of the last `fit` if it was of this task, so that its EMA weights are used."""
        if not hasattr(self, "state") or self.state.task is not task:
            task.setup(self._start(task).state)
        self.state.stop_request = None
        return self._context

    def _start(self, task: Task) -> Context:
        self._context = Context(self, task)
        self.state = self._context.state
        return self._context
