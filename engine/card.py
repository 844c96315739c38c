"""What a model needs beside its weights in order to predict."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

OBJECT_KINDS = "detection", "instances", "polygon_rnn", "polymapper"


@dataclass(frozen=True)
class Card:
    task: str  # "segmentation", "frame_field", "classification", or one of OBJECT_KINDS.
    model: dict[str, Any]  # The model's config.
    preprocessing: dict[str, Any]  # `imagery.Preprocessing`, as a dict.
    class_names: list[str]
    label_values: list[int]  # The user's own value for each class.
    crop_size: int | None  # The size trained on.
    caveats: list[str] = field(default_factory=list)  # What to tell whoever predicts with it.

    @property
    def finds_objects(self) -> bool:
        return self.task in OBJECT_KINDS

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return cls(**values)
