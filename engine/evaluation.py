"""The loops that change no weight: scoring, the sanity check and prediction."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from engine.context import Context
from engine.devices import autocast
from engine.events import Event
from engine.feed import Feed
from engine.modes import evaluating
from engine.randomness import Draw
from engine.recorder import Tally
from engine.state import State
from engine.task import losses_of


def evaluate(
    context: Context, feeds: Mapping[str, Feed], phase: str, rounds: int | None = None
) -> dict[str, float] | None:
    """Score every sample once. Named regions are scored apart and together. None means interrupted."""
    state, world = context.state, context.world
    with _in_phase(state, phase):
        total = Tally(state, world, phase)
        regions = {name: Tally(state, world, phase, name) for name in feeds if name}
        state.scores, state.eval_loader = total.scores, next(iter(feeds.values())).loader
        context.generators.seed(Draw.EVAL)
        context.emit(Event.EVAL_START)
        world.copy_from_rank_zero(state.eval_model.buffers())
        for name, feed in feeds.items():
            state.eval_loader = feed.loader
            for state.eval_batch_index, batch in feed.for_evaluation(rounds):
                if batch is not None:
                    _score_batch(context, batch, [total, regions[name]] if name else [total])
                if context.any_rank_is_interrupted():
                    state.logged.pop()
                    context.agree()
                    return None
        results = {key: value for tally in (total, *regions.values()) for key, value in tally.results().items()}
        context.recorder.publish(results)
        context.emit(Event.EVAL_END)
        return results | context.recorder.publish()


def _score_batch(context: Context, batch: Any, tallies: list[Tally]) -> None:
    state = context.state
    context.generators.seed(Draw.EVAL, state.eval_batch_index)
    state.batch = context.prepare(batch)
    with autocast(context.settings, state.device):
        step = state.task.step(state.eval_model, state.batch)
    state.loss, state.outputs = step.loss, step.outputs
    for tally in tallies:
        tally.add(losses_of(step), step.outputs, state.batch)
    context.emit(Event.EVAL_BATCH_END)


def check_sanity(context: Context, feeds: Mapping[str, Feed]) -> None:
    """Validate a few batches, so that a fault shows now and not after an epoch. No value is kept."""
    state = context.state
    context.recorder.publish()
    kept = dict(state.metrics), dict(state.fresh)
    evaluate(context, feeds, "sanity", context.settings.num_sanity_val_steps)
    state.metrics, state.fresh = kept


def predict(context: Context, loader: Iterable[Any], collect: bool) -> list[Any]:
    state, collected = context.state, []
    with _in_phase(state, "predict"):
        context.emit(Event.PREDICT_START)
        for state.eval_batch_index, batch in enumerate(loader):
            state.batch = context.prepare(batch)
            with autocast(context.settings, state.device):
                state.outputs = state.task.predict(state.eval_model, state.batch)
            context.emit(Event.PREDICT_BATCH_END)
            if collect:
                collected.append(state.outputs)
            if state.stop_request:
                state.stop_reason, state.interrupted = state.stop_request
                break
        context.emit(Event.PREDICT_END)
    return collected


@contextmanager
def _in_phase(state: State, phase: str) -> Iterator[None]:
    state.phase = phase
    with evaluating(state.task, state.eval_model):
        yield
    state.phase = "train"
