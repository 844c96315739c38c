"""Reports made from the task's confusion matrix, which counts each pixel or sample once across ranks."""

import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from callbacks.reporter import Reporter, class_names, publish_picture
from engine import Event, State, on
from engine.files import write_text

_NORMALISATIONS = {
    "true": (1, "Share of the true class"),
    "pred": (0, "Share of the predicted class"),
    "all": (None, "Share of everything"),
}


class _MatrixReporter(Reporter):
    def __init__(self, count: int | None, names: Sequence[str] | None, every: int, output_path: str | None) -> None:
        super().__init__(every, output_path)
        self.num_classes, self.class_names = count, names
        # The latest evaluation, if it wasn't due: the run may turn out to end with it.
        self._unreported: dict[str, Any] = {}

    def report(self, state: State, counts: np.ndarray, names: list[str], stem: str, step: int) -> None:
        raise NotImplementedError

    @on(Event.EVAL_START, phase=("sanity", "val", "test"))
    def _check(self, state: State) -> None:
        owner = type(self).__name__
        if not hasattr(state.scores, "confusion"):
            raise ValueError(f"{owner} needs a segmentation or classification task, not {type(state.task).__name__}.")
        count = len(class_names(state, 0))
        for key, given in (
            ("num_classes", self.num_classes),
            ("class_names", self.class_names and len(self.class_names)),
        ):
            if given and count and given != count:
                raise ValueError(f"{owner}: {key} gives {given} classes, but the task has {count}.")

    @on(Event.EVAL_END, rank_zero=True)
    def _evaluated(self, state: State) -> None:
        self._unreported = {"counts": _counts(state).tolist(), "stem": self.stem(state), "step": state.step}
        if self.is_due(state):
            self._report_latest(state)

    def _finish(self, state: State) -> None:
        if not state.interrupted and not state.exception:
            self._report_latest(state)
        super()._finish(state)

    def _report_latest(self, state: State) -> None:
        latest, self._unreported = self._unreported, {}
        if latest and state.rank == 0 and (counts := np.array(latest["counts"])).any():
            self.report(
                state, counts, class_names(state, len(counts), self.class_names), latest["stem"], latest["step"]
            )

    def state_dict(self) -> dict[str, Any]:
        return self._unreported

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._unreported = saved


class ConfusionMatrixCallback(_MatrixReporter):
    """Draws the confusion matrix, and logs each class's accuracy and precision after every evaluation."""

    folder_name = "confusion_matrices"

    def __init__(
        self,
        num_classes: int | None = None,
        class_names: Sequence[str] | None = None,
        normalize: Literal["true", "pred", "all", "none"] | bool | None = "true",
        log_every_n_epochs: int = 10,
        figsize: Sequence[float] = (12, 10),
        output_path: str | None = None,
    ) -> None:
        super().__init__(num_classes, class_names, log_every_n_epochs, output_path)
        self.normalize = str(normalize).lower()
        if self.normalize not in (*_NORMALISATIONS, "none", "false"):
            raise ValueError(f"normalize must be true, pred, all or null, not {normalize!r}")
        if len(figsize) != 2 or min(figsize) <= 0:
            raise ValueError(f"figsize must be a width and a height in inches, not {figsize}")
        self.figsize = figsize[0], figsize[1]

    @on(Event.EVAL_END)
    def _log_classes(self, state: State) -> None:
        counts = _counts(state)
        names = class_names(state, len(counts), self.class_names)
        for metric, axis in ("accuracy", 1), ("precision", 0):
            for name, value in zip(names, _shares(counts, axis).diagonal(), strict=True):
                state.log(f"{metric}_{name}/{state.phase}", value)

    def report(self, state: State, counts: np.ndarray, names: list[str], stem: str, step: int) -> None:
        from callbacks.heatmap import heatmap  # Seaborn takes seconds to import.

        values, unit = counts, "Count"
        if self.normalize in _NORMALISATIONS:
            axis, unit = _NORMALISATIONS[self.normalize]
            values = _shares(counts, axis)
        path, name = self.folder(state) / f"{stem}.png", f"confusion_matrix/{stem.partition('_')[0]}"

        def draw() -> None:
            publish_picture(state, heatmap(values, names, stem.replace("_", " "), unit, self.figsize), path, name, step)

        self.in_background(state, draw)


class ClassificationReportCallback(_MatrixReporter):
    """Writes scikit-learn's table of precision, recall, F1 and support for each class."""

    folder_name = "classification_reports"

    def __init__(
        self,
        num_classes: int | None = None,
        class_names: Sequence[str] | None = None,
        log_every_n_epochs: int = 10,
        output_path: str | None = None,
    ) -> None:
        super().__init__(num_classes, class_names, log_every_n_epochs, output_path)

    def report(self, state: State, counts: np.ndarray, names: list[str], stem: str, step: int) -> None:
        from sklearn.metrics import classification_report

        # Each cell stands for all its pixels, as one weighted sample.
        true, predicted = counts.nonzero()
        present = np.union1d(true, predicted)
        table = classification_report(
            true,
            predicted,
            sample_weight=counts[true, predicted],
            target_names=[names[index] for index in present],
            digits=4,
            zero_division=0,
        )
        text = re.sub(r"(\d+)\.0$", r"  \1", table, flags=re.MULTILINE)  # Weights make the support a float.
        if absent := [name for index, name in enumerate(names) if index not in present]:
            text += f"\nAbsent, and left out of the averages: {', '.join(absent)}\n"
        path = self.folder(state) / f"{stem}.txt"

        def write() -> None:
            write_text(path, text)
            state.log_artifact(path)

        self.in_background(state, write)


def _counts(state: State) -> np.ndarray:
    scores: Any = state.scores
    return scores.confusion.cpu().numpy()


def _shares(counts: np.ndarray, axis: int | None) -> np.ndarray:
    """NaN for a class that never occurs."""
    with np.errstate(invalid="ignore"):
        return counts / counts.sum(axis, keepdims=True)
