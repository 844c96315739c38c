"""What the loops of training and evaluation share: the state, and the moments at which handlers and ranks act on it."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from engine.batches import Upload
from engine.events import Event
from engine.randomness import Generators
from engine.recorder import Recorder
from engine.state import State
from engine.task import Task

if TYPE_CHECKING:
    from engine.trainer import Trainer

log = logging.getLogger(__name__)


class Context:
    def __init__(self, trainer: "Trainer", task: Task) -> None:
        self.settings, self.world, self._events = trainer.settings, trainer.world, trainer.events
        device, rank, size = self.world.device, self.world.rank, self.world.size
        task.to(device)
        self.state = State(
            trainer, task, task.model, task.model, device, rank, size, trainer.output_dir, trainer.config
        )
        self.recorder = Recorder(self.state, self.world)
        self.generators = Generators(trainer.seed, rank, device)
        self._upload = Upload(device) if device.type == "cuda" else None

    def prepare(self, batch: Any) -> Any:
        return self.state.task.prepare(self._upload(batch) if self._upload else batch, self.state.phase)

    def emit(self, event: Event) -> None:
        self._events.emit(event, self.state)

    def settle(self, event: Event) -> None:
        """Emit an event at which the state is whole; then agree on stopping, and let handlers save."""
        self._events.emit(event, self.state)
        self.agree()
        self.run_deferred(event)

    def agree(self) -> None:
        """Give all ranks the same time, and the same answer to whether any of them wants to stop."""
        state, request = self.state, self.state.stop_request
        wanted, state.elapsed = self.world.max(request is not None, time.monotonic() - self._started)
        if wanted:
            requests = filter(None, self.world.gather(request))
            state.stop_reason, state.interrupted = max(requests, key=lambda request: request[1])

    def any_rank_is_interrupted(self) -> bool:
        _, interrupt = self.state.stop_request or ("", False)
        return bool(self.world.max(interrupt)[0])

    def run_deferred(self, event: Event) -> None:
        state = self.state
        while state.deferred:
            self._events.call(state.deferred.pop(0), event, state)
        if state.fresh:
            state.fresh = {}
        if state.mistake:
            raise state.mistake

    @contextmanager
    def running(self, fitting: bool = False) -> Iterator[None]:
        """Keep the clock, and tell handlers of an error on its way out."""
        state = self.state
        state.fitting, self._started = fitting, time.monotonic() - state.elapsed
        try:
            yield
        except BaseException as error:
            state.exception = error
            try:
                self.emit(Event.EXCEPTION)
            except Exception:
                log.exception("A handler failed while handling another error.")
            raise
