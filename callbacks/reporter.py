"""The base of handlers that write pictures or reports every few epochs."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from engine import Event, Handler, State, on
from engine.files import atomic_path

log = logging.getLogger(__name__)
# Training waits only when drawing has fallen this many evaluations behind.
BACKLOG = 2


class Reporter(Handler):
    """Says when a report is due and where it goes, and draws on a thread of its own."""

    same_on_all_ranks = True
    folder_name: str

    def __init__(self, every: int, output_path: str | None) -> None:
        if every < 1:
            raise ValueError(f"{type(self).__name__} needs an interval of 1 epoch or more, not {every}")
        self.every, self.output_path = every, output_path
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: deque[Future[None]] = deque()

    def is_due(self, state: State) -> bool:
        """At the first validation from each `every`-th epoch on, at the last epoch, and outside `fit`."""
        settings, epoch = state.trainer.settings, state.epoch + 1
        passed_a_turn = epoch % self.every < settings.check_val_every_n_epoch and epoch >= self.every
        return passed_a_turn or epoch == settings.max_epochs or state.step == settings.max_steps or not state.fitting

    def stem(self, state: State) -> str:
        """Names an evaluation by its place in the run, so that a resumed run replaces its files."""
        return f"{state.phase}_epoch_{state.epoch + 1:03d}" if state.fitting else state.phase

    def folder(self, state: State) -> Path:
        return Path(self.output_path) if self.output_path else state.output_dir / self.folder_name

    def in_background(self, state: State, job: Callable[[], None]) -> None:
        self._thread = self._thread or ThreadPoolExecutor(1, type(self).__name__)
        self._wait(BACKLOG - 1)
        self._jobs.append(self._thread.submit(job))
        if not state.fitting:
            self._finish(state)

    @on(Event.FIT_END, Event.EXCEPTION)
    def _finish(self, state: State) -> None:
        self._wait(0)
        if self._thread:
            self._thread.shutdown()
            self._thread = None

    def _wait(self, left: int) -> None:
        while len(self._jobs) > left:
            if error := self._jobs.popleft().exception():  # A picture isn't worth a run.
                log.warning("%s could not write its output: %s", type(self).__name__, error)


def publish_picture(state: State, picture: np.ndarray, path: Path, name: str, step: int) -> None:
    with atomic_path(path) as draft:
        Image.fromarray(picture).save(draft, "png", compress_level=3)
    state.log_image(name, picture, step)


def class_names(state: State, count: int, given: Sequence[object] | None = None) -> list[str]:
    names = given or getattr(state.task, "class_names", None) or [f"Class {index}" for index in range(count)]
    return [str(name) for name in names]
