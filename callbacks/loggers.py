"""The base of all loggers, and those that write metrics.csv and summary.json."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine import Event, Handler, State, on, secrets
from engine.files import spreadsheet_text, write_text


class Logger(Handler):
    """Gets every new metric once, on rank 0.

    A subclass writes `log_metrics`. With `log_image(name, image, step)` and `log_artifact(path)` it also gets
    other handlers' pictures and files, possibly from their threads.
    """

    same_on_all_ranks = True

    def log_metrics(self, metrics: Mapping[str, float], state: State) -> None:
        raise NotImplementedError

    @on(Event.CHECKPOINT, rank_zero=True)
    def _log_fresh(self, state: State) -> None:
        if state.fresh:
            self.log_metrics(state.fresh, state)

    @on(Event.EVAL_END, rank_zero=True)
    def _log_scores(self, state: State) -> None:
        if not state.fitting:  # No CHECKPOINT follows a test.
            state.when_settled(self._log_fresh)


class CSVLogger(Logger):
    """metrics.csv: a row for each step that has values, and a column for each metric."""

    def __init__(self, filename: str = "metrics.csv", save_dir: str | None = None) -> None:
        self.filename = Path(save_dir, filename).expanduser().absolute() if save_dir else filename
        self._rows = 0  # Finished ones. The last row stays open, since its step may get more values.
        self._open_row: dict[str, float] = {}
        self._columns = ["epoch", "step"]
        self._open_row_offset: int | None = None

    @on(Event.FIT_START, rank_zero=True)
    def _drop_rows_past_the_checkpoint(self, state: State) -> None:
        if not state.resumed_from:
            self._rows, self._open_row, self._columns = 0, {}, ["epoch", "step"]
        self._rewrite(state.output_dir / self.filename)

    def log_metrics(self, metrics: Mapping[str, float], state: State) -> None:
        path = state.output_dir / self.filename
        new_columns = [name for name in metrics if name not in self._columns]
        if new_columns or self._open_row_offset is None:
            self._columns += new_columns
            self._rewrite(path)
        with path.open("r+b") as file:
            if self._open_row and self._open_row["step"] != state.step:
                self._rows, self._open_row, self._open_row_offset = self._rows + 1, {}, file.seek(0, os.SEEK_END)
            self._open_row = {**self._open_row, **metrics, "epoch": state.epoch, "step": state.step}
            file.seek(self._open_row_offset or 0)
            file.write(self._last_line().encode())
            file.truncate()

    def _rewrite(self, path: Path) -> None:
        rows = list(csv.reader(io.StringIO(path.read_text("utf-8")))) if path.exists() and self._rows else []
        width = len(self._columns)
        kept = [(row + [""] * width)[:width] for row in rows[1 : self._rows + 1]]
        text = "".join(map(_line, [list(map(spreadsheet_text, self._columns)), *kept]))
        write_text(path, text + self._last_line())
        self._rows, self._open_row_offset = len(kept), len(text.encode())

    def _last_line(self) -> str:
        return _line([self._open_row.get(name, "") for name in self._columns]) if self._open_row else ""

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows, "open_row": self._open_row, "columns": self._columns}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._rows, self._open_row, self._columns = saved["rows"], saved["open_row"], saved["columns"]


def _line(cells: list[Any]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


class Summary(Handler):
    """summary.json: the last value of every metric by name, and how the run ended."""

    def __init__(self, filename: str = "summary.json") -> None:
        self.filename = filename

    @on(Event.FIT_START, Event.TRAIN_EPOCH_END, rank_zero=True)
    def _running(self, state: State) -> None:
        self._write(state, "running", None)

    @on(Event.FIT_END, rank_zero=True)
    def _ended(self, state: State) -> None:
        state.when_settled(self.write)

    @on(Event.EVAL_END, rank_zero=True)
    def _scored(self, state: State) -> None:
        if not state.fitting:
            self._ended(state)

    @on(Event.EXCEPTION)
    def _failed(self, state: State) -> None:
        """The rank that failed knows why. The others only lose their connection to it."""
        reason = secrets.redact(f"{type(state.exception).__name__}: {state.exception}")
        if state.world_size == 1 or not re.search("Connection (closed|reset)|Broken pipe", reason):
            self._write(state, "failed", reason)

    def write(self, state: State) -> None:
        status = "interrupted" if state.interrupted else "stopped" if state.stop_reason else "finished"
        self._write(state, status, state.stop_reason)

    def _write(self, state: State, status: str, reason: str | None) -> None:
        # JSON has no NaN, which is the score of a class that never occurs.
        metrics = {name: value if math.isfinite(value) else None for name, value in sorted(state.metrics.items())}
        summary = {**metrics, "status": status, "stop_reason": reason, "epoch": state.epoch, "step": state.step}
        text = json.dumps(summary, indent=2, ensure_ascii=False) + "\n"
        write_text(state.output_dir / self.filename, text, writer=str(state.rank or ""))
