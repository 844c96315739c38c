"""The `mansard` script, and what all the commands share."""

import functools
import gc
import importlib
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder

from engine import __version__, secrets
from engine.errors import DivergedError
from engine.package import PACKAGES, ROOT

COMMANDS = {
    "init": "look at images and labels, and write a config for them",
    "prepare": "cut scenes and labels into tiles, masks and an index",
    "train": "train a model from a YAML config",
    "predict": "turn scenes into maps and polygons",
    "polygonize": "turn saved maps, or any mask, into polygons",
    "evaluate": "score a map or polygons against the truth",
    "export": "write a checkpoint as one ONNX file",
    "convert": "print a config of pytorch-segmentation-models-trainer as one of ours",
    "demo": "generate a town, train on it and map it",
}
_OUT_OF_MEMORY = (
    "Out of memory. For training, lower hyperparameters.batch_size (and raise trainer.accumulate_grad_batches to "
    "match), crop_size or data_loader.num_workers, or set trainer.precision to bf16. For prediction, lower the window."
)


def command(main: Callable[..., int]) -> Callable[..., int]:
    """Show the packages' messages, and report a user's mistake briefly, with exit status 2."""

    @functools.wraps(main)
    def run(argv: list[str] | None = None) -> int:
        _show_messages()
        _collect_rarely()
        if _OwnPackages not in sys.meta_path:
            sys.meta_path.insert(0, _OwnPackages)
        try:
            return main(argv)
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return 130
        except Exception as error:
            if os.environ.get("MANSARD_DEBUG"):
                raise
            report, status = _explain(error)
            print(secrets.redact(report), file=sys.stderr)
            return status

    return run


def _collect_rarely() -> None:
    """Importing torch makes a million lasting objects, and each full collection goes through all: a second in all."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 200)


def _explain(error: Exception) -> tuple[str, int]:
    # An error from a loader's worker comes wrapped in that worker's traceback.
    message = re.sub(r"\ACaught \w+ in DataLoader worker.*\n[\w.]+Error: ", "", str(error), flags=re.DOTALL).strip()
    brief = "\n".join([f"error: {message}", *getattr(error, "__notes__", ())])
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory|by signal: Killed", message):
        return f"{brief}\n{_OUT_OF_MEMORY}", 1
    if isinstance(error, DivergedError):
        return brief, 1
    *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
    ours = any(name.partition(".")[0] in PACKAGES for name in (raiser.f_globals["__name__"], type(error).__module__))
    if isinstance(error, OSError) or (isinstance(error, ValueError) and (ours or _is_command(raiser.f_globals))):
        return brief, 2
    return "".join(traceback.format_exception(error)), 1


def _is_command(module: dict[str, object]) -> bool:
    return module.get("__package__") == "engine"  # Under `python -m`, its name is __main__.


class _OwnPackages:
    """Keeps a `models.py` or a `losses/` folder in the working folder from hiding our packages of those names."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(ROOT)]) if name in PACKAGES else None


class _Terminal(logging.Handler):
    """Writes to the current stderr, which a progress bar may have taken over."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + secrets.redact(self.format(record)), file=sys.stderr, flush=True)


def _show_messages() -> None:
    for name in (*PACKAGES, "__main__"):
        logger = logging.getLogger(name)
        if not any(isinstance(handler, _Terminal) for handler in logger.handlers):
            logger.addHandler(_Terminal())
        # Ranks run the same code, so one speaks for all.
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def main(argv: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if name in COMMANDS:
        return importlib.import_module(f"engine.{name}").main(rest)
    if name == "--version":
        print(f"mansard {__version__}")
        return 0
    asked = name in ("-h", "--help")
    lines = [f"  {command:<11} {summary}" for command, summary in COMMANDS.items()]
    print("usage: mansard COMMAND [--help] ...\n", *lines, sep="\n", file=sys.stdout if asked else sys.stderr)
    return 0 if asked else 2
