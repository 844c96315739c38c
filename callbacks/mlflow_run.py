"""One run in an MLflow store, on MLflow's terms: its names, its limits and its model format."""

import hashlib
import io
import os
import re
import sqlite3
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import mlflow
import torch
from mlflow.entities import LoggedModelOutput, Metric, Param, RunTag
from mlflow.models import Model, ModelSignature
from mlflow.types import ParamSchema, ParamSpec

from engine import checkpoint, package

LONGEST_NAME, LONGEST_VALUE = 240, 6000
_MODEL_TAG = "mansard.model_sha256"
_DEFAULTS = {
    # MLflow's own would retry for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "60",
    # It would print the server's URL with its password, and upload the project files of the working folder.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_UV_AUTO_DETECT": "false",
}


def valid_name(name: str) -> str:
    """A name that MLflow takes. One that had to change ends in a hash of the original, so that names stay distinct."""
    plain = re.sub(r"[^\w./ -]", "_", name)
    # It must also be a plain relative path.
    plain = "/".join(part if part and not part.startswith(".") else f"_{part}" for part in plain.split("/"))
    if plain == name and len(name) <= LONGEST_NAME:
        return name
    return f"{plain[: LONGEST_NAME - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def embedded_store(folder: Path) -> str:
    return f"sqlite:///{folder.as_posix()}/mlflow.db"


def move_store(old: Path, new: Path) -> None:
    """A store names its files by absolute paths. Mend those of a copy, or it would write into the original."""
    with closing(sqlite3.connect(new / "mlflow.db")) as store, store:
        places = {"experiments": "artifact_location", "runs": "artifact_uri", "logged_models": "artifact_location"}
        for table, column in places.items():
            store.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old.as_uri(), new.as_uri()))


class Run:
    """Goes on with the run `run_id` if the store has it, and starts one otherwise. Nothing is sent until `connect`."""

    def __init__(
        self, store: str | Path, experiment: str, run_id: str | None, name: str, tags: Mapping[str, str]
    ) -> None:
        for variable, value in _DEFAULTS.items():
            os.environ.setdefault(variable, value)
        self.store, self.experiment, self.id, self.name, self.tags = store, experiment, run_id, name, tags
        self._client: Any = None

    def connect(self) -> Any:
        if self._client is None:
            if isinstance(self.store, Path):
                self.store.mkdir(parents=True, exist_ok=True)
            uri = embedded_store(self.store) if isinstance(self.store, Path) else self.store
            client = mlflow.MlflowClient(uri, uri)
            run = self._earlier_run(client) or self._new_run(client)
            self.id, self._experiment_id, self._params = run.info.run_id, run.info.experiment_id, run.data.params
            # Values can't be taken back, so those that a killed run logged after its checkpoint are not sent again.
            histories = {name: client.get_metric_history(self.id, name) for name in run.data.metrics}
            self._last_steps = {name: max(metric.step for metric in found) for name, found in histories.items()}
            self._client = client
        return self._client

    def _earlier_run(self, client: Any) -> Any:
        try:
            run = self.id and client.get_run(self.id)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _new_run(self, client: Any) -> Any:
        if experiment := client.get_experiment_by_name(self.experiment):
            experiment_id = experiment.experiment_id
        else:
            files = (self.store / "artifacts").as_uri() if isinstance(self.store, Path) else None
            # Without this tag, MLflow's page opens in its view for language models.
            kind = {"mlflow.experimentKind": "custom_model_development"}
            experiment_id = client.create_experiment(self.experiment, files, kind)
        return client.create_run(
            experiment_id, run_name=self.name, tags={valid_name(k): v for k, v in self.tags.items()}
        )

    def ping(self) -> None:
        self.connect().get_run(self.id)

    def set_status(self, status: str) -> None:
        client = self.connect()
        (client.update_run if status == "RUNNING" else client.set_terminated)(self.id, status)

    def log_params(self, params: Mapping[str, str]) -> None:
        """A parameter can't change, so another value for it, as a resumed run may have, becomes a tag."""
        client = self.connect()
        named = {valid_name(name): value[:LONGEST_VALUE] for name, value in params.items()}
        new = {name: value for name, value in named.items() if name not in self._params}
        changed = [
            RunTag(f"changed.{name}", value) for name, value in named.items() if self._params.get(name, value) != value
        ]
        client.log_batch(self.id, params=[Param(*item) for item in new.items()], tags=changed, synchronous=True)
        self._params.update(new)

    def log_metrics(self, values: Iterable[tuple[str, float, int, int]]) -> None:
        """Each is a name, a value, a time in milliseconds and a step."""
        client, last_steps, metrics = self.connect(), dict(self._last_steps), []
        for name, value, timestamp, step in values:
            if step > last_steps.get(key := valid_name(name), -1):
                metrics.append(Metric(key, value, timestamp, step))
                last_steps[key] = step
        client.log_batch(self.id, metrics=metrics, synchronous=True)
        self._last_steps = last_steps

    def log_file(self, folder: str, name: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, name).write_bytes(content)
            self.connect().log_artifact(self.id, os.path.join(scratch, name), folder or None)

    def log_model(self, path: Path, step: int) -> None:
        """Log a checkpoint, less its training state, as a pyfunc model named `model`."""
        client, slim = self.connect(), io.BytesIO()
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if client.get_run(self.id).data.tags.get(_MODEL_TAG) == digest:
            return
        torch.save({key: value for key, value in checkpoint.read(path).items() if key != "training"}, slim)
        logged = client.create_logged_model(self._experiment_id, "model", source_run_id=self.id)
        # MLflow warns that there is no input example, but would load the model once more to try one.
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore", category=UserWarning):
            Path(scratch, "model.ckpt").write_bytes(slim.getbuffer())
            wheel = package.write_wheel(Path(scratch))
            mlflow.pyfunc.save_model(
                os.path.join(scratch, "model"),
                loader_module="engine.prediction.pyfunc",
                data_path=os.path.join(scratch, "model.ckpt"),
                mlflow_model=Model(logged.artifact_location, self.id, model_id=logged.model_id),
                # No input schema, as it would refuse every type of pixel but one.
                signature=ModelSignature(params=ParamSchema([ParamSpec("maps", "boolean", False)])),
                # By file and never by name: on a package index, `mansard` may be a stranger's.
                pip_requirements=[f"./{wheel.name}"],
            )
            wheel.rename(Path(scratch, "model", wheel.name))
            client.log_model_artifacts(logged.model_id, os.path.join(scratch, "model"))
        client.finalize_logged_model(logged.model_id, "READY")
        client.log_outputs(self.id, [LoggedModelOutput(logged.model_id, step)])
        client.set_tag(self.id, _MODEL_TAG, digest, synchronous=True)
