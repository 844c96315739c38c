"""What a look at the data has found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `--help` needs the tasks, and no library.
    from imagery import Preprocessing

BUILDINGS, LAND_COVER, CLASSIFICATION = "buildings", "land-cover", "classification"
DETECTION, INSTANCES = "detection", "instances"
TASKS = BUILDINGS, LAND_COVER, CLASSIFICATION, DETECTION, INSTANCES


@dataclass(frozen=True)
class Because:
    """A config's value, with the reason that is written beside it."""

    value: Any
    reason: str


@dataclass
class Findings:
    task: str
    reason: str  # For that task.
    dataset: dict[str, Any]  # The keys of train_dataset that say where the data is and what it means.
    inputs: list[str]  # Something to predict.
    count: int  # Of scenes, tiles or pictures.
    imagery: "Preprocessing"
    pixels: float  # Those that have data and a label.
    side: float  # Of a typical scene's labelled ground, in pixels.
    shares: dict[str, float] = field(default_factory=dict)  # Of each class.
    object_side: float = 0  # Of a typical object, in pixels, where that is known.
    held_out: dict[str, dict[str, Any]] = field(default_factory=dict)  # The user's val_dataset and test_dataset.
    fairest_seed: Callable[[float], int] | None = None  # For a split by place that holds out that share.

    def summary(self) -> list[str]:
        bands = counted(len(self.imagery.band_names), f"{self.imagery.dtype} band")
        size = f" at {self.imagery.pixel_size:,.2f} m a pixel" if self.imagery.pixel_size else ""
        pixels = f"{self.pixels / 1e6:,.2f} million labelled pixels"
        lines = [
            f"Task: {self.task}, because {self.reason}.",
            f"Data: {counted(self.count, 'image')} of {bands}{size}, with {pixels}.",
        ]
        if self.shares:
            lines.append("Classes: " + ", ".join(f"{name} ({share:.1%})" for name, share in self.shares.items()) + ".")
        return lines


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
