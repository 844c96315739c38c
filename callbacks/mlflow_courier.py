"""Carrying deliveries to a tracking server that may be slow or gone, without holding up training."""

import logging
import threading
import time
from collections.abc import Callable

from engine import secrets

log = logging.getLogger(__name__)

SECONDS_BETWEEN_TRIES = 30
LONGEST_BACKLOG = 256


class Courier:
    """Runs deliveries in order, in a thread. While `ping` fails they wait, and are tried again now and then."""

    def __init__(self, ping: Callable[[], object]) -> None:
        self._ping = ping
        self._backlog: dict[str, Callable[[], object]] = {}
        self._changed = threading.Condition()
        self._is_running = False
        self._retry_at = 0.0
        self._warned: set[str] = set()

    def send(self, name: str, delivery: Callable[[], object], optional: bool = False) -> None:
        """Queue a delivery, in place of a waiting one of that name. An `optional` one is dropped if many wait."""
        with self._changed:
            if not (optional and len(self._backlog) >= LONGEST_BACKLOG):
                self._backlog[name] = delivery
            if time.monotonic() >= self._retry_at:
                self._start()

    def wait(self, patience: float | None) -> bool:
        """Try now, for as long as some delivery ends every `patience` seconds. Return whether all have gone."""
        with self._changed:
            self._start()
            while self._is_running and self._changed.wait(patience):
                pass
            return not (self._backlog or self._is_running)

    def warn_of_absence(self, reason: object) -> None:
        self._warn(
            "absence", "MLflow can't be reached (%s). Training goes on, and the log catches up if it returns.", reason
        )

    def _start(self) -> None:
        if self._backlog and not self._is_running:
            self._is_running = True
            # A daemon, so that a server that hangs can't keep the process alive.
            threading.Thread(target=self._work, name="mlflow", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.notify_all()
                if not self._backlog:
                    self._is_running = False
                    return
                name = next(iter(self._backlog))
                delivery = self._backlog.pop(name)
            if not self._deliver(name, delivery):
                with self._changed:
                    self._backlog = {name: delivery, **self._backlog}
                    self._is_running, self._retry_at = False, time.monotonic() + SECONDS_BETWEEN_TRIES
                    self._changed.notify_all()
                    return

    def _deliver(self, name: str, delivery: Callable[[], object]) -> bool:
        """Return whether the delivery is done with. MLflow raises the errors of requests, SQLAlchemy and more."""
        try:
            delivery()
        except Exception:
            try:
                self._ping()
            except Exception as error:
                self.warn_of_absence(error)
                return False
            try:
                delivery()  # The server is there, and may only just have come back.
            except Exception as error:
                self._warn("refusal", "MLflow didn't take %s. Training goes on.", f"the {name}: {error}")
        return True

    def _warn(self, kind: str, message: str, reason: object) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning(message, secrets.redact(str(reason)).partition("\n")[0][:300])
