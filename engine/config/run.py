"""Putting a run together from its config, and running it."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import callbacks
import models
from engine import checkpoint
from engine.config import network, objective, optimization, resuming, targets
from engine.config.data import Datasets
from engine.config.handlers import build_handlers
from engine.config.schema import Config
from engine.config.tasks import build_task, wants_objects
from engine.errors import ConfigError, suggestion
from engine.events import Event, on
from engine.randomness import seed_host
from engine.state import State
from engine.trainer import Trainer

log = logging.getLogger(__name__)


class Run:
    """`Run(load_config("cfg.yaml")).train()` does what the command does."""

    def __init__(self, config: Config) -> None:
        self.config = config
        blocks = config.model_dump(exclude={"trainer"})
        if config.test_dataset.keys() == {""}:
            blocks["test_dataset"] = blocks["test_dataset"][""]
        targets.check(_without_run_keys(blocks), "")
        seed_host(config.seed % 2**32)
        norms = objective.norms_wanted(config)
        self.handlers = build_handlers(config, None if norms is None else norms.model_dump(exclude_none=True))
        self.savers = [handler for handler in self.handlers if isinstance(handler, callbacks.ModelCheckpoint)]

    def train(self, resume: bool = False) -> State:
        """Fit, and then test with the best checkpoint."""
        config = self.config
        trainer = self._trainer([self._follow_freezing, *self.handlers], config.output_dir)
        # `${now:...}` may have read differently on each rank.
        config.output_dir = trainer.output_dir = trainer.world.gather(config.output_dir)[0]
        folders = list(dict.fromkeys(saver.folder(config.output_dir) for saver in self.savers))
        elsewhere = [
            folder for folder in folders if config.output_dir.resolve() not in (folder / "x").resolve().parents
        ]
        with ExitStack() as locks:
            for folder in (config.output_dir, *elsewhere) if trainer.world.rank == 0 else ():
                locks.enter_context(resuming.exclusive(folder))
            # A run that saves nothing would still overwrite the logs of one that did.
            searched = folders or [config.output_dir / "checkpoints"]
            start = resuming.find_start(config, searched, resume) if trainer.world.rank == 0 else None
            start = trainer.world.gather(start)[0]
            self._build(start, trainer)
            state = self._fit(trainer, start)
            if self.test_loaders and not state.interrupted:
                best = trainer.world.gather(self.savers[0].best_model_path if self.savers else None)[0]
                log.info("Testing with %s.", best or "the last weights")
                trainer.test(self.task, self.test_loaders, weights=best)
        return state

    def check(self) -> None:
        """Read all the data, and run one batch, writing nothing to `output_dir`."""
        config = self.config
        writers = callbacks.Logger, callbacks.ModelCheckpoint, callbacks.Summary, callbacks.Progress
        handlers = [*(handler for handler in self.handlers if not isinstance(handler, writers)), _stop_at_once]
        scored: list[str] = []
        handlers.append(on(Event.EVAL_END, phase="sanity")(lambda state: scored.extend(state.metrics)))
        with tempfile.TemporaryDirectory() as scratch:
            trainer = self._trainer(handlers, Path(scratch), compile=False, compile_model=False, num_sanity_val_steps=1)
            self._build(None, trainer, read_everything=True)
            state = self._fit(trainer, None)
        if not state.loss.isfinite():
            raise ConfigError(f"The first batch gave a loss of {state.loss.item()}.")
        known = [name.replace("/sanity", "/val") for name in scored]
        for part in (*self.handlers, *config.scheduler_list):
            monitor = str(getattr(part, "monitor", ""))
            if known and "/val" in monitor and monitor not in known:
                log.warning("%r is monitored, so a handler must log it.%s", monitor, suggestion(monitor, known))
        length = f"{state.total_steps} steps" if state.total_steps else "no set number of steps"
        print(f"task: {type(self.task).__name__}, on {state.device}, in precision {state.trainer.settings.precision}")
        print(f"model: {config.model['_target_']}, {sum(p.numel() for p in state.model.parameters()):,} parameters")
        print(f"loss: {', '.join(getattr(self.task.loss, 'terms', [type(self.task.loss).__name__]))}")
        print(f"optimizer: {type(state.optimizer).__name__}, {length}, {state.batches_per_epoch} batches an epoch")
        print(f"handlers: {', '.join(getattr(each, '__name__', type(each).__name__) for each in self.handlers)}")
        taken = checkpoint.find_all(saver.folder(config.output_dir) for saver in self.savers)
        print(f"output_dir: {config.output_dir}" + (", which holds checkpoints: use --resume" if taken else ""))
        print(f"The config is sound. One batch ran, with a loss of {state.loss.item():.4g}.")

    @on(Event.FIT_START)
    def _follow_freezing(self, state: State) -> None:
        """A checkpoint restores what was frozen, but the user may be resuming in order to change that."""
        frozen = self.config.hyperparameters.freeze_encoder
        if state.resumed_from and frozen != self._was_frozen:
            models.set_encoder_trainable(state.model, not frozen)

    def _trainer(self, handlers: list[Any], output_dir: Path, **changes: Any) -> Trainer:
        config = self.config
        settings = config.trainer.settings() | changes
        return Trainer(handlers, output_dir=output_dir, seed=config.seed, config=config.stored, **settings)

    def _build(self, start: Path | None, trainer: Trainer, read_everything: bool = False) -> None:
        config = self.config
        saved = checkpoint.read(start, mmap=True) if start else {}
        resuming.check_same_config(saved.get("config", {}), config.stored)
        weights, card = None, saved.get("card") or {}
        if config.init_from and not start:
            weights, card = network.read_starting_point(config.init_from, config.model)
        self.data = Datasets(config, card.get("preprocessing"), wants_objects(config))
        if read_everything:
            _check_data(self.data)
        seed_host(config.seed % 2**32)
        self.task = build_task(config, self.data, download=not start and not _supplies_encoder(card, config))
        if saved.get("fingerprint") not in (None, self.task.description["fingerprint"]):
            raise ConfigError(
                f"Can't resume: train_dataset's files or settings are not those that {start} was trained on. "
                "To train on from these weights, use init_from."
            )
        if weights is not None:
            with targets.blaming(f"init_from ({config.init_from})"):
                models.load_matching_weights(self.task.model, weights)
            if card.get("task") not in (None, "frame_field") and card["class_names"] != self.data.class_names:
                network.renew_head(self.task.model)
        self._was_frozen = saved.get("config", {}).get("hyperparameters", {}).get("freeze_encoder", False)
        if config.hyperparameters.freeze_encoder:
            with targets.blaming("hyperparameters.freeze_encoder"):
                models.set_encoder_trainable(self.task.model, False)
        self.train_loader, self.val_loader, self.test_loaders = self.data.loaders(trainer.world.device)

    def _fit(self, trainer: Trainer, start: Path | None) -> State:
        config = self.config
        self.task.to(trainer.world.device)  # Some optimizers make their state at once.
        return trainer.fit(
            self.task,
            self.train_loader,
            self.val_loader,
            optimizer=optimization.build_optimizer(config, self.task),
            schedules=optimization.build_schedules(config),
            warmup_epochs=config.hyperparameters.warmup_epochs,
            resume_from=start,
        )


@on(Event.CHECKPOINT)
def _stop_at_once(state: State) -> None:
    state.stop("only checking")


def _without_run_keys(node: Any) -> Any:
    """A dataset's block also holds two keys that its class never sees. They are checked beside it."""
    if not isinstance(node, dict):
        return node
    checked = {key: _without_run_keys(value) for key, value in node.items()}
    for key, value in node.items():
        if isinstance(value, dict) and "gpu_augmentation_list" in value:
            checked[f"{key}.gpu_augmentation_list"] = checked[key].pop("gpu_augmentation_list")
            del checked[key]["data_loader"]
    return checked


def _supplies_encoder(card: dict[str, Any], config: Config) -> bool:
    """Whether `init_from` would overwrite pretrained weights anyway."""

    def backbones(block: Any) -> list[Any]:
        keys = "_target_", "encoder_name", "model_name", "backbone", "size"
        return [[inner.get(key) for key in keys] for inner, _ in targets.blocks_in(block, "")]

    return "model" in card and backbones(card["model"]) == backbones(config.model)


def _check_data(data: Datasets) -> None:
    problems = []
    for key, dataset in data.named():
        found = dataset.check() if hasattr(dataset, "check") else []
        problems += [f"{key}: {problem}" for problem in found]
        line = f"{key}: {len(dataset) if hasattr(dataset, '__len__') else 'a stream of'} samples"
        if hasattr(dataset, "class_counts") and not found:
            counts = dataset.class_counts()
            shares = zip(dataset.class_names, counts / max(counts.sum(), 1), strict=True)
            line += "; " + ", ".join(f"{name} {share:.1%}" for name, share in shares)
        print(line)
    if problems:
        raise ConfigError("\n".join([f"The data has {len(problems)} problem(s):", *problems]))
