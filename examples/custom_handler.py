"""A handler: stop once the mapped area of buildings has been close to the true one for a few epochs."""

from engine import Event, Handler, State, on


class StopWhenAreaIsRight(Handler):
    def __init__(self, tolerance: float = 0.05, epochs: int = 2) -> None:
        self.tolerance, self.epochs = tolerance, epochs
        self.streak = 0

    @on(Event.EVAL_END, phase="val")
    def check(self, state: State) -> None:
        confusion = state.scores.confusion  # Of all ranks, with a row for each true class.
        error = float(confusion[:, 1].sum() / confusion[1].sum() - 1)
        state.log("area_error/val", error)  # Goes to metrics.csv and TensorBoard, and can be monitored.
        self.streak = self.streak + 1 if abs(error) <= self.tolerance else 0
        if self.streak >= self.epochs:
            state.stop(f"the area has been within {self.tolerance:.0%} for {self.streak} epochs")

    # With these two methods, the streak is saved in checkpoints and survives --resume.
    def state_dict(self) -> dict[str, int]:
        return {"streak": self.streak}

    def load_state_dict(self, saved: dict[str, int]) -> None:
        self.streak = saved["streak"]
