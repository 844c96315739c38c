"""What a user can ask of an evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike

FilePath = str | PathLike[str]


@dataclass(frozen=True)
class Options:
    """As the options of `mansard evaluate`."""

    grid: FilePath | None = None
    area: FilePath | None = None
    area_layer: str | None = None
    truth_layer: str | None = None
    truth_where: str | None = None
    prediction_layer: str | None = None
    prediction_where: str | None = None
    changes: FilePath | None = None
    score_field: str | None = None
    pixel_size: float | None = None
    class_field: str | None = None
    ignore: Sequence[int] = ()

    def refuse(self, *names: str, reason: str) -> None:
        """An option that would have no effect is a mistake."""
        for name in names:
            if getattr(self, name) not in (None, (), []):
                raise ValueError(f"--{name.replace('_', '-')} {reason}")
