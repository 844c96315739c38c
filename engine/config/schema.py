"""The keys of a config. A block with a `_target_` is checked against that target's own signature when it is built."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from engine.errors import ConfigError, suggestion
from engine.settings import Block, Settings


def _has_target(block: dict[Any, Any]) -> dict[Any, Any]:
    if not isinstance(block.get("_target_"), str):
        near = next((key for key in block if str(key).strip("_ ").lower() == "target"), None)
        raise ValueError("it needs a `_target_`, the class to build" + (f", and has {near!r}" if near else ""))
    return block


Target = Annotated[dict[Any, Any], AfterValidator(_has_target)]
Targets = Annotated[list[Target], BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)]


def _as_path(value: Any) -> Path:
    if not isinstance(value, str | int | Path):
        raise ValueError(f"it should be a path, not {value!r}. Put it in quotes if it is one")
    return Path(str(value)).expanduser()


UserPath = Annotated[Path, BeforeValidator(_as_path)]


class Loading(Block):
    batch_size: PositiveInt | None = None
    shuffle: bool | None = None
    num_workers: NonNegativeInt | None = None
    pin_memory: bool | None = None
    drop_last: bool = False
    prefetch_factor: PositiveInt | None = None
    persistent_workers: bool = True
    weighted_sampler: bool = False


class Data(Block):
    """A dataset's `_target_` and arguments, beside the two keys that the run itself takes."""

    model_config = ConfigDict(extra="allow")

    data_loader: Loading = Loading()
    gpu_augmentation_list: Targets = []

    @property
    def target(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _names_a_dataset(self) -> "Data":
        _has_target(self.target)
        return self


class Hyperparameters(Block):
    batch_size: PositiveInt = 8
    warmup_epochs: NonNegativeFloat = 0
    encoder_lr: PositiveFloat | None = None
    no_decay_on_norms_and_biases: bool = False
    centralize_gradients: bool | Literal["convolutions"] = False
    freeze_encoder: bool = False
    validation_split: Annotated[float, Field(gt=0, lt=1)] | None = None
    resume_from_checkpoint: UserPath | None = None


class ScheduleBlock(Block):
    scheduler: Target
    interval: Literal["step", "epoch"] | None = None
    frequency: PositiveInt = 1
    monitor: str = "loss/val"
    name: str | None = None


class Norms(Block):
    min_samples: PositiveInt | None = None
    max_samples: PositiveInt | None = None


class WeightedLoss(Block):
    loss: Target
    weight: Any = 1.0
    name: str | None = None


class CompoundLoss(Block):
    losses: Annotated[list[WeightedLoss], Field(min_length=1)]
    epoch_thresholds: list[float] | None = None
    pre_processes: Targets = []
    normalize_losses: bool | None = None
    normalization_params: Norms | None = None


class FrameFieldTerms(Block):
    coefs: dict[str, Any]
    normalization_params: Norms | None = None


class LossParams(Block):
    compound_loss: CompoundLoss | None = None
    multiloss: FrameFieldTerms | None = None
    seg_loss_params: dict[str, Any] = {}


class TrainerBlock(Settings):
    enable_progress_bar: bool = True

    def settings(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in Settings.model_fields}
        return values | {"max_epochs": -1 if self.max_epochs is None else self.max_epochs}


def _as_regions(value: Any) -> Any:
    is_one = not isinstance(value, dict) or not all(isinstance(each, dict) for each in value.values())
    return {"": value} if is_one else value


_OPTIMIZER = {"_target_": "torch.optim.AdamW", "lr": 1e-3}


def _adamw_unless_named(block: Any) -> Any:
    is_unnamed = isinstance(block, dict) and not any("target" in str(key).lower() for key in block)
    return _OPTIMIZER | block if is_unnamed else block


class Config(Block):
    output_dir: UserPath
    seed: int = 0
    task: Annotated[Any, AfterValidator(lambda task: _has_target(task) if isinstance(task, dict) else task)] = None
    model: Target
    init_from: UserPath | None = None
    train_dataset: Data
    val_dataset: Data | None = None
    test_dataset: Annotated[dict[str, Data], BeforeValidator(_as_regions)] = {}  # By region; one alone has no name.
    loss: Target | None = None
    loss_params: LossParams = LossParams()
    metrics: Targets = []
    optimizer: Annotated[Target, BeforeValidator(_adamw_unless_named)] = _OPTIMIZER
    scheduler_list: list[ScheduleBlock] = []
    hyperparameters: Hyperparameters = Hyperparameters()
    trainer: TrainerBlock = TrainerBlock()
    callbacks: Targets = []
    logger: Targets = []

    # Filled in by `load_config`.
    _stored: dict[str, Any] = {}
    _notes: list[str] = []

    @property
    def notes(self) -> list[str]:
        """What was translated from the peer's terms, and where the run differs from the peer's."""
        return self._notes

    @property
    def stored(self) -> dict[str, Any]:
        """The resolved YAML without its secrets, as config.yaml and checkpoints hold it."""
        return self._stored


def validate(tree: dict[str, Any], interpolated: set[tuple[str, ...]]) -> Config:
    """Check the keys and values. A key that we don't know is fine if an interpolation uses it."""
    try:
        return Config.model_validate(tree)
    except ValidationError as invalid:
        errors = invalid.errors()
    used = {path[:length] for path in interpolated for length in range(len(path) + 1)}
    scratch = [e["loc"] for e in errors if e["type"] == "extra_forbidden" and tuple(map(str, e["loc"])) in used]
    if scratch:
        for location in scratch:
            tree = _without(tree, location)
        return validate(tree, set())
    # Of the alternatives of a union, the first says enough.
    problems = dict(reversed([_explain(error, tree) for error in errors]))
    raise ConfigError("\n".join(f"{key}: {problem}" for key, problem in reversed(problems.items())))


def _without(node: Any, location: tuple[Any, ...]) -> Any:
    key, *rest = location
    node = node.copy()
    if rest:
        node[key] = _without(node[key], tuple(rest))
    else:
        del node[key]
    return node


def _explain(error: Any, tree: Any) -> tuple[str, str]:
    block: Any = Config
    keys = []
    for part in error["loc"]:
        # A location also names the alternatives of a union, which mean nothing to the user.
        if (isinstance(tree, dict) and part in tree) or (isinstance(tree, list) and isinstance(part, int)):
            tree = tree[part]
        elif error["type"] != "missing":
            continue
        keys.append(str(part))
        if part in block.model_fields:
            block = _block_in(block.model_fields[part].annotation) or block
    where = ".".join(filter(None, keys))
    if error["type"] in ("extra_forbidden", "invalid_key"):
        hint = suggestion(keys[-1], block.model_fields) or f" The keys here are: {', '.join(block.model_fields)}."
        return where, f"unknown key.{hint}"
    if error["type"] == "missing":
        return where, "this key is required."
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    problem = "it should be a block of `key: value` lines" if error["type"] == "model_type" else problem
    shown = error["type"] != "value_error" and not isinstance(error["input"], dict | list)
    return where, problem + (f", not {error['input']!r}." if shown else ".")


def _block_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_block_in, get_args(annotation))), None)
