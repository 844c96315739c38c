"""The training loop."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from engine import checkpoint
from engine.batches import to_device
from engine.errors import ConfigError
from engine.events import Dispatcher, Event
from engine.feed import Feed
from engine.modes import Modes, evaluating, start_training
from engine.randomness import Draw, Generators
from engine.recorder import Recorder, Tally
from engine.schedules import Schedule, Schedules
from engine.settings import Settings
from engine.snapshot import Snapshot
from engine.state import State
from engine.task import Task
from engine.updater import Updater, autocast, diverged
from engine.world import World

log = logging.getLogger(__name__)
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
        self.output_dir, self.seed, self.config = Path(output_dir), seed, dict(config or {})
        self.epochs_to_log_everything = math.lcm(
            self.settings.check_val_every_n_epoch, self.events.longest_epoch_interval()
        )
        self._generators = Generators(seed, self.world.rank, self.world.device)
        self._on_gpu = self.world.device.type != "cpu"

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
        state = self._set_up_training(task, train, optimizer, schedules, warmup_epochs)
        state.validates = bool(val)
        if resume_from:
            self._snapshot.restore(Path(resume_from))
        with self._running(fitting=True):
            self._emit(Event.FIT_START)
            self._snapshot.check()
            if val and settings.num_sanity_val_steps and not resume_from:
                self._check_sanity(val)
            self._agree()
            while not state.stop_reason and (state.validation_due or not self._limit_reached()):
                whole_epoch = self._train_epoch(train)
                if not state.stop_reason:
                    self._close_epoch(val, whole_epoch)
            if state.skipped_steps and not state.step and not state.stop_reason:
                raise diverged(self._updater.last_fault)
            self._settle(Event.FIT_END)
        return state

    def _train_epoch(self, train: Feed) -> bool:
        """Train on what is left of the epoch, and return whether its end was reached."""
        state, task, updater, emit = self.state, self.state.task, self._updater, self.events.emit
        task.epoch = state.epoch
        if state.validation_due and self._limit_reached():
            return state.batch_index == train.rounds
        if state.batch_index == 0:
            self._generators.seed(Draw.EPOCH_START, state.epoch)
            self._recorder.start_epoch()
            emit(Event.TRAIN_EPOCH_START, state)
        accumulate = self.settings.accumulate_grad_batches
        batches = train.for_training(state.epoch, state.batch_index, accumulate, pairs=updater.has_batch_norm)
        for batch, factor, completes_update in batches:
            self._generators.seed(Draw.BATCH, state.epoch, state.batch_index)
            state.batch = self._prepare(batch)
            emit(Event.TRAIN_BATCH_START, state)
            step = updater.backward(state.batch, factor, completes_update)
            state.loss, state.outputs = step.loss.detach(), step.outputs
            if factor:
                self._recorder.add_batch(step, state.batch)
            emit(Event.TRAIN_BATCH_END, state)
            state.batch_index += 1
            if completes_update:
                self._update()
                self._settle(Event.CHECKPOINT)
                if state.stop_reason or self._limit_reached():
                    return state.batch_index == train.rounds
        if not state.batch_index:
            raise ConfigError(
                f"The training loader gave no batch in epoch {state.epoch + 1}. Is it a used-up iterator?"
            )
        return True

    def _update(self) -> None:
        state = self.state
        self._updater.unscale()
        self.events.emit(Event.GRADIENTS_READY, state)
        stepped = self._updater.update()
        self._recorder.end_update(stepped)
        state.validation_due = True
        if not stepped:
            state.skipped_steps += 1
            return
        state.step += 1
        self.events.emit(Event.OPTIMIZER_STEP, state)
        if state.step % self.settings.log_every_n_steps == 0:
            self._recorder.publish_steps()
        self._schedules.advance("step", state.step)

    def _close_epoch(self, val: Mapping[str, Feed], whole: bool) -> None:
        """Validate and end the epoch. One that a limit cut short is validated too, but stays open."""
        state = self.state
        last = self._limit_reached() or state.epoch + 1 == self.settings.max_epochs
        due = last or (state.epoch + 1) % self.settings.check_val_every_n_epoch == 0
        self._recorder.publish_epoch()
        if not (val and due) or self._evaluate(val, "val") is not None:
            state.validation_due = False
            if whole:
                self._generators.seed(Draw.EPOCH_END, state.epoch)
                state.epoch, state.batch_index = state.epoch + 1, 0
                self._emit(Event.TRAIN_EPOCH_END)
                self._recorder.publish()
                self._schedules.advance("epoch", state.epoch)
        self._settle(Event.CHECKPOINT)

    def _evaluate(self, feeds: Mapping[str, Feed], phase: str, rounds: int | None = None) -> dict[str, float] | None:
        """Score every sample once. Named regions are scored apart and together. None means interrupted."""
        state, task = self.state, self.state.task
        with self._evaluation_phase(phase):
            total = Tally(state, self.world, phase)
            regions = {name: Tally(state, self.world, phase, name) for name in feeds if name}
            state.scores, state.eval_loader = total.scores, next(iter(feeds.values())).loader
            self._generators.seed(Draw.EVAL)
            self._emit(Event.EVAL_START)
            self.world.copy_from_rank_zero(state.eval_model.buffers())
            for name, feed in feeds.items():
                state.eval_loader = feed.loader
                for state.eval_batch_index, batch in feed.for_evaluation(rounds):
                    if batch is not None:
                        self._generators.seed(Draw.EVAL, state.eval_batch_index)
                        state.batch = self._prepare(batch)
                        with autocast(self.settings, state.device):
                            step = task.step(state.eval_model, state.batch)
                        state.loss, state.outputs = step.loss, step.outputs
                        for tally in filter(None, (total, regions.get(name))):
                            tally.add(step, state.batch)
                        self._emit(Event.EVAL_BATCH_END)
                    if self.world.max(bool(state.stop_request and state.stop_request[1]))[0]:
                        state.logged.pop()
                        self._agree()
                        return None
            results = {key: value for tally in (total, *regions.values()) for key, value in tally.results().items()}
            self._recorder.publish(results)
            self._emit(Event.EVAL_END)
            return results | self._recorder.publish()

    def _check_sanity(self, val: Mapping[str, Feed]) -> None:
        """Validate a few batches, so that a fault shows now and not after an epoch. No value is kept."""
        state = self.state
        self._recorder.publish()
        kept = dict(state.metrics), dict(state.fresh)
        self._evaluate(val, "sanity", self.settings.num_sanity_val_steps)
        state.metrics, state.fresh = kept

    def validate(self, task: Task, loader: Loader | Mapping[str, Loader]) -> dict[str, float]:
        return self._score(task, self._feeds(loader, self.settings.limit_val_batches), "val", None)

    def test(
        self, task: Task, loader: Loader | Mapping[str, Loader], weights: str | Path | None = None
    ) -> dict[str, float]:
        """Score one loader, or several named regions, with a checkpoint's `weights` if they are given."""
        return self._score(task, self._feeds(loader, self.settings.limit_test_batches), "test", weights)

    def _score(self, task: Task, feeds: Mapping[str, Feed], phase: str, weights: str | Path | None) -> dict[str, float]:
        state = self._attach(task)
        if weights:
            state.eval_model.load_state_dict(checkpoint.read(weights)["state_dict"])
        with self._running():
            results = self._evaluate(feeds, phase) if feeds else None
            self._run_deferred(Event.EVAL_END)
        return results or {}

    def predict(self, task: Task, loader: Loader, collect: bool = True) -> list[Any]:
        """Predict every batch that this rank is given. Leave large outputs to handlers, with `collect=False`."""
        state, collected = self._attach(task), []
        with self._running(), self._evaluation_phase("predict"):
            self._emit(Event.PREDICT_START)
            for state.eval_batch_index, batch in enumerate(loader):
                state.batch = self._prepare(batch)
                with autocast(self.settings, state.device):
                    state.outputs = task.predict(state.eval_model, state.batch)
                self._emit(Event.PREDICT_BATCH_END)
                if collect:
                    collected.append(state.outputs)
                if state.stop_request:
                    state.stop_reason, state.interrupted = state.stop_request
                    break
            self._emit(Event.PREDICT_END)
        return collected

    def save_checkpoint(self, *paths: str | Path, weights_only: bool = False) -> None:
        """Write the whole state. All ranks call this together: after `fit`, or through `state.when_settled`."""
        self._snapshot.save([Path(path) for path in paths], weights_only)

    def _settle(self, event: Event) -> None:
        """Emit an event at which the state is whole; then agree on stopping, and let handlers save."""
        self.events.emit(event, self.state)
        self._agree()
        self._run_deferred(event)

    def _run_deferred(self, event: Event) -> None:
        state = self.state
        while state.deferred:
            self.events.call(state.deferred.pop(0), event, state)
        if state.fresh:
            state.fresh = {}
        if state.mistake:
            raise state.mistake

    def _agree(self) -> None:
        state, request = self.state, self.state.stop_request
        wanted, state.elapsed = self.world.max(request is not None, time.monotonic() - self._started)
        if wanted:
            requests = filter(None, self.world.gather(request))
            state.stop_reason, state.interrupted = max(requests, key=lambda request: request[1])

    def _limit_reached(self) -> bool:
        state, limits = self.state, self.settings
        return (
            (limits.max_steps is not None and state.step >= limits.max_steps)
            or (limits.max_epochs is not None and state.epoch >= limits.max_epochs)
            or (limits.max_time is not None and state.elapsed >= limits.max_time.total_seconds())
        )

    def _emit(self, event: Event) -> None:
        self.events.emit(event, self.state)

    def _prepare(self, batch: Any) -> Any:
        state = self.state
        return state.task.prepare(to_device(batch, state.device) if self._on_gpu else batch, state.phase)

    def _feeds(self, loaders: Loader | Mapping[str, Loader] | None, limit: float | None) -> dict[str, Feed]:
        if loaders is None or limit == 0:
            return {}
        named = loaders if isinstance(loaders, Mapping) else {"": loaders}
        return {name: Feed(loader, self.world, self.seed, limit, training=False) for name, loader in named.items()}

    @contextmanager
    def _evaluation_phase(self, phase: str) -> Iterator[None]:
        state = self.state
        state.phase = phase
        with evaluating(state.task, state.eval_model):
            yield
        state.phase = "train"

    @contextmanager
    def _running(self, fitting: bool = False) -> Iterator[None]:
        state = self.state
        state.fitting, self._started = fitting, time.monotonic() - state.elapsed
        try:
            yield
        except BaseException as error:
            state.exception = error
            try:
                self._emit(Event.EXCEPTION)
            except Exception:
                log.exception("A handler failed while handling another error.")
            raise

    def _attach(self, task: Task) -> State:
        """Go on with the state of the last `fit` if it was of this task, so that its EMA weights are used."""
        if not hasattr(self, "state") or self.state.task is not task:
            self._new_state(task)
            task.setup(self.state)
        self.state.stop_request = None
        return self.state

    def _new_state(self, task: Task) -> State:
        world = self.world
        task.to(world.device)
        self.state = State(
            self, task, task.model, task.model, world.device, world.rank, world.size, self.output_dir, self.config
        )
        self._recorder = Recorder(self.state, world)
        return self.state

    def _set_up_training(
        self,
        task: Task,
        train: Feed,
        optimizer: torch.optim.Optimizer | None,
        schedules: Sequence[Schedule],
        warmup_epochs: float,
    ) -> State:
        settings, world = self.settings, self.world
        if train.rounds == 0:
            raise ConfigError(
                f"There is nothing to train on: {train.samples} samples give no batch of {train.batch_size}. "
                "Lower the batch size, or check drop_last and limit_train_batches."
            )
        if settings.sync_batchnorm and world.size > 1:
            if self._on_gpu:
                task.model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(task.model)
            else:
                log.warning("sync_batchnorm needs CUDA, so each rank keeps its own batch statistics.")
        state = self._new_state(task)
        steps_per_epoch = train.rounds and math.ceil(train.rounds / settings.accumulate_grad_batches)
        by_epochs = steps_per_epoch and settings.max_epochs and steps_per_epoch * settings.max_epochs
        state.total_steps = min(filter(None, (by_epochs, settings.max_steps)), default=None)
        state.train_loader, state.batches_per_epoch = train.loader, train.rounds
        task.setup(state)
        start_training(task)
        world.copy_from_rank_zero(tensor.data for tensor in (*task.parameters(), *task.buffers()))
        self._generators.start()

        state.optimizer = optimizer or torch.optim.AdamW(task.parameters(), lr=1e-3)
        self._updater = Updater(task, state.optimizer, settings, world)
        self._schedules = Schedules(schedules, state, warmup_epochs, steps_per_epoch)
        self._recorder.on_publish = self._schedules.observe
        self._snapshot = Snapshot(
            state,
            world,
            shared={
                "state": state,
                "task": task,
                "modes": Modes(task),
                "updater": self._updater,
                "schedules": self._schedules,
            },
            own={"generators": self._generators, "recorder": self._recorder},
            layout={
                "samples": train.samples,
                "batch size": train.batch_size,
                "batches per epoch": train.rounds,
                "accumulation": settings.accumulate_grad_batches,
                "world size": world.size,
                "length in steps": state.total_steps,
                "precision": settings.precision,
                "seed": self.seed,
            },
        )
        return state
