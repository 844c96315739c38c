"""Parameters, metrics, pictures and the best model for MLflow."""

import io
import logging
import math
import os
import re
import shlex
import time
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np
from PIL import Image

from callbacks.checkpoint import ModelCheckpoint
from callbacks.loggers import Logger
from callbacks.mlflow_courier import Courier
from engine import Event, State, on, secrets
from engine.errors import ConfigError

if TYPE_CHECKING:
    from callbacks.mlflow_run import Run

log = logging.getLogger(__name__)

PATIENCE = 10  # Seconds that a run waits for a silent server, at its start and at its end.
METRICS_HELD = 500_000


class MLFlowLogger(Logger):
    """Logs to `tracking_uri`, or else to MLFLOW_TRACKING_URI, or else to a SQLite store in `output_dir/mlflow`.

    A plain folder as the URI gets a SQLite store too. A resumed run goes on in the same MLflow run. With `log_model`,
    the best checkpoint is logged at the end as a model that predicts from raw pixel values.
    """

    def __init__(
        self,
        experiment_name: str = "mansard",
        tracking_uri: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        log_model: bool = False,
        run_id: str | None = None,
    ) -> None:
        if find_spec("mlflow") is None:
            raise ConfigError("MLFlowLogger needs MLflow: pip install 'mlflow>=3.1'")
        self.experiment_name, self.run_name, self.log_model = experiment_name, run_name, log_model
        self.tracking_uri = str(tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or "")
        self.tags = _as_text(tags or {})
        self._saved: dict[str, Any] = {"run_id": run_id, "folder": None}
        self._params: dict[str, str] = {}
        self._metrics: deque[tuple[str, float, int, int]] = deque(maxlen=METRICS_HELD)
        self._sending: list[tuple[str, float, int, int]] = []
        self._refused = False
        self._run: Run | None = None
        self._courier = Courier(lambda: self._run.ping() if self._run else None)

    @property
    def run_id(self) -> str | None:
        """Known on rank 0 once the run has started."""
        return self._run.id if self._run else self._saved["run_id"]

    def log_hyperparams(self, params: Mapping[str, Any]) -> None:
        """Add parameters, before the run or during it. Nested keys are joined by dots."""
        self._params = {**self._params, **_as_text(params)}
        if self._run:
            self._courier.send("parameters", partial(self._run.log_params, self._params))

    @on(Event.FIT_START, Event.EVAL_START, rank_zero=True)
    def _start(self, state: State) -> None:
        if self._run:
            return
        from callbacks.mlflow_run import Run, embedded_store, move_store

        store = _store_of(self.tracking_uri, state.output_dir)
        if isinstance(store, Path):
            log.info("MLflow: see this run with `mlflow ui --backend-store-uri %s`", shlex.quote(embedded_store(store)))
            if not self.tracking_uri:
                if self._saved["folder"] not in (None, str(store)) and (store / "mlflow.db").exists():
                    move_store(Path(self._saved["folder"]), store)
                self._saved["folder"] = str(store)
        name = secrets.redact(self.run_name or state.output_dir.absolute().name)
        self._run = Run(store, secrets.redact(self.experiment_name), self.run_id, name, self.tags)
        self._output_dir, self._patience = state.output_dir, None if isinstance(store, Path) else PATIENCE
        self._courier.send("start", partial(self._run.set_status, "RUNNING"))
        self.log_hyperparams({**_as_text(state.config), **self._params})
        # The first checkpoint should know the run, and a loader shouldn't fork while that thread is importing.
        self._courier.wait(self._patience)

    def log_metrics(self, metrics: Mapping[str, float], state: State) -> None:
        now = int(time.time() * 1000)
        self._metrics.extend(
            [(name, value, now, state.step) for name, value in metrics.items() if not math.isnan(value)]
        )
        self._courier.send("metrics", self._send_metrics)

    def _send_metrics(self) -> None:
        assert self._run is not None
        while self._sending or self._metrics:
            # What was being sent when the server went away goes first.
            self._sending = self._sending or [self._metrics.popleft() for _ in range(min(len(self._metrics), 1000))]
            try:
                self._run.log_metrics(self._sending)
            except Exception:
                self._run.ping()
                # The server is there. A batch that it refuses twice must not block all the later ones.
                self._sending, self._refused = [] if self._refused else self._sending, not self._refused
                raise
            self._sending, self._refused = [], False

    def log_image(self, name: str, image: np.ndarray, step: int) -> None:
        png = io.BytesIO()
        Image.fromarray(image).save(png, "png", compress_level=3)
        self._send_file(f"pictures/{name}", f"step-{step:07d}.png", png.getvalue())

    def log_artifact(self, path: Path) -> None:
        if self._run:
            folder, root = path.resolve().parent, self._output_dir.resolve()
            parts = folder.relative_to(root).parts if folder.is_relative_to(root) else ()
            self._send_file("/".join(parts), path.name, path.read_bytes())

    def _send_file(self, folder: str, name: str, content: bytes) -> None:
        if self._run:
            from callbacks.mlflow_run import valid_name

            delivery = partial(self._run.log_file, folder and valid_name(folder), name, content)
            self._courier.send(f"file {folder}/{name}", delivery, optional=True)

    @on(Event.FIT_END, Event.EVAL_END, rank_zero=True)
    def _end(self, state: State) -> None:
        if not (state.fitting and state.phase == "val"):
            # Twice deferred: after the last checkpoint and the last values, whatever the handlers' order.
            state.when_settled(lambda state: state.when_settled(self._finish))

    def _finish(self, state: State) -> None:
        is_there = self._set_status("KILLED" if state.interrupted else "FINISHED")
        if is_there and self._run and self.log_model and state.fitting and not state.interrupted:
            savers = [handler for handler in state.trainer.handlers if isinstance(handler, ModelCheckpoint)]
            if best := savers and savers[0].best_model_path:
                self._courier.send("model", partial(self._run.log_model, best, state.step))
                self._courier.wait(None)  # An upload may take long, and requests have their own time limit.
            else:
                log.warning("log_model is on, but the run has no best checkpoint to log.")

    @on(Event.EXCEPTION, rank_zero=True)
    def _failed(self, state: State) -> None:
        self._set_status("FAILED")

    def _set_status(self, status: str) -> bool:
        if self._run is None:
            return False
        self._courier.send("status", partial(self._run.set_status, status))
        if not (is_there := self._courier.wait(self._patience)):
            self._courier.warn_of_absence(f"no answer in {PATIENCE} s")
        return is_there

    def state_dict(self) -> dict[str, Any]:
        return {**self._saved, "run_id": self.run_id}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._saved = dict(saved)


def _store_of(uri: str, output_dir: Path) -> str | Path:
    """The folder of an embedded store, or the URI of any other."""
    if uri.startswith("file:"):
        return Path(url2pathname(urlparse(uri).path)).resolve()
    if uri == "databricks" or re.match(r"[\w+-]{2,}:", uri):
        return uri
    return (Path(uri).expanduser() if uri else output_dir / "mlflow").resolve()


def _as_text(tree: Mapping[Any, Any]) -> dict[str, str]:
    return dict(_flatten(secrets.redact_tree(dict(tree)), ""))


def _flatten(node: Any, path: str) -> Iterator[tuple[str, str]]:
    is_list_of_blocks = isinstance(node, list) and any(isinstance(item, Mapping) for item in node)
    if is_list_of_blocks or (isinstance(node, Mapping) and (node or not path)):
        for key, child in enumerate(node) if is_list_of_blocks else node.items():
            yield from _flatten(child, f"{path}.{key}" if path else str(key))
    else:
        yield secrets.redact(path), secrets.HIDDEN if secrets.is_secret_key(path) else secrets.redact(str(node))
