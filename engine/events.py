"""Events, and how handlers subscribe to them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from engine.state import State

PHASES = ("train", "sanity", "val", "test", "predict")
Function = TypeVar("Function", bound=Callable[..., Any])


class Event(IntEnum):
    """The moments of a run, in the order in which they first occur."""

    FIT_START = auto()
    TRAIN_EPOCH_START = auto()
    TRAIN_BATCH_START = auto()
    TRAIN_BATCH_END = auto()  # After the backward pass.
    GRADIENTS_READY = auto()  # Unscaled, not yet clipped.
    OPTIMIZER_STEP = auto()  # Only after a real update.
    EVAL_START = auto()
    EVAL_BATCH_END = auto()
    EVAL_END = auto()  # Metrics are reduced by now.
    TRAIN_EPOCH_END = auto()
    CHECKPOINT = auto()  # The state is whole: after each step, and after each epoch.
    FIT_END = auto()
    PREDICT_START = auto()
    PREDICT_BATCH_END = auto()
    PREDICT_END = auto()
    EXCEPTION = auto()

    def __str__(self) -> str:
        return f"Event.{self.name}"


# What `every` counts: the number, from 1, of the step, epoch or batch that an event belongs to.
_ORDINALS: dict[Event, Callable[[State], int]] = {
    Event.TRAIN_EPOCH_START: lambda state: state.epoch + 1,
    Event.TRAIN_BATCH_START: lambda state: state.step + 1,
    Event.TRAIN_BATCH_END: lambda state: state.step + 1,
    Event.GRADIENTS_READY: lambda state: state.step + 1,
    Event.OPTIMIZER_STEP: lambda state: state.step,
    Event.EVAL_START: lambda state: state.epoch + 1 if state.phase == "val" else 0,
    Event.EVAL_BATCH_END: lambda state: state.eval_batch_index + 1,
    Event.EVAL_END: lambda state: state.epoch + 1 if state.phase == "val" else 0,
    Event.TRAIN_EPOCH_END: lambda state: state.epoch,
    Event.CHECKPOINT: lambda state: state.step,
    Event.PREDICT_BATCH_END: lambda state: state.eval_batch_index + 1,
}


@dataclass(frozen=True)
class Subscription:
    event: Event
    phases: frozenset[str]
    every: int
    rank_zero: bool

    def applies(self, state: State) -> bool:
        return (
            state.phase in self.phases
            and not (self.rank_zero and state.rank)
            and (self.every == 1 or _ORDINALS[self.event](state) % self.every == 0)
        )


def on(
    *events: Event, phase: str | Collection[str] | None = None, every: int = 1, rank_zero: bool = False
) -> Callable[[Function], Function]:
    """Subscribe a method, or a plain function, that takes the `State`.

    `phase` limits it to one or more phases; the default is all but "sanity". `every` limits it to each n-th step,
    epoch or evaluation batch. `rank_zero` limits it to the first process.
    """
    if not events or not all(isinstance(event, Event) for event in events):
        raise TypeError("@on takes one or more events, as in @on(Event.EVAL_END)")
    asked = {phase} if isinstance(phase, str) else set(phase or ())
    if unknown := asked - set(PHASES):
        raise ValueError(f"@on: unknown phase {unknown.pop()!r}; the phases are {', '.join(PHASES)}")
    if not isinstance(every, int) or every < 1:
        raise ValueError(f"@on: every must be a whole number from 1, not {every!r}")
    if every > 1 and (uncounted := set(events) - set(_ORDINALS)):
        raise ValueError(f"@on: {uncounted.pop()} happens once, so it takes no `every`")

    def subscribe(function: Function) -> Function:
        added = [Subscription(event, frozenset(asked or _usual_phases(event)), every, rank_zero) for event in events]
        function.__dict__["subscriptions"] = [*added, *getattr(function, "subscriptions", ())]
        return function

    return subscribe


def _usual_phases(event: Event) -> set[str]:
    return set(PHASES) if event is Event.EXCEPTION else set(PHASES) - {"sanity"}


class Handler:
    """A set of `@on` methods. Give it `state_dict` and `load_state_dict`, and it is checkpointed."""

    # Each rank's state is saved, unless the handler says that one copy will do.
    same_on_all_ranks = False


Listener = Callable[["State"], Any]


def name_of(listener: Any) -> str:
    owner = getattr(listener, "__self__", None)
    if owner is not None:
        return f"{type(owner).__name__}.{listener.__name__}"
    return getattr(listener, "__name__", type(listener).__name__)


def _subscriptions_of(handler: Any) -> list[tuple[Subscription, Listener]]:
    if inspect.isclass(handler):
        raise TypeError(f"{handler.__name__} is a class: pass an instance of it as the handler")
    found = [(subscription, handler) for subscription in getattr(handler, "subscriptions", ())]
    # Base classes first, each in the order written. An override with no `@on` keeps its parent's.
    by_method: dict[str, list[Subscription]] = {}
    for cls in reversed(type(handler).__mro__):
        for name, member in vars(cls).items():
            if inspect.isfunction(member) and hasattr(member, "subscriptions"):
                by_method[name] = member.subscriptions
    found += [(each, getattr(handler, name)) for name, subscriptions in by_method.items() for each in subscriptions]
    if not found and not hasattr(handler, "state_dict"):
        raise ValueError(f"The handler {name_of(handler)} subscribes to no event: mark its methods with @on(Event...)")
    return found


class Dispatcher:
    """Calls the subscribers of an event, in the order in which their handlers were given."""

    def __init__(self, handlers: Iterable[Any]) -> None:
        self.listeners: dict[Event, list[tuple[Subscription, Listener]]] = {event: [] for event in Event}
        # A profiler sets this, to have each call run inside a context made from the listener's name.
        self.around: Callable[[str], AbstractContextManager[Any]] | None = None
        for handler in handlers:
            for subscription, listener in _subscriptions_of(handler):
                self.listeners[subscription.event].append((subscription, listener))

    def emit(self, event: Event, state: State) -> None:
        for subscription, listener in self.listeners[event]:
            if subscription.applies(state):
                self.call(listener, event, state)

    def call(self, listener: Listener, event: Event, state: State) -> None:
        try:
            if self.around is None:
                listener(state)
            else:
                with self.around(name_of(listener)):
                    listener(state)
        except Exception as error:
            error.add_note(f"Raised by the handler {name_of(listener)} on {event.name}.")
            raise

    def longest_epoch_interval(self) -> int:
        """How many epochs pass before every handler has had a turn."""
        events = Event.TRAIN_EPOCH_START, Event.EVAL_START, Event.EVAL_END, Event.TRAIN_EPOCH_END
        return max((subscription.every for event in events for subscription, _ in self.listeners[event]), default=1)
