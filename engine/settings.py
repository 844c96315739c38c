"""The Trainer's settings: the `trainer` block of a config, and `Trainer(...)`'s keyword arguments."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

# A whole number counts batches; a decimal is a share of them.
BatchLimit = Annotated[int, Field(strict=True, ge=0)] | Annotated[float, Field(ge=0, le=1)]
_PRECISIONS = {"32": "32", "32-true": "32", "fp32": "32", "16": "16", "16-mixed": "16", "fp16": "16",
               "bf16": "bf16", "bf16-mixed": "bf16"}  # fmt: skip
DEFAULT_EPOCHS = 10


def duration(value: Any) -> timedelta:
    """Read seconds, "HH:MM:SS", "DD:HH:MM:SS" or `{hours: 12}`."""
    if isinstance(value, timedelta):
        return value
    if isinstance(value, int | float) and value >= 0:
        return timedelta(seconds=value)
    if isinstance(value, dict) and set(value) <= {"weeks", "days", "hours", "minutes", "seconds"}:
        return timedelta(**{unit: float(amount or 0) for unit, amount in value.items()})
    if isinstance(value, str) and re.fullmatch(r"\d+(:\d+){2,3}", value.strip()):
        units = "seconds", "minutes", "hours", "days"
        return duration(dict(zip(units, reversed(value.split(":")), strict=False)))
    raise ValueError(f"{value!r} is no duration: give seconds, HH:MM:SS, DD:HH:MM:SS or {{hours: 12}}")


class Block(BaseModel):
    """Refuses unknown keys. A key with nothing after it, or `null`, is as if it were absent."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=(), coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _none_is_the_default(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}


class Settings(Block):
    max_epochs: NonNegativeInt | None = None
    max_steps: NonNegativeInt | None = None
    max_time: timedelta | None = None
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] = "auto"
    devices: PositiveInt | Literal["auto"] | list[NonNegativeInt] = "auto"
    strategy: Literal["auto", "ddp"] = "auto"
    sync_batchnorm: bool = False
    precision: Literal["32", "16", "bf16", "auto"] = "32"
    compile: bool | Literal["auto"] = "auto"
    compile_model: bool = False
    tf32: bool = True
    benchmark: bool = False
    accumulate_grad_batches: PositiveInt = 1
    gradient_clip_val: Annotated[float, Field(ge=0)] | None = None
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    log_every_n_steps: PositiveInt = 10
    check_val_every_n_epoch: PositiveInt = 1
    num_sanity_val_steps: NonNegativeInt = 2
    limit_train_batches: BatchLimit | None = None
    limit_val_batches: BatchLimit | None = None
    limit_test_batches: BatchLimit | None = None
    fast_dev_run: bool | NonNegativeInt = False

    @field_validator("max_epochs", "max_steps", mode="before")
    @classmethod
    def _minus_one_is_no_limit(cls, value: Any) -> Any:
        return None if value == -1 else value

    @field_validator("devices", mode="before")
    @classmethod
    def _minus_one_is_all(cls, value: Any) -> Any:
        return "auto" if value == -1 else value

    @field_validator("max_time", mode="before")
    @classmethod
    def _read_duration(cls, value: Any) -> timedelta | None:
        return None if value is None else duration(value)

    @field_validator("precision", mode="before")
    @classmethod
    def _read_precision(cls, value: Any) -> Any:
        return _PRECISIONS.get(str(value), value)

    @model_validator(mode="after")
    def _settle_length(self) -> Self:
        if self.fast_dev_run:
            self.limit_train_batches = self.limit_val_batches = self.limit_test_batches = int(self.fast_dev_run)
            self.max_epochs = self.check_val_every_n_epoch = self.log_every_n_steps = 1
            self.num_sanity_val_steps = 0
        elif "max_epochs" not in self.model_fields_set and self.max_steps is None and self.max_time is None:
            self.max_epochs = DEFAULT_EPOCHS
        return self
