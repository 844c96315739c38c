"""Saving and leaving when the machine is taken away."""

import signal
import threading
import time
from types import FrameType
from typing import Any

from engine import Event, Handler, State, on
from engine.workers import STOP_SIGNALS


class StopOnSignal(Handler):
    """Turns SIGTERM, SIGUSR1 and Ctrl-C into a stop after the current step, which is then saved.

    A second Ctrl-C, three seconds or more later, leaves at once.
    """

    def __init__(self) -> None:
        self._previous: dict[signal.Signals, Any] = {}

    @on(Event.FIT_START)
    def _listen(self, state: State) -> None:
        times: list[float] = []

        def stop(number: int, frame: FrameType | None) -> None:
            times.append(time.monotonic())
            if number == signal.SIGINT and times[-1] - times[0] > 3:  # A step that is stuck never gets to save.
                raise KeyboardInterrupt
            state.stop(signal.Signals(number).name, interrupt=True)

        if threading.current_thread() is threading.main_thread():  # No other thread may handle signals.
            self._previous = {number: signal.signal(number, stop) for number in STOP_SIGNALS}

    @on(Event.FIT_END)
    def _release_once_saved(self, state: State) -> None:
        state.when_settled(lambda state: state.when_settled(self._release))

    @on(Event.EXCEPTION)
    def _release(self, state: State) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())
